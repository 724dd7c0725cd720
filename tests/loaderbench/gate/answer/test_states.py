"""Each case ends in one state, and *Safe* follows only from evidence."""

import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.gate import answer
from loaderbench.gate.answer.states import Gap, conclude
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.queue.failures import not_measured
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.verdicts import UNFINISHED, Comparison, Verdict, accepting
from loaderbench.gate.verdicts.accepting import KINDS
from loaderbench.gate.worker.messages import Failure
from loaderbench.output.outputs import ONLY_HEAD_VARIES, VARIES
from loaderbench.timing.epochs import Seen

ERROR = Failure("failed", "OSError: No space left on device")
HUNG = Failure("failed", "it hung", cause="hung")
KILLED = Failure("failed", "its process crashed: Killed", cause="chance")
REFUSED = Failure("skipped", "Read-only file system")
SKIP = Failure("skipped", "too large", cause="suite")
RAN = Verdict("", "same", checked=True, output_compared=True)
ODD = replace(RAN, not_comparable=("it",))
TO_TIME = replace(RAN, owed="time")


def timed(*ratios, first_epochs=(), failures=None, threshold=0.02):
    test = PairedTest("", 1 / 200, threshold)
    for index, ratio in enumerate(ratios):
        first = (1.0, first_epochs[index]) if first_epochs else None
        seen = Seen("whole", 1, 1) if first_epochs else None
        test.add(TimedPair(ratio, (1.0, ratio), first=first, seen=seen), 1)
    if failures:
        test.add(failures, 1)
    return test.result(TO_TIME)


# What befell a case: its verdict, its state, and the kind of --accept that turns that to accepted.
FATES = {
    "compared": (RAN, "checked", ""),
    "as fast": (timed(1.0, 1.001, 0.999, 1.0, 1.0), "checked", ""),
    "within a quarter": (timed(1.0, 1.05, 0.96, 1.03, 0.97, 1.0), "checked", ""),
    "fixed": (not_measured("", ERROR, None), "checked", ""),
    "not reached": (Verdict("", "same", reached=False), "not reached", ""),
    "skipped": (not_measured("", SKIP, SKIP), "skipped", ""),
    "slower": (timed(2.0, 2.01, 1.99, 2.0), "worse", "time"),
    "changed": (replace(RAN, output_changed=True), "worse", "output"),
    "newly fails": (not_measured("", None, ERROR), "worse", "failure"),
    "always fails": (not_measured("", ERROR, ERROR), "unchecked", "failure"),
    "fails early": (replace(not_measured("", ERROR, ERROR), reached=False), "unchecked", "failure"),
    "always hangs": (not_measured("", HUNG, HUNG), "unchecked", "failure"),
    "hangs on the base": (not_measured("", HUNG, None), "unchecked", "failure"),
    "killed on the base": (not_measured("", KILLED, None), "unchecked", "failure"),
    "refused": (not_measured("", REFUSED, REFUSED), "unchecked", "failure"),
    "refused, then skipped": (not_measured("", REFUSED, SKIP), "unchecked", "failure"),
    "skipped on the head": (not_measured("", None, SKIP), "unchecked", "failure"),
    "skipped on the base": (not_measured("", SKIP, None), "unchecked", "failure"),
    "fails when timed": (timed(1.0, failures=(ERROR, ERROR)), "unchecked", "failure"),
    "base fails when timed": (timed(1.0, failures=(ERROR, None)), "unchecked", "failure"),
    "never timed": (timed(), "unchecked", "time"),
    "timed twice": (timed(3.0, 3.0), "unchecked", "time"),
    "noisy": (timed(0.6, 1.7, 0.9, 1.3), "unchecked", "time"),
    "slow start": (timed(1.0, 1.0, 1.0, first_epochs=[2, 9, 3]), "unchecked", "time"),
    "size not measured": (replace(RAN, owed="memory"), "unchecked", "memory"),
    "varies": (replace(ODD, why_not_comparable=VARIES), "checked", ""),
    "the head varies": (replace(ODD, why_not_comparable=ONLY_HEAD_VARIES), "unchecked", "output"),
    "memory not measured": (replace(RAN, reason=UNFINISHED), "unchecked", ""),
    "unforeseen": (Verdict("", "inconclusive"), "unchecked", ""),
}


