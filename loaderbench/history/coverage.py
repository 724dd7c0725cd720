"""Which changes between two commits the stored values decide, and which have not been checked."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from loaderbench.cases import Case
from loaderbench.history import steps
from loaderbench.history.series import History

NOT_YET = "it has not been compared yet"
LEFT_OUT = "the suite leaves it out of comparisons"


class UncheckedChange(NamedTuple):
    """A commit at which a case could have got worse without a finding, with the reason."""

    case: Case
    head: int  # a place in the list of commits
    why: str


def has_grown(case: Case, before: float, after: float) -> bool:
    """Whether a stored size rose by more than its noise."""
    return case.unit == "bytes" and 0 < steps.MEMORY_STEP * before < after


def needs_comparison(case: Case, before: float, after: float) -> bool:
    """Whether only the gate can tell that a case with these stored values got worse."""
    if case.timed:
        return not case.is_control
    if case.is_control or case.is_count or case.is_check:
        return False
    return before != after and not has_grown(case, before, after)


def stored_pairs(history: History) -> Iterator[tuple[Case, int, int, float, float]]:
    """Yield each case's neighbouring values where the library changed between them.

    An item is the case, the places of the two commits, and the values there.
    """
    for case, points in history.merged.items():
        values = {at: point.value for at, point in points.items() if point.outcome == "ok"}
        for base, head in pairwise(values):
            if history.code[base] != history.code[head]:
                yield case, base, head, values[base], values[head]


def unchecked(history: History) -> list[UncheckedChange]:
    """Return the commits and cases that no comparison has checked.

    A time that merely awaits its comparison is left out, since the open steps tell of that.
    """
    known, code, found = steps.evidence(history), history.code, []
    for case, base, head, before, after in stored_pairs(history):
        if not needs_comparison(case, before, after):
            continue
        exact = known[case.name].get((code[base], code[head]))
        if exact and exact.why_unchecked:
            found.append(UncheckedChange(case, code[head], exact.why_unchecked))
        elif not (exact or case.timed or case.unit == "bytes"):  # of bytes, a large rise is found
            found.append(UncheckedChange(case, code[head], NOT_YET))
    for case in history.scenarios:
        doubts = ((head, exact.why_unchecked) for (_, head), exact in known[case.name].items())
        found += (UncheckedChange(case, head, why) for head, why in doubts if why)
    return found
