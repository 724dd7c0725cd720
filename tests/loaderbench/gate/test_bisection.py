"""The search, on histories whose times are known. None is a broken commit."""

import pytest

from loaderbench.gate.bisection import SYMPTOMS, Search, Span, to_follow
from loaderbench.gate.verdicts import Verdict


def steps(times, unclear=()):
    def measure(low, high):
        if times[high] is None:
            return Verdict("case", "failed", newly_failed=True)
        ratio = times[high] / times[low]
        verdict = "slower" if ratio > 1.1 else "faster" if ratio < 0.9 else "same"
        return Verdict("case", "inconclusive" if (low, high) in unclear else verdict, ratio)

    last = len(times) - 1
    found = Search(measure, SYMPTOMS["became slower"]).narrow(
        Span(range(last + 1), measure(0, last))
    )
    return [(span.commits[0], span.commits[-1]) for span in found]


@pytest.mark.parametrize("at", range(1, 12))
def test_one_step_is_found_wherever_it_is(at):
    assert steps([1] * at + [2] * (12 - at)) == [(at - 1, at)]


def test_several_steps_are_all_found():
    assert steps([1, 1, 2, 2, 2, 2, 3, 3, 3]) == [(1, 2), (5, 6)]


def test_broken_commits_are_stepped_over():
    assert steps([1, 1, 1, None, None, 1, 2, 2]) == [(5, 6)]


def test_a_change_behind_broken_commits_is_a_range():
    assert steps([1, 1, None, None, 2, 2]) == [(1, 4)]


def test_a_gradual_change_is_a_range():
    assert steps([1, 1.04, 1.08, 1.12, 1.16]) == [(0, 4)]


def test_an_unclear_half_is_searched_but_never_blamed():
    assert steps([1, 1, 1, 1, 2], unclear={(2, 4)}) == [(3, 4)]
    assert steps([1, 1, 1, 1, 2], unclear={(2, 4), (3, 4)}) == [(0, 4)]


@pytest.mark.parametrize(
    "ratio, changed, followed",
    [
        (1.03, True, "changed its output"),
        (1.5, True, "became slower"),
        (1.03, False, "became slower"),
    ],
)
def test_a_slight_slowdown_yields_to_exact_evidence(ratio, changed, followed):
    assert to_follow([Verdict("case", "slower", ratio, output_changed=changed)]) == followed
