"""Where a case got slower or faster. asv's own detection needs more commits than a young
history has, and knows nothing of controls, of commits that change no code, or of paired runs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from loaderbench.cases import Case, is_control
from loaderbench.results.history import History, Series, numbers
from loaderbench.results.rows import Setup

LEAST = math.log(1.25)  # separate runs of the same code differ by nearly this much
LEAST_ALONE = math.log(2)  # for a level that only one commit has
STAGES = "dataloaders.Stages"


@dataclass(frozen=True)
class Step:
    case: Case
    base: int  # places in the list of commits
    head: int
    ratio: float
    setup: Setup | None = None  # where the stored results show it
    before: float = math.nan
    verdict: str = ""  # of a paired comparison, if there was one

    @property
    def slower(self) -> bool:
        return self.ratio > 1

    @property
    def confirmed(self) -> bool:
        return self.verdict == ("slower" if self.slower else "faster")


def _controls(history: History) -> dict[Setup, list[Series]]:
    controls = defaultdict(list)
    for (setup, case), series in history.series.items():
        if is_control(case.name) and case.unit == "seconds" and (points := numbers(series)):
            controls[setup].append(points)
    return controls


def drift(history: History) -> dict[Setup, dict[int, float]]:
    """How slow each machine was while it measured each commit: 1 is its controls' usual time."""
    found = {}
    for setup, controls in _controls(history).items():
        ratios = defaultdict(list)
        for series in controls:
            usual = median(point.value for point in series.values())
            for place, point in series.items():
                ratios[place].append(point.value / usual)
        found[setup] = {place: median(ratios[place]) for place in sorted(ratios)}
    return found


def _changes(series: Series) -> list[float]:
    return [abs(math.log(b.value / a.value)) for a, b in itertools.pairwise(series.values())]


def _noise(controls: list[Series]) -> float:
    """What nine in ten changes of a control stay under: a change that small proves nothing."""
    changes = sorted(change for series in controls for change in _changes(series))
    return min(changes[len(changes) * 9 // 10], LEAST_ALONE) if changes else 0.0


def _jumps(
    series: Series, code: list[int], slowness: dict[int, float], noise: float
) -> Iterator[tuple[int, int, int]]:
    """For each jump: a commit typical of the old level, the last on it, and the first after it."""
    places = list(series)
    logs = {place: math.log(series[place].value) for place in places}
    least = max(LEAST, noise, 4 * median(_changes(series)) if len(series) > 12 else 0)
    level = places[:1]
    for place, following in zip(places[1:], [*places[2:], None], strict=False):
        recent = sorted(level[-5:], key=logs.__getitem__)
        usual = recent[len(recent) // 2]
        change = logs[place] - logs[usual]
        sign = math.copysign(1, change)
        machine = slowness[place] / slowness[usual] if {place, usual} <= slowness.keys() else 1
        size = min(abs(change), sign * (change - math.log(machine)))
        apart = series[place].low > series[usual].high or series[place].high < series[usual].low
        lasts = following is None or sign * (logs[following] - logs[usual]) > least
        if size <= least or not apart:
            level.append(place)
        elif code[place] == code[level[-1]]:  # the same code: whatever changed, no commit did it
            level = [place] if lasts else level
        elif lasts or size > max(LEAST_ALONE, 1.5 * least):
            yield usual, level[-1], place
            level = [place]


def _most_of(part: Step, whole: Step) -> bool:
    return math.log(part.ratio) / math.log(whole.ratio) > 0.5


def find(history: History) -> list[Step]:
    """The steps in the stored results, and those that paired comparisons found."""
    # Commits with the same number here have the same code.
    code = list(itertools.accumulate(int(not commit.passed_over) for commit in history.commits))
    slowness = drift(history)
    noise = {setup: _noise(controls) for setup, controls in _controls(history).items()}
    stored: dict[Case, list[tuple[Step, int]]] = defaultdict(list)  # with its typical commit
    for (setup, case), series in history.series.items():
        if case.unit in ("seconds", "bytes") and not is_control(case.name) and case.group != STAGES:
            drifts = case.unit == "seconds" and setup in noise
            machine = (slowness[setup], noise[setup]) if drifts else ({}, 0.0)
            for usual, base, head in _jumps(numbers(series), code, *machine):
                before = series[usual].value
                step = Step(case, base, head, series[head].value / before, setup, before)
                stored[case].append((step, usual))

    cases = {case.name: case for case in history.merged if not is_control(case.name)}
    paired: dict[Case, dict[tuple[int, int], Step]] = defaultdict(dict)
    for run in history.confirmations:
        first, last = history.places.get(run.base), history.places.get(run.head)
        if run.case in cases and run.ratio and first is not None and last and first < last:
            step = Step(cases[run.case], first, last, run.ratio, verdict=run.verdict)
            paired[step.case][code[first], code[last]] = step

    def within(inner: Step, outer: Step) -> bool:
        inside = code[outer.base] <= code[inner.base] and code[inner.head] <= code[outer.head]
        return inside and inner.slower == outer.slower

    steps = []
    for case in cases.values():
        confirmed = [step for step in paired[case].values() if step.confirmed]
        for step in confirmed:
            if not any(within(other, step) for other in confirmed if other is not step):
                steps.append(step)
        for step, usual in stored[case]:
            # Noise can hide a step for some commits, and it then shows against the level before it.
            late = (other for other in confirmed if within(other, replace(step, base=usual)))
            if not any(within(other, step) or _most_of(other, step) for other in late):
                run_on_it = paired[case].get((code[step.base], code[step.head]))
                steps.append(replace(step, verdict=run_on_it.verdict if run_on_it else ""))
    return steps
