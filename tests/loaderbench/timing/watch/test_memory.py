import tracemalloc

import pytest

from loaderbench.timing.stacks import Frame
from loaderbench.timing.watch import memory
from loaderbench.timing.watch.timeline import SampledStack, Timeline, joined

MB = 10**6


@pytest.mark.parametrize(
    "used, grows",
    [
        (lambda second: 5 * MB * second, True),
        (lambda second: 5 * MB * second + 400 * MB * (second % 7 == 0), True),
        (lambda second: 50 * MB * min(second, 15), False),  # it settles
        (lambda second: 900 * MB * (second > 50), False),  # the first validation
        (lambda second: 90 * MB * (second % 10), False),  # an epoch's, and then freed
    ],
)
def test_only_steady_growth_counts(used, grows):
    found = memory._growth(1, [(second, 300 * MB + used(second)) for second in range(100)])
    assert bool(found) == grows
    if found:
        assert found.gained / found.seconds == pytest.approx(5 * MB, rel=0.01)


def test_the_timeline_stays_small_and_loses_no_time():
    timeline = Timeline()
    timeline.event(1)

    def turns(first, last):
        for turn in range(first, last):
            frame = Frame("site-packages/a.py", turn, "f", "a")  # ever new stacks
            timeline.sample(SampledStack((frame,), None, False), 10)
            timeline.event(100 * turn + 31, 30)
            timeline.end_turn(100 * turn + 101)
        return tracemalloc.get_traced_memory()[0]

    turns(0, 3000)
    tracemalloc.start()
    try:
        early, late = turns(3000, 6000), turns(6000, 20_000)
    finally:
        tracemalloc.stop()
    start, periods = timeline.split()
    whole = joined([start, *periods])
    assert late - early < 100_000
    assert (whole.turns, whole.length, whole.waited) == (20_000, 2_000_000, 600_000)
