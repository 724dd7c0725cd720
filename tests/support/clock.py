"""A clock for tests, in which time passes only when they say so."""

import time

import pytest


class FakeClock:
    """Time passes only in `sleep`, and by a microsecond at each reading."""

    def __init__(self):
        self.ns = 0

    def now(self):
        self.ns += 1000
        return self.ns

    def sleep(self, seconds):
        self.ns += round(seconds * 1e9)


@pytest.fixture
def fake_clock(monkeypatch):
    """For the timers and `time.sleep`. A worker process would not share it."""
    clock = FakeClock()
    # `stages` comes last, or a first import of the others would keep the fake for good.
    for module in (
        *("timing.timer", "timing.workers", "timing.observer", "timing.iterators"),
        *("timing.watch.run", "stages"),
    ):
        monkeypatch.setattr(f"loaderbench.{module}.now", clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    # The sampler keeps real time. A chance sample would stand for all the sleep between two waits.
    monkeypatch.setattr("loaderbench.timing.watch.timeline.Timeline.sample", lambda *_: None)
