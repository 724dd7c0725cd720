"""The account of a training loop: all of its time, by activity and by line."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from loaderbench.loaders.introspection import is_users
from loaderbench.timing.attribution import Line, Profile, top_lines
from loaderbench.timing.lines import Place
from loaderbench.timing.render import short
from loaderbench.timing.result import Result
from loaderbench.timing.stacks import Stack
from loaderbench.timing.watch import activities
from loaderbench.timing.watch.activities import (
    ACTIVITIES,
    DATA,
    GPU,
    OTHER,
    START,
    STEP,
    Activities,
)
from loaderbench.timing.watch.timeline import Period, SampledStack, joined

_MOST_STACKS = 500  # of the flame graph, which keeps a saved file small

_COMMAND = "loaderbench.cli", "loaderbench.training"  # the modules that start a user's script


@dataclass(frozen=True)
class Part(Result):
    """The time of one activity, and the lines at which it went."""

    seconds: float
    lines: list[Line]  # with their shares of it


@dataclass(frozen=True)
class Interval(Result):
    """One stretch of a run, for the chart over time."""

    seconds: float
    shares: dict[str, float]  # by activity
    turns: int = 0


@dataclass(frozen=True)
class Flame(Result):
    """One stack of the flame graph, and its time."""

    activity: str
    frames: list[str]  # outermost first
    seconds: float


@dataclass(frozen=True)
class Loop(Result):
    """The steady state of a training loop. `parts` add up to `seconds`."""

    seconds: float
    turns: int
    samples: int
    saw_step: bool  # a forward, backward or optimizer call
    parts: dict[str, Part]  # by activity
    in_loaders: float  # seconds of the data that were spent waiting for a DataLoader
    blocking: float  # seconds in the backward pass or waiting for the GPU, where ranks meet
    uses_gpu: bool
    hidden: float | None  # seconds of the data in which the GPU was seen to go on working
    start: Part  # apart from all these
    start_waited: float  # seconds of it, for DataLoaders
    over_time: list[Interval]
    flames: list[Flame]
    updates: int  # optimizer steps
    update_waits: list[float]  # seconds of waiting for DataLoaders before each of the latest

    def share(self, *names: str) -> float:
        """Return the share of the loop that these activities take together."""
        return sum(self.parts[name].seconds for name in names if name in self.parts) / self.seconds

    @property
    def lost(self) -> float:
        """Return the share that waited for data while nothing is known to have computed."""
        return max(0, self.share(DATA) - (self.hidden or 0) / self.seconds)


class Account:
    """Divides the time between the timed waits among what was sampled there."""

    def __init__(
        self,
        seen: Sequence[SampledStack],
        known: Activities,
        start: Period,
        periods: list[Period],
    ) -> None:
        self._seen, self._known, self._start, self._periods = seen, known, start, periods
        self._activities = [known.of(one) for one in seen]
        self._steady = joined(periods)
        self._seconds = _divided(self._steady)  # for each of `seen`

    def loop(
        self,
        has_steps: bool,
        recurring_start: float,
        idle_share: float | None,
        updates: int,
        update_waits: list[float],
    ) -> Loop | None:
        """Sum up the steady state by activity, or return None if it has no time.

        `recurring_start` is seconds of the start that every epoch pays, so it counts as data.
        `idle_share` is the share of the waits in which the GPU was idle, if that is known.
        """
        steady, start = self._steady, self._start
        recurring = min(recurring_start, start.waited / 1e9)
        waited = steady.waited / 1e9 + recurring
        totals = self._by_activity(steady, self._seconds)
        totals[DATA] += recurring
        compiling = totals.pop(START, 0)
        if (seconds := sum(totals.values())) <= 0:
            return None
        starting = _divided(start)
        for number, time in self._of(START).items():
            starting[number] = starting.get(number, 0) + time
        start_seconds = start.length / 1e9 - recurring + compiling
        data = self._of(DATA).items()
        in_loaders = {n: time for n, time in data if activities.is_in_a_loader(self._seen[n].stack)}
        backward = (
            time
            for number, time in self._of(STEP).items()
            if activities.is_in_backward(self._seen[number].stack)
        )
        parts = {
            name: Part(totals[name], self._lines(self._of(name), totals[name]))
            for name in ACTIVITIES
            if totals[name] > 0
        }
        return Loop(
            seconds=seconds,
            turns=steady.turns,
            samples=steady.count,
            saw_step=has_steps or any(activities.runs_a_model(one.stack) for one in self._seen),
            parts=parts,
            in_loaders=waited + sum(in_loaders.values()),
            blocking=sum(backward) + totals[GPU],
            uses_gpu=self._known.uses_gpu,
            hidden=None if idle_share is None else waited * (1 - idle_share),
            start=Part(start_seconds, self._lines(starting, start_seconds)),
            start_waited=start.waited / 1e9 - recurring,
            over_time=[self._interval(period) for period in self._periods if period.length],
            flames=self._flames(),
            updates=updates,
            update_waits=update_waits,
        )

    def wrapper(self, loader: int) -> tuple[float, Profile | None]:
        """Return the seconds that went into passing a loader's batches on, and their lines."""
        found = {
            number: time
            for number, time in self._of(DATA).items()
            if self._known.loader_of(self._seen[number].stack) == loader
            and not activities.is_in_a_loader(self._seen[number].stack)
        }
        if not (total := sum(found.values())):
            return 0, None
        samples = max(1, round(self._steady.count * total / sum(self._seconds.values())))
        # The start is left out of these seconds, and not of the loader's batches.
        whole = total * (1 + self._start.turns / max(1, self._steady.turns))
        return whole, Profile("wrapper", samples, self._lines(found, total), None, None, None)

    def _of(self, activity: str) -> dict[int, float]:
        """Return the seconds of each sampled stack that has this activity, by its number."""
        return {n: time for n, time in self._seconds.items() if self._activities[n] == activity}

    def _by_activity(self, period: Period, seconds: dict[int, float]) -> defaultdict[str, float]:
        """Add up a period's timed waits and its sampled `seconds` by activity."""
        totals = defaultdict(float, {DATA: period.waited / 1e9})
        for number, time in seconds.items():
            totals[self._activities[number]] += time
        if not seconds:
            totals[OTHER] = (period.length - period.waited) / 1e9
        return totals

    def _interval(self, period: Period) -> Interval:
        """Return a period's length and the share of each activity in it."""
        # One that is too short for a sample is taken to be like the whole.
        like = period if period.samples else self._steady
        totals = self._by_activity(period, _divided(period, like.samples))
        seconds = period.length / 1e9
        shares = {name: time / seconds for name, time in totals.items() if time}
        return Interval(seconds, shares, period.turns)

    def _lines(self, seconds: dict[int, float], total: float) -> list[Line]:
        """Return the costliest lines of these sampled stacks, with their shares of `total`."""
        places = defaultdict[Place, float](float)
        for number, time in seconds.items():
            stack = self._seen[number].stack
            if time and not activities.is_in_a_loader(stack) and (at := self._known.line_of(stack)):
                places[at.file, at.line, at.function] += time
        return top_lines(places, total) if total > 0 else []

    def _flames(self) -> list[Flame]:
        """Return the costliest stacks outside the loaders, for the flame graph."""
        merged = defaultdict[tuple[str, ...], float](float)
        for number, time in self._seconds.items():
            stack = self._seen[number].stack
            if self._activities[number] != START and not activities.is_in_a_loader(stack):
                merged[(self._activities[number], *_names(stack))] += time
        largest = sorted(merged.items(), key=lambda one: -one[1])[:_MOST_STACKS]
        return [Flame(activity, frames, time) for (activity, *frames), time in largest]


def _divided(period: Period, samples: dict[int, float] | None = None) -> dict[int, float]:
    """Divide the seconds between a period's waits among its samples, or else among `samples`."""
    samples = period.samples if samples is None else samples
    between, sampled = max(0, period.length - period.waited) / 1e9, sum(samples.values())
    return {number: between * ns / sampled for number, ns in samples.items()} if sampled else {}


def _names(stack: Stack) -> list[str]:
    """Name a stack's frames from the script inwards. Of a run in one package, the ends are kept."""
    starts = [n for n, frame in enumerate(stack) if frame.module.startswith(_COMMAND)]
    frames = [
        frame
        for frame in stack[max(starts, default=0) :]
        if not (frame.is_ours or frame.module in ("runpy", "torch.nn.modules.module"))
    ]
    kept = []
    for package, run in groupby(frames, lambda one: "" if is_users(one.file) else one.package):
        inside = list(run)
        kept += [inside[0], inside[-1]] if package and inside[2:] else inside
    return [f"{frame.function} ({short(frame.file)}:{frame.line})" for frame in kept]
