"""Where each timed case got slower or faster. `findings` lists these steps with all else.

Stored times come from separate runs, so they never make a step. They can only ask for a comparison.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median
from typing import Literal

from loaderbench.cases import Case
from loaderbench.history.entries import Confirmation, ExactEvidence
from loaderbench.history.rows import Setup
from loaderbench.history.series import History, numbers

STEP = 1.1
MEMORY_STEP = 1.25  # stored peaks of the same code differ by up to a tenth
MOST = 0.7  # of a step's logarithm, which later steps give back before it can count as undone
# Stored times have shifted if so many after a commit all differ from as many before by this factor.
SHIFTS = {1: 2, 2: 1.3, 3: 1.2, 4: 1.1}
KINDS = {"slower": "still slower", "faster": "still faster", "undone": "undone", "open": "open"}
Span = tuple[int, int]  # places of two commits that changed the library


@dataclass(frozen=True)
class StoredChange:
    """What is known of one case between two commits. Unless it is level, it is a step."""

    case: Case
    base: int  # places in the list of commits
    head: int
    status: Literal["standing", "undone", "open", "level"] = "level"
    paired: Confirmation | None = None
    evidence: ExactEvidence | None = None
    counts: ExactEvidence | None = None  # the evidence, or that of the loader with no workers
    stored: float = math.nan  # head's stored time over base's
    shift: float | None = None  # of the stored times, if they stay shifted
    undone_at: int | None = None  # the place of the step that took most of this one back

    @property
    def confirmed(self) -> bool:
        return self.status in ("standing", "undone")

    @property
    def ratio(self) -> float:
        """That of the paired comparison. An open step with none has that of the stored times."""
        return (self.paired and self.paired.ratio) or self.shift or self.stored

    @property
    def low(self) -> float | None:
        return self.paired.low if self.paired else None

    @property
    def high(self) -> float | None:
        return self.paired.high if self.paired else None

    @property
    def kind(self) -> str:
        """The status, with `standing` as `slower` or `faster`."""
        direction = "slower" if self.ratio > 1 else "faster"
        return direction if self.status == "standing" else self.status

    @property
    def moved(self) -> dict[str, tuple[float, float]]:
        return (self.counts and self.counts.moved) or {}

    @property
    def is_unreached(self) -> bool:
        return bool(self.evidence and not self.evidence.reached)

    @property
    def is_timed(self) -> bool:
        """Whether the paired interval shows a change, or rules out a step."""
        if not (self.paired and self.paired.ratio):
            return False
        if self.paired.verdict != "inconclusive" or not (self.low and self.high):
            return self.paired.verdict in ("slower", "faster", "same")
        return not self.low <= 1 <= self.high or (self.low >= 1 / STEP and self.high <= STEP)

    @property
    def is_suspect(self) -> bool:
        return bool(self.moved or self.shift or (self.evidence and self.evidence.output_changed))


def _has_steps(case: Case, exact: Mapping[Span, ExactEvidence]) -> bool:
    """A time that a `track_` benchmark reports has them once the gate has run that case."""
    is_tracked = case.quantity == "time" and any(each.ran for each in exact.values())
    return (case.timed or is_tracked) and not case.is_control


def changes(history: History) -> dict[Case, list[StoredChange]]:
    """For each timed case of the library, all that is known from commit to commit, oldest first."""
    paired: dict[str, dict[Span, Confirmation]] = defaultdict(dict)
    for run in history.confirmations:
        if run.ratio and (span := span_of(history, run)):
            paired[run.case][span] = run
    found, slowness = evidence(history), drift(history)
    return {
        case: _of_case(history, case, paired[case.name], found, slowness)
        for case in sorted(history.merged)
        if _has_steps(case, found[case.name]) and numbers(history.merged[case])
    }


def among(found: Mapping[Case, Sequence[StoredChange]]) -> list[StoredChange]:
    """The steps, newest first and then largest first."""
    steps = (change for own in found.values() for change in own if change.status != "level")
    return sorted(steps, key=lambda step: (-step.head, -abs(math.log(step.ratio))))


def tally(kinds: Mapping[str, int]) -> str:
    counts = (f"{kinds.get(kind, 0)} {words}" for kind, words in KINDS.items())
    return f"Steps in the whole history: {', '.join(counts)}."


def level(own: Sequence[StoredChange], times: Mapping[int, float]) -> dict[int, float]:
    """A line that moves only by confirmed steps, through the median of its last flat stretch."""
    steps = [step for step in own if step.confirmed and step.head <= max(times)]
    start = max((step.head for step in steps), default=0)
    anchor = median(time for place, time in times.items() if place >= start)
    return {
        place: anchor / math.prod(step.ratio for step in steps if step.head > place)
        for place in times
    }


def evidence(history: History) -> dict[str, dict[Span, ExactEvidence]]:
    """By the name of each case, at today's revision."""
    revisions = {case.name: case.revision for case in (*history.merged, *history.scenarios)}
    found: dict[str, dict[Span, ExactEvidence]] = defaultdict(dict)
    for each in history.evidence:
        span = span_of(history, each)
        for name in each.cases:
            if span and revisions.get(name) == each.revision:
                found[name][span] = each
    return found


