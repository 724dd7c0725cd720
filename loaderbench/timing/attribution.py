"""From the spans of each batch to the time of each stage, and what it cost the consumer."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from loaderbench.stages import MAX_SPANS, MAX_STAGES, SpanLog, StagePath
from loaderbench.timing.calls import Function
from loaderbench.timing.lines import LineSample, Place
from loaderbench.timing.probes import MEMBER
from loaderbench.timing.recorder import Wait
from loaderbench.timing.result import Result
from loaderbench.timing.series import Series

OTHERS = "other loaders"
ORDER = (
    *("sampler", "prefetch", "fetch", "read", "decode", "transform", "batchify", "handover", "pin"),
    *("transfer", "release", "start", "end", "wait", "unexplained"),
    *("step", "forward", "backward", "wrapper", OTHERS),
)
# From this share of the loop on, waiting for data is worth acting on.
STARVED = 0.1
_CONSUMER = "wait", "step"
_PARTS_OF_FETCH = "read", "decode", "transform"
_OUTSIDE_PREFETCH = "prefetch", "sampler", "handover", "pin", "transfer", "release", "unexplained"
_MOST_PLACES = 1000  # lines of one stage that are told apart, which bounds the memory
_MOST_LINES = 10  # lines that a profile lists. The rest have too few samples to go by
_SLIGHT = 1e-4  # seconds a batch. A sampler that takes less is a usual one, and gets no row
_SLIGHT_SHARE = 0.01  # of the loop, below which it gets none either
_FEWEST_SAMPLES = 5  # of a stage, for its lines to be named. Fewer may be chance


@dataclass(frozen=True)
class Stage(Result):
    """The seconds of a stage for each batch, over all workers and with the stages inside it."""

    mean: float
    std: float
    p50: float
    p95: float
    own: float  # the mean, less the stages inside it
    cost: float  # how much of the consumer's loop `own` is to blame for
    parent: str | None
    samples: list[float]  # one for each timed batch


@dataclass(frozen=True)
class Line(Result):
    """A line of code that samples found."""

    file: str
    line: int
    function: str
    code: str
    share: float  # of the stage's own time


@dataclass(frozen=True)
class Profile(Result):
    """Where one stage spent its own time, by sampling. The shares are None except on Linux."""

    stage: str
    samples: int
    lines: list[Line]
    computing: float | None
    waiting_on_storage: float | None  # asleep, which a network or a lock causes too
    waiting_for_a_core: float | None


@dataclass(frozen=True, slots=True)
class BatchCost:
    """Where the time of one batch went, in ns."""

    own: dict[StagePath, int]  # of each stage, less the stages inside it
    members: dict[str, int]  # of each member of a Compose
    wait: int
    blocked: int  # of the wait, while another thread or process had this batch in hand
    gaps: int  # of `blocked`, outside any stage
    unexplained: int  # with the gaps
    facts: list[Any]


def attribute(log: SpanLog, wait: Wait) -> BatchCost:
    """Work out each stage's own time for a batch, and what explains the consumer's wait."""
    own, members = dict(log.totals), defaultdict[str, int](int)
    for path, total in log.totals.items():
        if path[:-1] in own:
            own[path[:-1]] -= total
        if path[-1].startswith(MEMBER):
            members[path[-1].removeprefix(MEMBER)] += total
    own.pop(("wait",), None)
    waited = wait.end - wait.start
    left = max(0, waited - sum(time for path, time in own.items() if path[0] == "wait"))
    blocked = covered = 0  # `covered` is the part of the wait in which any stage ran elsewhere
    if elsewhere := sorted(span[1:3] for span in log.spans if span[0][0] not in _CONSUMER):
        reached = wait.start
        for start, end in elsewhere:
            covered += max(0, min(end, wait.end) - max(start, reached))
            reached = max(reached, min(end, wait.end))
        blocked = min(left, max(0, reached - max(elsewhere[0][0], wait.start)))
    gaps = max(0, blocked - covered) if len(log.spans) < MAX_SPANS else 0
    return BatchCost(own, members, waited, blocked, gaps, left - blocked + gaps, list(log.facts))


class StageTotals:
    """Adds up the stages of many batches."""

    def __init__(self, window: int | None = None) -> None:
        self.count, self._window = 0, window
        self._series: dict[str, Series] = {}
        self._parents: dict[str, str | None] = {"wait": None, "unexplained": "wait"}
        self._here = defaultdict[str, int](int)  # each stage's own ns in the consumer's thread
        self._elsewhere = defaultdict[str, int](int)  # and in workers and other threads
        self._members = defaultdict[str, int](int)  # the ns of each member of a Compose
        self._blocked = self._gaps = 0  # ns in all, as in BatchCost
        self._sampled: dict[str, _Sampled] = defaultdict(_Sampled)

    def add(self, batch: BatchCost) -> None:
        times = defaultdict(int, wait=batch.wait, unexplained=batch.unexplained)
        for path, time in batch.own.items():
            names, time = self._names(path), max(0, time)
            for depth, name in enumerate(names):
                self._parents.setdefault(name, names[depth - 1] if depth else None)
                times[name] += time
            (self._here if path[0] in _CONSUMER else self._elsewhere)[names[-1]] += time
        self._here["unexplained"] += batch.unexplained
        for name in self._parents:
            if name not in self._series:
                self._series[name] = Series(self._window, zeros=self.count)
            self._series[name].add(times[name] / 1e9)
        for name, time in batch.members.items():
            if name in self._members or len(self._members) < MAX_STAGES:
                self._members[name] += time
        for fact in batch.facts:
            if type(fact) is LineSample:
                self._sampled[self._names(fact.path)[-1]].add(fact)
        self.count += 1
        self._blocked, self._gaps = self._blocked + batch.blocked, self._gaps + batch.gaps

    def _names(self, path: StagePath) -> StagePath:
        """Return the names under which a span is counted, the outermost first."""
        names = _shown_as(path)
        if len(self._parents) < MAX_STAGES:
            return names
        # Further names count for the stage around them.
        return tuple(name for name in names if name in self._parents or name in ORDER)

    def members(self) -> dict[str, float]:
        """Return the seconds a batch of each member of a Compose."""
        return {name: time / 1e9 / self.count for name, time in self._members.items()}

    def stages(self, apart: dict[str, float] | None = None, sharing: float = 1) -> dict[str, Stage]:
        """Return each stage that was seen, after the one that holds it.

        `apart` has a batch's share of the stages that are not timed batch by batch: start, end and
        wrapper. `sharing` loaders take turns in the loop.
        """
        scale, mean = 1e9 * self.count, {name: one.mean for name, one in self._series.items()}
        # If the workers set the pace, a faster consumer would only wait.
        loop = mean["wait"] + mean.get("step", 0)
        paced = self._blocked / scale > STARVED * loop / sharing
        caused = (mean["wait"] * scale if paced else self._blocked) - self._gaps
        # The share of the work in workers and threads that the consumer had to wait for.
        elsewhere = caused / max(1, sum(self._elsewhere.values()))
        stages = {}
        for name, series in self._series.items():
            is_slight = series.mean < max(_SLIGHT_SHARE * loop, _SLIGHT)
            if name == "sampler" and is_slight and name not in self._parents.values():
                continue  # as nearly every sampler
            here, there = self._here[name] / scale, self._elsewhere[name] / scale
            if paced:
                cost = self._gaps / scale if name == "unexplained" else 0
            else:
                cost = here / sharing if "step" in outwards(self._parents, name) else here
            p50, p95 = series.percentiles(50, 95)
            stages[name] = Stage(
                mean=series.mean,
                std=series.std,
                p50=p50,
                p95=p95,
                own=here + there,
                cost=cost + there * elsewhere,
                parent=self._parents[name],
                samples=list(series.recent),
            )

        def evenly(seconds: float, parent: str | None) -> Stage:
            samples = [seconds] * len(stages["wait"].samples)
            return Stage(seconds, 0, seconds, seconds, seconds, seconds, parent, samples)

        for name, seconds in (apart or {}).items():
            if name != "wrapper":
                stages[name] = evenly(seconds, None)
            elif step := stages.get("step"):
                part = min(step.own, seconds)
                stages[name] = evenly(part, "step")
                stages["step"] = replace(step, own=step.own - part, cost=max(0, step.cost - part))
        parents = {name: stage.parent for name, stage in stages.items()}
        return {name: stages[name] for name in _in_order(parents, None)}

    def functions(self, stages: Mapping[str, Stage]) -> dict[Function, float]:
        """Return the seconds a batch in each function of the user's, by the samples."""
        seconds = defaultdict[Function, float](float)
        for name, sampled in list(self._sampled.items()):
            if name in stages and sampled.count >= _FEWEST_SAMPLES:
                for function, ns in sampled.functions.items():
                    seconds[function] += stages[name].own * ns / sampled.ns
        return seconds

    def profile(self, stage: str) -> Profile | None:
        """Return a stage's lines and states, or None if it has too few samples."""
        sampled = self._sampled[stage]
        if sampled.count < _FEWEST_SAMPLES or not sampled.places:
            return None
        lines = top_lines(sampled.places, sampled.ns)
        known = sum(sampled.states)
        computing, asleep, queued = (ns / known if known else None for ns in sampled.states)
        return Profile(stage, sampled.count, lines, computing, asleep, queued)


