"""What a comparison could not check, and what would cover it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.output.outputs import PRIVATE, VARIES
from loaderbench.gate.change import Change
from loaderbench.gate.instruments.exact import Evidence
from loaderbench.gate.sides import dependencies
from loaderbench.gate.uncovered import uncovered
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.messages import Pair

RUN_IT = "A scenario or a benchmark that runs that code and returns its result would cover it"
RUN_IT_IN_THE_LOADER = "A loader whose settings lead to that code would cover it"
_FOR_OUTPUT = {
    VARIES: "Seeding its random numbers from the global generators would make it comparable",
    PRIVATE: "Returning plain values or arrays would make it comparable",
}


class Gap(NamedTuple):
    what: str
    remedy: str


def of_the_code(
    change: Change, verdicts: Iterable[Verdict], evidence: Mapping[str, Pair[Evidence]]
) -> Iterator[Gap]:
    """Code is covered only by a case whose output was compared."""

    def left_by(cases: Sequence[Verdict]) -> dict[str, str]:
        pairs = [evidence[case.name] for case in cases]
        return dict(uncovered(change, [b.trace for b, _ in pairs], [h.trace for _, h in pairs]))

    ran = [case for case in verdicts if case.checked]
    is_a_loader = any(case.output_seen for case in ran)
    remedy = RUN_IT_IN_THE_LOADER if is_a_loader else RUN_IT
    by_any = left_by(ran)
    for place, deed in by_any.items():
        yield Gap(f"{place}: no case {deed}", remedy)
    compared = [case for case in ran if case.output_compared]
    if len(compared) < len(ran) and not is_a_loader:
        for place, deed in left_by(compared).items():
            if place not in by_any:
                yield Gap(f"{place}: no case whose output was compared {deed}", remedy)
    for sentence in dependencies.hidden(change.base.side.folder, change.head.side.folder):
        yield Gap(sentence, "The project's own tests, with the new packages, would cover that")


def of_a_case(verdict: Verdict, evidence: Pair[Evidence] | None) -> Iterator[Gap]:
    name, is_alike = verdict.name, not evidence or evidence[0].failure == evidence[1].failure
    if verdict.reached and not verdict.settled and not is_alike:
        yield Gap(f"{name}: {verdict.verdict}, {verdict.reason}", "It must run on both sides")
    if verdict.not_comparable:
        why = verdict.why_not_comparable
        what = f"{name}: its output for {verdict.not_comparable[0]} is not comparable, as {why}"
        yield Gap(what, _FOR_OUTPUT.get(why, ""))
    if (seen := verdict.output_seen) and seen.how == "first":
        remedy = "A larger --budget, or a loader over less data, would cover whole epochs"
        yield Gap(f"{name}: only {seen} of each epoch were compared", remedy)


def of_new_files(names: Sequence[str]) -> Gap:
    more = f" and {len(names) - 1:,} more" if names[1:] else ""
    return Gap(
        f"{names[0]}{more}: the base cannot run without these new files, so both sides had them",
        "Have git ignore them if they are data, or else commit them first",
    )
