"""One list of cases from those that a suite gives on each side and under each set of variables."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from loaderbench.cases import Case, Variables, variant_of
from loaderbench.errors import UserError
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Listing
from loaderbench.gate.worker.messages import Failure

Replies = Sequence[Listing | Failure | None]  # from each side, the head last


def of_all(combinations: Sequence[Variables], list_sides: Callable[[Case], Replies]) -> Listing:
    """List the cases under each combination. `list_sides` takes a case that has only variables."""
    cases: list[Case] = []
    broken: dict[str, str] = {}
    passed_over: set[str] = set()
    heavy: tuple[str, ...] = ()
    for variables in combinations:
        variant = variant_of(dict(variables), [dict(other) for other in combinations])
        found = _of_the_sides(list_sides(Case("", variant=variant, variables=variables)))
        cases += [replace(case, variant=variant, variables=variables) for case in found.cases]
        broken |= {
            f"{file} [{variant}]" if variant else file: reason
            for file, reason in found.broken.items()
        }
        passed_over.update(found.passed_over)
        heavy = heavy if variables else found.heavy  # with variables, a case has its own Python
    return Listing(tuple(cases), broken, tuple(sorted(passed_over)), heavy)


def of_the_last(sides: Sequence[Side], list_side: Callable[[Side], Replies]) -> Listing:
    """List the tests of the head, or of the base if pytest cannot even start on the head."""
    replies: list[Listing | Failure | None] = []
    for side in reversed(sides):
        replies += list_side(side)
        if isinstance(listed := replies[-1], Listing):
            return listed
    return _of_the_sides(replies)


def _of_the_sides(replies: Replies) -> Listing:
    """Merge the sides' lists into one. A file is broken only if no side can import it."""
    listings = [reply for reply in replies if isinstance(reply, Listing)]
    for reply in replies:
        if isinstance(reply, Failure) and (reply.for_user or not listings):
            raise UserError(reply.for_user or f"the cases cannot be listed: {reply.reason}.")
    found: dict[str, Case] = {}
    for listing in reversed(listings):
        # As many parameters as the head has are the same ones, which may only print differently.
        known = {(case.benchmark, case.position[1]) for case in found.values()}
        for case in listing.cases:
            if (case.benchmark, case.position[1]) not in known:
                found.setdefault(case.name, case)
    broken = {
        file: reason
        for file, reason in listings[-1].broken.items()
        if all(file in listing.broken for listing in listings)
    }
    return replace(listings[-1], cases=tuple(found.values()), broken=broken)
