"""What a comparison could not check, and what would cover it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.output.outputs import PRIVATE, VARIES
from loaderbench.gate.evidence import Examination
from loaderbench.gate.instruments.exact import Evidence
from loaderbench.gate.sides import dependencies
from loaderbench.gate.sides.upgrades import versions_of
from loaderbench.gate.uncovered import uncovered
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.messages import Pair

RUN_IT = "A scenario or a benchmark that runs that code and returns its result would cover it"
RUN_IT_IN_THE_LOADER = "A loader whose settings lead to that code would cover it"
USE_IT = "A benchmark that uses that package would cover it"
OWN_TESTS = "The project's own tests, with the new packages, would cover that"
NAME_IT = "Naming the new versions with --upgrade would compare them"
_FOR_OUTPUT = {
    VARIES: "Seeding its random numbers from the global generators would make it comparable",
    PRIVATE: "Returning plain values or arrays would make it comparable",
}


class Gap(NamedTuple):
    what: str
    remedy: str


def of_the_code(looks: Sequence[Examination]) -> Iterator[Gap]:
    """Code is covered only by a case whose output was compared."""
    change = looks[0].change
    declared = dependencies.between(change.base.side.folder, change.head.side.folder)
    declaring = {*declared.unread, *(one.file for one in declared.dependencies)}

    def left_by(cases: Sequence[tuple[Verdict, Pair[Evidence]]]) -> dict[str, str]:
        base, head = ([pair[side].trace for _, pair in cases] for side in (0, 1))
        found = uncovered(change, base, head)
        return {place: deed for place, deed in found if place not in declaring}

    found = ((look.verdicts[name], pair) for look in looks for name, pair in look.evidence.items())
    ran = [(case, pair) for case, pair in found if case.checked]
    is_a_loader = any(case.output_seen for case, _ in ran)
    remedy = RUN_IT_IN_THE_LOADER if is_a_loader else RUN_IT
    by_any = left_by(ran)
    for place, deed in by_any.items():
        yield Gap(f"{place}: no case {deed}", remedy)
    compared = [(case, pair) for case, pair in ran if case.output_compared]
    if len(compared) < len(ran) and not is_a_loader:
        for place, deed in left_by(compared).items():
            if place not in by_any:
                yield Gap(f"{place}: no case whose output was compared {deed}", remedy)


def of_the_packages(
    looks: Sequence[Examination], installed: Callable[[], Mapping[str, str]]
) -> Iterator[Gap]:
    """Packages that differ and that no case uses, and declarations that a side did not meet."""
    change = looks[0].change
    sides = change.base.side, change.head.side
    imports = (look.imports(name) for look in looks if change.packages for name in look.evidence)
    used = set[str]().union(*filter(None, imports))
    for name in sorted({package.name for package in change.packages}):
        if used.isdisjoint(m for one in change.packages if one.name == name for m in one.modules):
            yield Gap(f"no case uses {name}", USE_IT)
    declared = dependencies.between(sides[0].folder, sides[1].folder)
    for one in declared.dependencies:
        old, new = (versions_of(side, installed()) for side in sides)
        wanted = (one.base, old.get(one.name)), (one.head, new.get(one.name))
        if one.name not in old and one.name not in new:
            yield Gap(f"{one}, which is not installed here", "Installing it would cover that")
        elif one.head is None:
            yield Gap(f"{one}, but head had it all the same", OWN_TESTS)
        elif not all(
            versions is None or dependencies.is_met(versions, has) for versions, has in wanted
        ):
            ran_with = " and ".join(dict.fromkeys(has or "none" for _, has in wanted))
            yield Gap(f"{one}, but the sides ran with {ran_with}", OWN_TESTS)
    for file in declared.unread:
        yield Gap(
            f"{file}: it may change the dependencies, in a way that was not followed", NAME_IT
        )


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