def drift(history: History) -> dict[Setup, dict[int, float]]:
    """How slow each machine was while it measured each commit: 1 is its controls' usual time."""
    ratios: dict[Setup, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (setup, case), series in history.series.items():
        if case.timed and case.is_control and (times := numbers(series)):
            usual = median(times.values())
            for place, time in times.items():
                ratios[setup][place].append(time / usual)
    return {setup: {at: median(own[at]) for at in sorted(own)} for setup, own in ratios.items()}


def span_of(history: History, entry: Confirmation | ExactEvidence) -> Span | None:
    base, head = (history.places.get(commit) for commit in (entry.base, entry.head))
    if base is None or head is None or history.code[base] >= history.code[head]:
        return None
    return history.code[base], history.code[head]


def _of_case(
    history: History,
    case: Case,
    paired: Mapping[Span, Confirmation],
    found: Mapping[str, Mapping[Span, ExactEvidence]],
    slowness: Mapping[Setup, Mapping[int, float]],
) -> list[StoredChange]:
    twin, code = history.extras.counted_as(case.name), history.code

    def known(base: int, head: int) -> StoredChange:
        span = code[base], code[head]
        own, other = found[case.name].get(span), found[twin].get(span)
        own = own if own and own.ran else None
        counted = (each for each in (own, other) if own and each and each.moved is not None)
        return StoredChange(
            case, base, span[1], "level", paired.get(span), own, next(counted, None)
        )

    steps = _confirmed(known(*span) for span in paired)
    shifts: dict[bool, dict[int, float]] = {False: {}, True: {}}  # by whether the pair is examined
    for setup, series in history.machines[case].items():
        for examined, places in shifts.items():
            places |= _shifts(numbers(series), slowness.get(setup, {}), steps, examined)
    others, times = [], numbers(history.merged[case])
    for base, head in pairwise(times):
        overlap = (max(step.base, code[base]) < min(step.head, code[head]) for step in steps)
        if code[base] != code[head] and not any(overlap):
            change = known(base, head)
            shift = shifts[bool(change.evidence)].get(head)
            change = replace(change, stored=times[head] / times[base], shift=shift)
            is_open = change.is_suspect and not (change.is_unreached or change.is_timed)
            others.append(replace(change, status="open") if is_open else change)
    return sorted([*steps, *others], key=lambda change: change.head)


def _confirmed(compared: Iterable[StoredChange]) -> list[StoredChange]:
    """Each step at the narrowest range that shows it, and whether later ones took it back."""
    large = [
        change
        for change in compared
        if change.is_timed
        and not change.is_unreached
        and max(change.ratio, 1 / change.ratio) >= STEP
        and change.paired
        and change.paired.verdict != "same"
    ]

    def holds(outer: StoredChange, inner: StoredChange) -> bool:
        inside = outer.base <= inner.base and inner.head <= outer.head
        return inside and inner is not outer and (inner.ratio > 1) == (outer.ratio > 1)

    steps = [step for step in large if not any(holds(step, other) for other in large)]
    steps.sort(key=lambda step: step.head)
    undoing = [_undone_at(steps[index:]) for index in range(len(steps))]
    return [
        replace(step, status="standing" if place is None else "undone", undone_at=place)
        for step, place in zip(steps, undoing, strict=True)
    ]


def _undone_at(steps: Sequence[StoredChange]) -> int | None:
    """Where most of the first was gone, and the rest not certain to be a step."""
    sign = math.copysign(1, math.log(steps[0].ratio))
    ends = ((step.low if sign > 0 else step.high) or step.ratio for step in steps)
    left = list(accumulate(sign * math.log(step.ratio) for step in steps))
    least = accumulate(sign * math.log(end) for end in ends)
    for step, rest, certain in zip(steps, left, least, strict=True):
        if rest <= (1 - MOST) * left[0] and certain < math.log(STEP):
            return step.head
    return None


def _shifts(
    times: Mapping[int, float],
    slowness: Mapping[int, float],
    steps: Sequence[StoredChange],
    examined: bool,
) -> Iterator[tuple[int, float]]:
    """The places up to which one machine's times shifted, also beside its controls, and by what.

    Where the exact evidence showed nothing, a short shift is not enough.
    """
    places, values = list(times), list(times.values())
    corrected = [time / slowness.get(place, 1) for place, time in times.items()]
    edges = sorted({0, len(places), *(bisect_left(places, step.head) for step in steps)})
    for start, end in pairwise(edges):
        for at in range(start + 1, end):
            for most in [max(SHIFTS)] if examined else SHIFTS:
                old, new = slice(max(start, at - most), at), slice(at, min(end, at + most))
                least = SHIFTS[min(at - old.start, new.stop - at)]
                rose = (min(own[new]) > least * max(own[old]) for own in (values, corrected))
                fell = (least * max(own[new]) < min(own[old]) for own in (values, corrected))
                ratio = median(values[new]) / median(values[old])
                # Next to a large jump, a little noise would pass for a second one.
                here = abs(math.log(values[at] / values[at - 1])) > abs(math.log(ratio)) / 3
                if here and (all(rose) or all(fell)):
                    yield from ((p, ratio) for p in range(places[at - 1] + 1, places[at] + 1))
