"""The one state in which each case ends, and the decision that follows from those states.

A case is unchecked unless there is evidence for another state. So a way of failing that nobody
foresaw gives *Not verified*, and never *Safe*.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from loaderbench.gate.verdicts import UNFINISHED, Decision, Verdict, nothing_was_checked
from loaderbench.gate.verdicts.accepting import objections
from loaderbench.output.outputs import LEFT_OUT, NOT_REPEATED, ONLY_HEAD_VARIES, PRIVATE, VARIES
from loaderbench.units import plural

GO_ON = "To check them, raise --deadline, or choose fewer cases with --bench"
_SEED_IT = "Seeding its random numbers from the global generators would make it comparable"
_FOR_OUTPUT = {
    VARIES: _SEED_IT,
    ONLY_HEAD_VARIES: _SEED_IT,
    PRIVATE: "Returning plain values or arrays would make it comparable",
    NOT_REPEATED: "To leave out a test that is flaky, pass --accept output:PATTERN",
}


class Gap(NamedTuple):
    """Something that a comparison could not check, and what would cover it."""

    what: str
    remedy: str


class Doubt(NamedTuple):
    """A reason why a case is unchecked."""

    kind: str  # of --accept that leaves it out. It is empty where there is none
    why: str
    remedy: str


@dataclass(frozen=True)
class Conclusion:
    """The decision on a comparison, with the cases and the gaps from which it follows."""

    decision: Decision
    cases: tuple[Verdict, ...]  # each with its state
    gaps: tuple[Gap, ...]  # the unchecked cases first


def conclude(
    cases: Sequence[Verdict],
    gaps: Sequence[Gap],
    accepted: Collection[str],
    threshold: float,
    stopped: str = "",
) -> Conclusion:
    """Give each case its state, and decide.

    `gaps` are those that belong to no one case. `stopped` says why the work was cut short, if so.
    """
    is_blocked = any(objections(accepted, case.worse, case.name) for case in cases)
    settled, of_cases, unfinished = [], [], 0
    for case in cases:
        doubts = list(_doubts(case, threshold))
        left = [one for one in doubts if objections(accepted, [one.kind], case.name)]
        if objections(accepted, case.worse, case.name):
            settled.append(replace(case, state="checked"))
        elif left:
            settled.append(replace(case, state="unchecked", why_unchecked=left[0].why))
        elif doubts or case.worse:
            settled.append(replace(case, state="accepted"))
        elif case.skipped_by_suite:
            settled.append(replace(case, state="skipped"))
        else:
            settled.append(replace(case, state="checked" if case.reached else "not reached"))
        # Measuring stops at a reason not to merge. What that leaves open is not worth a line each.
        is_cut_short = is_blocked or bool(stopped)
        open_ones = [one for one in left if is_cut_short and one.kind in ("", case.owed)]
        unfinished += bool(open_ones)
        of_cases += [
            Gap(f"{case.name}: {one.why}", one.remedy) for one in left if one not in open_ones
        ]
    if unfinished and not is_blocked:
        of_cases.insert(
            0,
            Gap(f"{stopped} with {unfinished:,} of {plural(len(cases), 'case')} unchecked", GO_ON),
        )
    is_earned = not (gaps or nothing_was_checked(cases)) and all(
        case.state != "unchecked" for case in settled
    )
    decision: Decision = "safe" if is_earned else "not verified"
    if is_blocked:
        decision = "do not merge"
    return Conclusion(decision, tuple(settled), (*of_cases, *gaps))


def _doubts(case: Verdict, threshold: float) -> Iterator[Doubt]:
    """Yield each reason why a case cannot count as checked."""
    if case.verdict in ("failed", "skipped"):
        if not (case.newly_failed or case.skipped_by_suite):
            yield _did_not_run(case)
        return
    if case.reached and not (case.checked or case.newly_failed or case.verdict == "fixed"):
        yield Doubt("", case.reason or "it was not run", "")
    # A value that is only left out covers nothing. A loader has no other output to go by.
    if case.not_comparable and (case.output_seen or case.why_not_comparable not in LEFT_OUT):
        why = case.why_not_comparable
        what = f"its output for {case.not_comparable[0]} is not comparable, as {why}"
        yield Doubt("output", what, _FOR_OUTPUT.get(why, ""))
    elif case.output_seen and not (case.output_compared or case.newly_failed):
        yield Doubt("output", "the base has no batches to compare with", "")
    if (seen := case.output_seen) and seen.how == "first":
        remedy = "A larger --budget, or a loader over less data, would cover whole epochs"
        yield Doubt("output", f"only {seen} of each epoch were compared", remedy)
    if case.checked and case.reason == UNFINISHED:
        yield Doubt("", UNFINISHED, "")
    if case.owed and case.owed not in case.worse and not case.is_bounded(threshold):
        yield _not_bounded(case)


def _did_not_run(case: Verdict) -> Doubt:
    remedy = "A case must run on both sides. If one never can here, pass --accept failure:PATTERN"
    return Doubt("failure", case.reason or "it did not run", remedy)


def _not_bounded(case: Verdict) -> Doubt:
    """Word the doubt on a case for which a large rise of time or size is not ruled out."""
    if case.ratio is None:
        return Doubt(case.owed, case.reason or "it was not measured", "")
    what = "took" if case.owed == "time" else "needed"
    how = "long" if case.owed == "time" else "much memory"
    bound = f", and may be up to {case.high:.3g} times" if case.high else ", in too few runs"
    return Doubt(
        case.owed,
        f"it {what} {case.ratio:.2f} times as {how}{bound}: {case.reason or 'that is not certain'}",
        "",
    )
