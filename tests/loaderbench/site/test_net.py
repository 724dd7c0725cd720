"""The net change between two commits, for every range of some small histories."""

import pytest

from loaderbench.history import findings, series
from loaderbench.history.entries import Commit
from loaderbench.history.store import Store
from loaderbench.site import net

CASE = "m.C.time_it"


def between(results):
    """Gives a function of two places, which returns each net change's figure, or else its kind."""
    store = Store(results.folder)
    history = series.load(store, store.read(Commit), results.hashes)
    sections = net.sections(history, findings.of(history))
    changes = [change for rows in sections.values() for row in rows for change in row]
    return lambda first, last: [
        one.figure or one.kind for one in changes if one.starts >> first & one.ends >> last & 1
    ]


def stepped(results, ratios):
    """Stores a step with each ratio in turn, whose interval reaches a tenth to either side."""
    results.add(CASE, [1] * (len(ratios) + 1))
    for place, ratio in enumerate(ratios):
        verdict, interval = "slower" if ratio > 1 else "faster", (ratio / 1.1, ratio * 1.1)
        results.paired(CASE, place, place + 1, ratio, verdict, interval=interval)
    return between(results)


@pytest.mark.parametrize(
    "ratios, expected",
    [
        ([2, 2], ["4.0× slower"]),
        ([14, 1.09 / 14], []),
        ([10, 0.116], []),
        ([10, 0.088], []),
        ([10, 0.116, 3], ["3.0× slower"]),
        ([10, 0.05], ["2.0× faster"]),
        ([10, 0.5], ["5.0× slower"]),
        ([2, 2, 0.25], []),
    ],
)
def test_what_is_left_of_an_undone_step_is_noise(results, ratios, expected):
    assert stepped(results, ratios)(0, len(ratios)) == expected


def test_a_range_has_only_its_own_steps(results):
    changes = stepped(results, [10, 0.1, 3])
    assert changes(0, 1) == ["10.0× slower"]
    assert changes(1, 2) == ["10.0× faster"]
    assert changes(1, 3) == ["3.3× faster"]
    assert changes(1, 1) == []


def test_a_fault_counts_only_if_one_end_has_it_and_the_other_does_not(results):
    results.add(CASE, [1, None, 1, None, 1])
    changes = between(results)
    assert changes(0, 1) == changes(0, 3) == ["failure"]
    assert changes(1, 2) == changes(1, 4) == ["fix"]
    assert changes(0, 2) == changes(1, 3) == changes(0, 4) == []


def test_a_case_that_fails_at_the_end_is_not_faster_there(results):
    results.add(CASE, [2, 1, None])
    results.paired(CASE, 0, 1, 0.5, "faster")
    assert between(results)(0, 2) == ["failure"]


def test_memory_that_rose_and_fell_is_no_change(results):
    results.add("m.C.track_peak", [100, 200, 105], "bytes")
    changes = between(results)
    assert changes(0, 1) == ["2.0× more"]
    assert changes(0, 2) == []
