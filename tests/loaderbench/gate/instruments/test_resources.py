"""Peaks and leaks of memory and of files, planted in the bundled library."""

import pytest

from loaderbench.gate import bisection
from loaderbench.gate.instruments import resources
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.git import git
from tests.support.planting import (
    GET_ITEM,
    IN_WORKER,
    INTERVAL,
    ITEM,
    ITERATOR,
    KEEP,
    LABELS,
    READ,
    ROOM,
    WORKERS,
    before,
    stopped,
)

FILE_LEAK = "__import__('os').open(__file__, 0)"  # which takes no memory
SMALL_LEAK = "interpolators", *before(LABELS, f"{KEEP}(times.tolist())")
# The case, its faults, and what the report must say. No fault can stand in for another beside it.
MEMORY = {
    "a peak, a leak and an open file": (
        ITEM,
        [
            ("datasets", *before(GET_ITEM, "np.ones(50_000_000, 'b')")),
            ("datasets", *before(GET_ITEM, f"{KEEP}(np.ones(10**4))")),
            ("trials", *before(READ, FILE_LEAK)),
        ],
        ["peak memory rose", "memory grows by", "open files grow by"],
    ),
    "a peak in workers": (
        WORKERS,
        [("datasets", *before(GET_ITEM, f"{IN_WORKER} and np.ones(50_000_000, 'b')"))],
        ["peak memory rose"],
    ),
    "shared memory": (
        WORKERS,
        [("utils", ITERATOR, ITERATOR + ROOM)],
        ["peak memory rose"],
    ),
    "a leak and an open file in workers": (
        WORKERS,
        [("datasets", *before(GET_ITEM, f"{KEEP}(np.ones(10**5)), {FILE_LEAK}"))],
        ["memory grows by", "open files grow by"],
    ),
    "a small leak": (INTERVAL, [SMALL_LEAK], ["memory grows by"]),
}


@pytest.mark.parametrize("fault", MEMORY)
def test_more_memory_or_files_are_stopped(gate, edit, only, monkeypatch, fault):
    only(SamplingInstrument, ResourcesInstrument)
    monkeypatch.setattr(resources, "REPEATS", 1)  # the second is just like the first
    name, edits, phrases = MEMORY[fault]
    for one in edits:
        edit(*one)
    details = stopped(gate, name, "memory")
    assert [words for words in phrases if words not in details] == []


def test_bisect_places_a_leak_with_no_clock(gate, edit, clone, commit, only):
    only(SamplingInstrument, ResourcesInstrument)
    commits = [git(clone, "rev-parse", "HEAD"), commit(clone)]
    edit(*SMALL_LEAK)
    commits += [leak := commit(clone), commit(clone)]
    found = bisection.bisect(gate, commits, [INTERVAL], None, 0.02, timing=False)
    assert (found.outcome, found.commit) == ("found", leak)
    assert "more memory" in found.message
    assert found.steps[0].case.blocks == 0
