"""The reasoning, on made-up histories. Commits are letters; a capital changes no code."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderbench.cases import Case
from loaderbench.folders import SUITE
from loaderbench.history.entries import Baseline, Commit, Confirmation, ReportedFinding
from loaderbench.history.nightly.review import Review
from loaderbench.history.nightly.summary import NightlySummary
from loaderbench.history.store import Store

TIMED = Case("m.C.time_it", type="time", unit="seconds")
ERROR = Case("m.C.track_error", unit="error", tags=frozenset({"check"}))


def settle(line, stored, truth=None, mark=None, case=TIMED, verdict=None):
    """Review, answering every question from the true times, until none is left."""
    commits = [Commit(letter, 0, None, letter.isupper()) for letter in line]
    values = {commit: {case.name: value} for commit, value in stored.items()}
    truth, answers = truth or stored, []
    marks = {case.name: Baseline(case.name, mark, truth[mark], 0)} if mark else {}
    while True:
        review = Review(commits, values, answers, lambda _: True)
        review.check(line[-1], [case], marks)
        if not review.wanted:
            return review, answers
        base, head, name = review.wanted[0]
        ratio = truth[head] / truth[base]
        said = verdict or ("slower" if ratio > 1 else "faster" if ratio < 1 else "same")
        answers.append(Confirmation(base, head, name, ratio, ratio, ratio, said, False, "m", 0))


def places(review):
    return [finding.base + finding.head for finding in review.findings]


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_every_slower_commit_is_found_though_only_the_head_is_stored(slower):
    line, truth = "abcdefghijklm"[: len(slower) + 1], {"a": 1.0}
    for before, commit, step in zip(line, line[1:], slower, strict=False):
        truth[commit] = truth[before] * (1.1 if step else 1)
    review, _ = settle(line, {line[-1]: truth[line[-1]]}, truth, mark="a")
    assert places(review) == [line[i : i + 2] for i, step in enumerate(slower) if step]


def test_a_step_in_stored_times_that_the_comparison_denies_is_no_finding():
    review, answers = settle("ab", {"a": 1, "b": 3}, {"a": 1, "b": 1}, mark="a")
    assert not review.findings
    assert len(answers) == 1
    assert review.checked == [TIMED.name]


def test_a_slowdown_behind_a_broken_commit_is_given_as_a_range():
    review, _ = settle("abcd", {"a": 1, "b": None, "c": 2, "d": 2}, mark="a")
    assert places(review) == ["ac"]


def test_noise_is_tried_twice_and_leaves_the_mark_where_it_is():
    review, answers = settle("ab", {"a": 1, "b": 1}, mark="a", verdict="inconclusive")
    assert len(answers) == 2
    assert review.undecided
    assert not review.checked
    assert not review.findings


def test_breakage_is_placed_at_its_first_commit_and_leaves_the_mark():
    review, _ = settle("abcd", {"a": 1, "b": 1, "c": None, "d": None}, mark="a")
    assert review.findings == [ReportedFinding("b", "c", TIMED.name, "stopped")]
    assert not review.checked


def test_an_error_that_rises_from_zero_is_wrong_output():
    review, answers = settle("abc", {"a": 0, "b": 0.5, "c": 0.5}, mark="a", case=ERROR)
    assert review.findings == [ReportedFinding("a", "b", ERROR.name, "wrong")]
    assert not answers


def test_stored_memory_alarms_where_it_rose_beyond_its_noise():
    peak = Case("m.C.track_peak", unit="bytes")
    review, answers = settle("abcd", {"a": 100, "b": 110, "c": 178, "d": 178}, mark="a", case=peak)
    assert review.findings == [ReportedFinding("b", "c", peak.name, "more memory")]
    assert not answers


TRACKED = Case("m.C.track_accuracy", unit="unit")
CASES = (
    *(TIMED, ERROR, TRACKED),
    *(Case("m.C.track_it", unit=unit) for unit in ("ms", "MB", "bytes", "rows/s")),
    Case("m.C.peakmem_it", unit="bytes", type="peakmemory"),
)


def answered(case, before, after, **found):
    """Review one case from a to b, where the gate gives the same answer to every question."""
    line, answers = [Commit(letter, 0, None, False) for letter in "ab"], []
    while True:
        review = Review(line, {"b": {case.name: after}}, answers, bool)
        review.check("b", [case], {case.name: Baseline(case.name, "a", before, 0)})
        if not review.wanted:
            return review, answers
        answer = Confirmation(*review.wanted[0], None, None, None, "same", False, "m", 0, worse=())
        answers.append(replace(answer, **found))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name} in {case.unit}")
@pytest.mark.parametrize(("before", "after"), [(0, 9), (1, 1.1), (1, 9), (None, 9), (None, None)])
def test_a_case_that_got_worse_is_reported_or_else_not_counted_as_checked(case, before, after):
    review, _ = answered(case, before, after, worse=("output",))
    states = review.checked, review.unchecked, review.numberless
    assert sum(case.name in state for state in states) == 1
    assert bool(review.findings) == (case.name in review.checked)


def test_a_tracked_value_is_compared_with_no_clock_and_only_if_it_moved():
    review, answers = answered(TRACKED, 0.99, 0.1, worse=("output",))
    assert review.findings == [ReportedFinding("a", "b", TRACKED.name, "output changed")]
    assert review.exact == {("a", "b", TRACKED.name)}
    review, answers = answered(TRACKED, 0.99, 0.99)
    assert review.checked == [TRACKED.name]
    assert not answers


@pytest.mark.parametrize("case", [TIMED, TRACKED])
def test_a_case_that_the_gate_could_not_check_is_not_counted(case):
    review, _ = answered(case, 1, 2, why_unchecked="it varies")
    assert (review.checked, review.unchecked) == ([], {case.name: "it varies"})
    review, _ = answered(case, 1, 2, verdict="skipped")
    assert (review.checked, review.skipped) == ([], [case.name])
    review, _ = answered(case, 1, 2, verdict="skipped", why_unchecked="the disk is full")
    assert (review.settled, review.unsettled("b")) == ([], [case.name])


@pytest.mark.parametrize(
    ("checked", "title"),
    [(2, "No new regression in 2 cases, but 1 case not checked"), (0, "1 case not checked")],
)
def test_the_summary_names_each_unchecked_case_and_why(checked, title):
    summary = NightlySummary(
        "refanto", "#", "m", measured=["b"], checked=checked, unchecked={"a": "why"}
    )
    assert summary.title == title
    assert summary.markdown().splitlines()[-1] == "| `a` | `why` |"


def test_a_leak_is_placed_with_no_timing_though_the_time_is_open():
    line, answers = [Commit(letter, 0, None, False) for letter in "abcde"], []
    while True:
        review = Review(line, {"e": {TIMED.name: 1}}, answers, bool)
        review.check("e", [TIMED], {TIMED.name: Baseline(TIMED.name, "a", 1, 0)})
        if not review.wanted:
            break
        assert not answers or review.wanted[0] in review.exact
        base, head, _ = question = review.wanted[0]
        worse = ("memory",) if base < "d" <= head else ()
        found = None, None, None, "inconclusive", False
        answers.append(Confirmation(*question, *found, "m", 0, worse=worse))
    assert review.findings == [ReportedFinding("c", "d", TIMED.name, "more memory")]


def test_a_case_that_was_not_settled_is_never_called_free_of_regressions():
    review, _ = settle("ab", {"a": 1, "b": 1}, mark="a", verdict="inconclusive")
    text = NightlySummary(
        "refanto", "b", "m", compared=2, unsettled=review.unsettled("b")
    ).markdown()
    assert text.startswith("## Not settled: 1 case")
    assert "No new regression" not in text


@pytest.mark.parametrize(
    ("checked", "started", "title"),
    [
        (3, 0, "No new regression in 3 cases"),
        (3, 1, "No new regression in 3 cases, and first results of 1 case, with no baseline"),
        (0, 4, "First results of 4 cases"),
        (0, 0, "More of the history"),
    ],
)
def test_a_regression_is_denied_only_for_cases_that_had_a_baseline(checked, started, title):
    summary = NightlySummary("refanto", "#", "m", measured=["b"], checked=checked, started=started)
    assert summary.title.startswith(title)


@pytest.mark.parametrize(
    ("raised", "ratio", "known"),
    [
        ("bc", 2, True),
        ("ad", 2, True),  # before it could be narrowed
        ("ab", 2, False),
        ("cd", 2, False),
        ("bx", 2, True),  # x was force-pushed away
        ("bx", 1.2, False),
    ],
)
def test_a_finding_is_known_if_an_alarm_covered_it(raised, ratio, known):
    review = Review([Commit(letter, 0, None, False) for letter in "abcd"], {}, [], lambda _: True)
    alarm = ReportedFinding(*raised, TIMED.name, "slower", ratio, "m", 0)
    assert review.is_known(ReportedFinding("b", "c", TIMED.name, "slower", 2), [alarm]) == known


@pytest.mark.parametrize(("low", "known"), [(14, True), (19, False)])
def test_after_a_force_push_noise_in_the_ratio_does_not_alarm_again(low, known):
    answer = Confirmation("a", "b", TIMED.name, 20, low, 28, "slower", False, "m", 0)
    review = Review([Commit(letter, 0, None, False) for letter in "ab"], {}, [answer], bool)
    alarm = ReportedFinding("a", "x", TIMED.name, "slower", 15, "m", 0)
    assert review.is_known(ReportedFinding("a", "b", TIMED.name, "slower", 20), [alarm]) == known


def test_the_alarms_of_the_first_release_are_known():
    raised = Store(SUITE / "tests/compatibility/version-1/results").read(ReportedFinding)
    assert {alarm.kind for alarm in raised} == {"slower", "failed"}
    for alarm in raised:
        review = Review(
            [Commit(at, 0, None, False) for at in (alarm.base, alarm.head)], {}, [], bool
        )
        kind = alarm.kind.replace("failed", "stopped")
        finding = ReportedFinding(alarm.base, alarm.head, alarm.case, kind)
        assert review.is_known(finding, raised)
        assert not review.is_known(replace(finding, kind="more memory"), raised)


def test_a_library_error_stays_text_in_the_summary():
    finding = ReportedFinding("a", "b", "case", "failed", reason="x | `y`\n# @someone")
    row = NightlySummary("refanto", "#", "m", alarms=[finding]).markdown().splitlines()[-1]
    assert row == r"| `case` | failed: `` x \| `y` # @someone `` | a | b |"
