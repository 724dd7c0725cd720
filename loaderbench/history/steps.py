"""Where each timed case got slower or faster. `findings` lists these steps with all else.

Stored times come from separate runs, so they never make a step. They can only ask for a comparison.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from statistics import median
from typing import Literal

from loaderbench.cases import Case
from loaderbench.history.entries import Confirmation, ExactEvidence
from loaderbench.history.rows import Setup
from loaderbench.history.series import History, numbers

STEP = 1.1  # the least ratio of two times that is a step. Smaller ones would crowd the pages
MEMORY_STEP = 1.25  # the same for two stored peaks, which differ by up to a tenth on the same code
# The share of a step's logarithm that later steps must give back before it counts as undone. It is
# below 1 because each of those ratios has its noise.
UNDONE_SHARE = 0.7
# The least share of a shift's logarithm that must lie between two neighbouring commits. Next to a
# large jump, a little noise would otherwise pass for a second one.
JUMP_SHARE = 1 / 3
# Stored times have shifted if so many after a commit all differ from as many before by this factor.
# The fewer times there are, the more of a difference can be noise.
SHIFTS = {1: 2, 2: 1.3, 3: 1.2, 4: 1.1}
KINDS = {"slower": "still slower", "faster": "still faster", "undone": "undone", "open": "open"}
Span = tuple[int, int]  # places of two commits that changed the library


@dataclass(frozen=True)
class StoredChange:
    """What is known of one case's time between two commits. Unless it is level, it is a step."""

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
        """Head's time over base's: by the paired comparison, or else by the stored times."""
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
        """The counts that changed, each with its value before and after."""
        return (self.counts and self.counts.moved) or {}

    @property
    def is_unreached(self) -> bool:
        """Whether the case is known to run none of the code that changed."""
        return bool(self.evidence and not self.evidence.reached)

    @property
    def is_timed(self) -> bool:
        """Whether the paired interval shows a change, or rules out a step."""
        if not (self.paired and self.paired.ratio):
            return False
        if self.paired.verdict != "inconclusive" or not (self.low and self.high):
            return self.paired.verdict in ("slower", "faster", "same")
        shows_a_change = not self.low <= 1 <= self.high
        rules_out_a_step = self.low >= 1 / STEP and self.high <= STEP
        return shows_a_change or rules_out_a_step

    @property
    def is_suspect(self) -> bool:
        """Whether the counts, the output or the stored times suggest a step."""
        return bool(self.moved or self.shift or (self.evidence and self.evidence.output_changed))


def _has_steps(case: Case, exact: Mapping[Span, ExactEvidence]) -> bool:
    """Whether to look for steps in a case.

    That holds for the library's timed cases, and for a time that a `track_` benchmark reports once
    the gate has run it.
    """
    is_tracked = case.quantity == "time" and any(each.ran for each in exact.values())
    return (case.timed or is_tracked) and not case.is_control


def changes(history: History) -> dict[Case, list[StoredChange]]:
    """Return, for each timed case, all that is known from commit to commit, oldest first."""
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
    """Return the changes that are steps, newest first and then largest first."""
    steps = (change for own in found.values() for change in own if change.status != "level")
    return sorted(steps, key=lambda step: (-step.head, -abs(math.log(step.ratio))))


def tally(kinds: Mapping[str, int]) -> str:
    """Say in one sentence how many steps there are of each kind."""
    counts = (f"{kinds.get(kind, 0)} {words}" for kind, words in KINDS.items())
    return f"Steps in the whole history: {', '.join(counts)}."


def level(own: Sequence[StoredChange], times: Mapping[int, float]) -> dict[int, float]:
    """Return a case's time at each commit with the noise taken out.

    The line passes through the median of the `times` since the last confirmed step. Before that it
    moves only at the confirmed steps among the case's `own` changes, by their paired ratios.
    """
    steps = [step for step in own if step.confirmed and step.head <= max(times)]
    start = max((step.head for step in steps), default=0)
    anchor = median(time for place, time in times.items() if place >= start)
    return {
        place: anchor / math.prod(step.ratio for step in steps if step.head > place)
        for place in times
    }


def evidence(history: History) -> dict[str, dict[Span, ExactEvidence]]:
    """Return the exact evidence on today's revisions, by case name and pair of commits."""
    revisions = {case.name: case.revision for case in (*history.merged, *history.scenarios)}
    found: dict[str, dict[Span, ExactEvidence]] = defaultdict(dict)
    for each in history.evidence:
        span = span_of(history, each)
        for name in each.cases:
            if span and revisions.get(name) == each.revision:
                found[name][span] = each
    return found


