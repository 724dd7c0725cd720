"""The net change between any two commits: what is so at the later one, and not at the earlier.

The page is static, so each net change is worked out here, with the commits at which a range may
start and end to have it. The page's script only picks those that fit its range.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, pairwise

from loaderbench.cases import Case
from loaderbench.history import steps
from loaderbench.history.findings import KINDS, Finding, figure_of
from loaderbench.history.series import History

Places = int  # a set of commits, with a bit for each place


@dataclass(frozen=True)
class NetChange:
    """What one case did, in all, in any range from one of `starts` to one of `ends`."""

    kind: str
    findings: tuple[Finding, ...]  # that it consists of, oldest first
    starts: Places
    ends: Places
    ratio: float | None = None

    @property
    def case(self) -> Case:
        return self.findings[0].case

    @property
    def figure(self) -> str:
        return figure_of(self.case, self.ratio)


def sections(history: History, findings: Sequence[Finding]) -> dict[str, list[list[NetChange]]]:
    """Return the rows of each kind, the largest first. Cases that did the same share a row."""
    by_case = defaultdict[Case, list[Finding]](list)
    for finding in reversed(findings):
        by_case[finding.case].append(finding)
    rows = defaultdict[object, list[NetChange]](list)
    for case in sorted(by_case, key=lambda case: (not case.timed, case)):
        for change in _of_a_case(history, case, by_case[case]):
            if change.starts and change.ends:
                alike = (
                    case if change.ratio else (change.findings[0].text, change.findings[0].stands)
                )
                rows[change.kind, alike, change.starts, change.ends].append(change)
    in_order = sorted(rows.values(), key=lambda row: (-abs(math.log(row[0].ratio or 1)), -len(row)))
    found = {kind: [row for row in in_order if row[0].kind == kind] for kind in KINDS}
    return {kind: own for kind, own in found.items() if own}


def _between(first: int, after: int) -> Places:
    """Return the places from `first` up to the one before `after`."""
    return (1 << after) - (1 << first)


def _of_a_case(history: History, case: Case, own: Sequence[Finding]) -> Iterator[NetChange]:
    """Yield the net changes of one case, whose `own` findings are oldest first."""
    faults, works = [one for one in own if one.is_fault], _where_it_runs(history, case)
    yield from _of_faults(history, faults, works)
    moves = [one for one in own if one.ratio and one.kind not in ("open", "slightly slower")]
    yield from _of_moves(history, moves, works)
    fixes = {fault.undone_at for fault in faults}
    for one in own:
        is_told = one.is_fault or one in moves or (one.kind == "fix" and one.head in fixes)
        if not (is_told or one.kind == "work"):
            later = _between(one.head, len(history.commits))
            yield NetChange(one.kind, (one,), _between(0, one.head), later, one.ratio)


def _where_it_runs(history: History, case: Case) -> Places:
    """Return all places but those from a failure or a skip of the case up to its next result."""
    end, points = len(history.commits), history.merged.get(case, {})
    outcomes = {history.code[place]: point.outcome for place, point in points.items()}
    gaps = (_between(*span) for span in pairwise([*outcomes, end]) if outcomes[span[0]] != "ok")
    return _between(0, end) - sum(gaps)


def _of_faults(history: History, faults: Sequence[Finding], works: Places) -> Iterator[NetChange]:
    """Yield each fault for ranges that end with it, and its fix for those that start with it."""
    end = len(history.commits)

    def extent(one: Finding) -> Places:
        return _between(one.head, (one.fault and one.fault.after) or end)

    holds = defaultdict[str, Places](int)  # the same fault may have come back
    for one in faults:
        holds[one.text] |= extent(one)
    for one in faults:
        seen = extent(one) & works if one.kind == "wrong" else extent(one)
        yield NetChange(one.kind, (one,), _between(0, one.head) & ~holds[one.text], seen)
        if one.undone_at is not None:
            later = _between(one.undone_at, end) & ~holds[one.text]
            yield NetChange("fix", (one,), extent(one), later)


def _of_moves(history: History, moves: Sequence[Finding], works: Places) -> Iterator[NetChange]:
    """Yield the net change in time or memory for each run of a case's steps.

    A range has none if the case gives no number at one of its ends.
    """
    edges = [0, *(one.head for one in moves), len(history.commits)]
    for first, last in combinations_with_replacement(range(len(moves)), 2):
        if not (left := lasting(moves[first : last + 1])):
            continue
        ratio = math.prod(one.ratio or 1 for one in left)
        worse, better = ("slower", "faster") if left[0].step else ("more memory", "less memory")
        starts, ends = (_between(*edges[at : at + 2]) & works for at in (first, last + 1))
        yield NetChange(worse if ratio > 1 else better, tuple(left), starts, ends, ratio)


def lasting(moves: Sequence[Finding]) -> list[Finding]:
    """Return those of a case's neighbouring steps that change it in all. None do if they cancel.

    What is left of a step that the later ones undo is their noise, unless they surely went further.
    """
    left: list[Finding] = []
    while moves:
        first, undone_at = moves[0], moves[0].undone_at
        is_undone = undone_at is not None and undone_at <= moves[-1].head
        together = [one for one in moves if is_undone and one.head <= (undone_at or 0)] or [first]
        went_further = _direction(together) == -_direction([first])
        left += together if went_further or len(together) == 1 else []
        moves = moves[len(together) :]
    return left if left and _direction(left) else []


def _direction(moves: Sequence[Finding]) -> int:
    """Return 1 or -1 if these steps together surely make a step up or down, and otherwise 0."""
    least = steps.STEP if moves[0].step else steps.MEMORY_STEP
    ratio = math.prod(one.ratio or 1 for one in moves)
    low = math.prod((one.step and one.step.low) or one.ratio or 1 for one in moves)
    high = math.prod((one.step and one.step.high) or one.ratio or 1 for one in moves)
    return 1 if ratio >= least and low > 1 else -1 if 1 / ratio >= least and high < 1 else 0
