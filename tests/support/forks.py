"""Made-up time for the tuner, whose trials run in forks."""

import pytest

from loaderbench.training import forks, tune


@pytest.fixture
def fake_forks(fake_clock, monkeypatch):
    """As `fake_clock`, but the time that passes in a trial's fork has passed for the tuner too."""

    def in_a_fork(work):
        result, fake_clock.ns = forks.in_a_fork(lambda: (work(), fake_clock.ns))
        return result

    monkeypatch.setattr(tune, "in_a_fork", in_a_fork)
    return fake_clock