def cases_of(fates):
    return [replace(FATES[fate][0], name=f"case{index}") for index, fate in enumerate(fates)]


def answered(fates, accepted=(), **more):
    found = conclude(cases_of(fates), (), accepted, 0.02)
    gaps = tuple(gap.what for gap in found.gaps)
    fields = {"decision": found.decision, "not_covered": gaps, "accepted": accepted, **more}
    return answer.of(Comparison("0" * 40, None, 0.02, 0.995, 1, found.cases, **fields))


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(sorted(FATES)), min_size=1, max_size=4),
    st.sets(st.sampled_from(KINDS)),
    st.booleans(),
)
def test_the_decision_follows_from_the_states(fates, accepted, has_a_gap):
    gaps = [Gap("no case runs f", "")] if has_a_gap else []
    found = conclude(cases_of(fates), gaps, accepted, 0.02)
    states = ["accepted" if FATES[fate][2] in accepted else FATES[fate][1] for fate in fates]
    assert [case.state for case in found.cases] == [s.replace("worse", "checked") for s in states]
    assert all(bool(case.why_unchecked) == (case.state == "unchecked") for case in found.cases)
    assert (found.decision == "do not merge") == ("worse" in states)
    if "worse" in states:
        return
    named = [gap.what.partition(":")[0] for gap in found.gaps]
    assert all(case.name in named for case in found.cases if case.state == "unchecked")
    if has_a_gap or "unchecked" in states:
        assert found.decision == "not verified"
    elif "checked" in states:
        assert found.decision == "safe"


@pytest.mark.parametrize("fate", sorted(FATES))
def test_each_fate_has_its_state_and_its_answer(fate):
    state = FATES[fate][1]
    first_words = {"worse": "Do not merge", "unchecked": "Not verified"}.get(state, "Safe")
    text = answered(["compared", fate])
    assert text.startswith(first_words)
    assert ("case1" in text) == (first_words != "Safe")


@pytest.mark.parametrize("fates", [["skipped"], ["always fails"], ["skipped", "not reached"]])
def test_with_no_evidence_nothing_is_safe(fates):
    assert answered(fates, {"failure"}).startswith("Not verified")


def test_an_acceptance_leaves_out_only_the_cases_that_match():
    fates = ["compared", "always fails", "always fails"]
    assert "but case2: base fails too" in answered(fates, {"failure:case1"})
    assert answered(fates, {"failure:case[12]"}).startswith(
        "Safe but for what is accepted: case1 was not checked (and 1 more case)."
    )


@pytest.mark.parametrize("name", ["it(2)", "it [BACKEND=my-blas]", "it('(')", "it('*', '$')"])
def test_the_suggested_acceptance_works_as_typed(name):
    _, option = shlex.split(accepting.options_for("output", [name]))
    accepting.check([option])
    case = replace(FATES["changed"][0], name=name)
    assert conclude([case], (), [option], 0.02).decision == "safe"


def test_a_slowdown_below_the_users_threshold_need_not_be_ruled_out():
    case = timed(1.3, 1.31, 1.29, 1.3, 1.3, threshold=0.5)
    assert conclude([case], (), (), 0.5).decision == "safe"


def test_what_an_early_answer_left_untimed_is_unchecked_but_not_listed():
    found = conclude([FATES["changed"][0], TO_TIME], (), (), 0.02)
    assert found.cases[1].state == "unchecked"
    assert found.gaps == ()


def test_the_answer_counts_what_was_left_out():
    assert answered(["compared"], left_out=3).endswith(". Your --bench left out 3 cases.")