class _Sampled:
    """Adds up the samples of one stage, in ns."""

    def __init__(self) -> None:
        self.count, self.ns = 0, 0.0
        self.places: dict[Place, float] = defaultdict(float)
        self.functions: dict[Function, float] = defaultdict(float)  # with those that they call
        self.states = [0.0, 0.0, 0.0]  # computing, asleep, and in line for a core

    def add(self, sample: LineSample) -> None:
        self.count, self.ns = self.count + 1, self.ns + sample.ns
        if sample.place and (sample.place in self.places or len(self.places) < _MOST_PLACES):
            self.places[sample.place] += sample.ns
        for function in sample.within:
            if function in self.functions or len(self.functions) < _MOST_PLACES:
                self.functions[function] += sample.ns
        if sample.asleep:
            self.states[1] += sample.ns
        elif sample.asleep is not None:
            self.states[0] += sample.ns * (1 - sample.queued)
            self.states[2] += sample.ns * sample.queued


def top_lines(places: Mapping[Place, float], total: float) -> list[Line]:
    """Return the lines that took most time, each with its share of `total`."""
    merged = defaultdict[Place, float](float)
    for (file, line, function), time in places.items():
        # A comprehension has a frame of its own, on its function's line.
        merged[file, line, re.sub(r"(\.<locals>)?\.<\w+(comp|expr)>", "", function)] += time
    return [
        Line(file, line, function, linecache.getline(file, line).strip(), time / total)
        for (file, line, function), time in sorted(merged.items(), key=lambda one: -one[1])[
            :_MOST_LINES
        ]
    ]


def outwards(parents: dict[str, str | None], name: str) -> list[str]:
    """List a stage, and then those around it from the inside out."""
    parent = parents[name]
    return [name, *(outwards(parents, parent) if parent else [])]


@lru_cache(maxsize=4 * MAX_STAGES)
def _shown_as(path: StagePath) -> StagePath:
    """Return a span's path as reports show it: the same whichever thread did the work."""
    path = tuple(name for name in path if not name.startswith(MEMBER)) or ("transform",)
    if path[0] == "wait":
        path = path[1:] or ("transform",)
    if path[0] not in ("step", *_OUTSIDE_PREFETCH):
        path = ("prefetch", *path)
    # Reading, decoding and transforming divide the time, so the innermost of them has it.
    outer = [name for name in path if name in _PARTS_OF_FETCH]
    return tuple(name for name in dict.fromkeys(path) if name not in outer or name == outer[-1])


def _in_order(parents: dict[str, str | None], parent: str | None) -> Iterable[str]:
    """Yield the stages inside `parent` in the order of a report, each before its inner ones."""
    children = [name for name in parents if parents[name] == parent]
    for name in sorted(children, key=lambda name: (*ORDER, name).index(name)):
        yield name
        yield from _in_order(parents, name)