def drift(history: History) -> dict[Setup, dict[int, float]]:
    """Return how slow each machine was at each commit, where 1 is its controls' usual time."""
    ratios: dict[Setup, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (setup, case), series in history.series.items():
        if case.timed and case.is_control and (times := numbers(series)):
            usual = median(times.values())
            for place, time in times.items():
                ratios[setup][place].append(time / usual)
    return {setup: {at: median(own[at]) for at in sorted(own)} for setup, own in ratios.items()}


def span_of(history: History, entry: Confirmation | ExactEvidence) -> Span | None:
    """Return the places of the two versions of the library that an entry compared.

    The result is None if a commit is not on the branch, or the head's code is not the later one.
    """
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
    """Return one case's confirmed steps, and an open or level change for each commit between.

    `paired` has its timed comparisons, `found` all cases' exact evidence, and `slowness` the
    machines' drift.
    """
    counted_as, code = history.extras.counted_as(case.name), history.code

    def known(base: int, head: int) -> StoredChange:
        """Gather the comparisons of two commits, as a change that is level for now."""
        span = code[base], code[head]
        change = StoredChange(case, base, code[head], paired=paired.get(span))
        own = found[case.name].get(span)
        if not (own and own.ran):
            return change
        candidates = own, found[counted_as].get(span)
        counts = next((each for each in candidates if each and each.moved is not None), None)
        return replace(change, evidence=own, counts=counts)

    steps = _confirmed(known(*span) for span in paired)
    shifts: dict[int, float] = {}
    long_shifts: dict[int, float] = {}  # only these count where exact evidence showed nothing
    for setup, series in history.machines[case].items():
        times, drifted = numbers(series), slowness.get(setup, {})
        shifts.update(_shifts(times, drifted, steps, list(SHIFTS)))
        long_shifts.update(_shifts(times, drifted, steps, [max(SHIFTS)]))
    others, times = [], numbers(history.merged[case])
    for base, head in pairwise(times):
        overlap = (max(step.base, code[base]) < min(step.head, code[head]) for step in steps)
        if code[base] != code[head] and not any(overlap):
            change = known(base, head)
            shift = (long_shifts if change.evidence else shifts).get(head)
            change = replace(change, stored=times[head] / times[base], shift=shift)
            is_open = change.is_suspect and not (change.is_unreached or change.is_timed)
            others.append(replace(change, status="open") if is_open else change)
    return sorted([*steps, *others], key=lambda change: change.head)


def _confirmed(compared: Iterable[StoredChange]) -> list[StoredChange]:
    """Return the steps that paired timing confirms, each at the narrowest range that shows it.

    A step is "standing", or "undone" if later ones took it back.
    """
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
    """Return the place at which later steps had taken back the first one, if they ever did.

    Most of it must be gone there, and the intervals must not prove that a whole step is left.
    """
    # Sizes are logarithms, signed so that the first step is positive.
    sign = math.copysign(1, math.log(steps[0].ratio))
    size = sign * math.log(steps[0].ratio)
    left = surely_left = 0.0
    for step in steps:
        cautious_ratio = (step.low if sign > 0 else step.high) or step.ratio
        left += sign * math.log(step.ratio)
        surely_left += sign * math.log(cautious_ratio)
        if left <= (1 - UNDONE_SHARE) * size and surely_left < math.log(STEP):
            return step.head
    return None


def _shifts(
    times: Mapping[int, float],
    slowness: Mapping[int, float],
    steps: Sequence[StoredChange],
    widths: Sequence[int],
) -> Iterator[tuple[int, float]]:
    """Yield each place at which one machine's stored times jumped and stayed, with the ratio.

    Windows of each of the `widths` are compared on both sides of a commit, and never reach across
    a confirmed step. A shift must also hold once the machine's `slowness` is taken out.
    """
    places, values = list(times), list(times.values())
    corrected = [time / slowness.get(place, 1) for place, time in times.items()]
    edges = sorted({0, len(places), *(bisect_left(places, step.head) for step in steps)})
    for start, end in pairwise(edges):
        for at, width in product(range(start + 1, end), widths):
            old, new = slice(max(start, at - width), at), slice(at, min(end, at + width))
            least = SHIFTS[min(at - old.start, new.stop - at)]
            rose = all(min(own[new]) > least * max(own[old]) for own in (values, corrected))
            fell = all(least * max(own[new]) < min(own[old]) for own in (values, corrected))
            ratio = median(values[new]) / median(values[old])
            jump = values[at] / values[at - 1]
            if (rose or fell) and abs(math.log(jump)) > JUMP_SHARE * abs(math.log(ratio)):
                # Another machine may have measured the commits between these two.
                for place in range(places[at - 1] + 1, places[at] + 1):
                    yield place, ratio
