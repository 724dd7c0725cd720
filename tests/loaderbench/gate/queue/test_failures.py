"""A failure is the change's doing only if the base stands the very same runs."""

import pytest

from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.queue.failures import confirmed, not_measured
from loaderbench.gate.worker.messages import Failure

ERROR, HUNG = Failure("failed", "KeyError"), Failure("failed", "it hung", cause="hung")
LIBRARY = """
    def size(n):
        return min(n, 10**9)

    def other():
        return 1
"""
# Comparing the output makes two calls. Finding the reach makes more, and timing far more.
SUITE = """
    import itertools, shapes

    def fails_from(first):
        calls = itertools.count(1)
        def call():
            if next(calls) >= first:
                raise PermissionError("the file is still open")
        return call

    third, late = fails_from(3), fails_from(500)

    def time_third_call():
        third()
        shapes.other()

    def time_late_call():
        late()
        shapes.size(1)

    def time_steady():
        shapes.size(1)
"""


@pytest.fixture
def shapes(project, only):
    only(OutputInstrument)
    project.write({"shapes.py": LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    project.commit()
    project.edit("shapes.py", "10**9", "10**8")
    return project


def test_a_benchmark_that_cannot_be_repeated_on_either_side_is_no_new_failure(shapes):
    _, result, cases = shapes.compare("--no-timing", "-b", "third")
    assert result["decision"] == "not verified"
    assert "base fails too" in cases["time_third_call"]["why_unchecked"]


def test_a_benchmark_that_fails_on_both_sides_while_it_is_timed_is_no_new_failure(shapes):
    _, result, cases = shapes.compare("-b", "late")
    assert result["decision"] == "not verified"
    assert "base fails too" in cases["time_late_call"]["why_unchecked"]


def test_a_failure_that_only_the_heads_later_calls_show_stops_the_merge(shapes):
    failing = "if next(calls) > 100:\n        raise KeyError(n)\n    return min(n, 10**8)"
    shapes.edit("shapes.py", "return min(n, 10**8)", failing)
    shapes.edit("shapes.py", "def size", "calls = iter(range(10**9))\ndef size")
    _, result, cases = shapes.compare("-b", "steady")
    assert result["decision"] == "do not merge"
    assert "KeyError" in cases["time_steady"]["reason"]


@pytest.mark.parametrize(
    "first, later, verdict, newly_failed",
    [
        ((None, ERROR), [(None, ERROR), (None, ERROR)], "failed", True),
        ((None, ERROR), [(None, ERROR), (None, None)], "skipped", False),
        ((None, ERROR), [(ERROR, None)], "skipped", False),
        ((None, ERROR), [(None, ERROR), (ERROR, ERROR)], "failed", False),
        ((None, HUNG), [(None, HUNG)], "failed", True),
        ((None, HUNG), [(HUNG, HUNG)], "failed", False),
        ((ERROR, None), [(ERROR, None)], "fixed", False),
        ((ERROR, None), [(ERROR, ERROR)], "failed", False),
        ((ERROR, None), [(None, None)], "skipped", False),
        ((ERROR, ERROR), [], "failed", False),
    ],
)
def test_a_failure_on_one_side_must_recur_there_alone(first, later, verdict, newly_failed):
    runs = iter(later)
    found = not_measured("", *confirmed(first, runs.__next__))
    assert (found.verdict, found.newly_failed, [*runs]) == (verdict, newly_failed, [])
