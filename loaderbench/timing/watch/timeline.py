"""The time of the training loop's thread, turn by turn, in bounded memory.

A turn ends with a backward pass, or else with an optimizer step, or else with a request for a
batch. Waits for a DataLoader are timed. All that lies between them is sampled.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from loaderbench.loaders.introspection import is_users
from loaderbench.timing.stacks import Frame, Stack

FIRST_TURNS = 5  # turns that may belong to the start, as a model may compile more than once
_MOST_PERIODS = 64  # points of the chart over time. More are joined, which bounds the memory
_MOST_STACKS = 2000  # that are kept whole. As many more are kept simplified, and then none
_USUAL_TURNS = 16  # turns after the first, whose median is the usual length
_SLOW_FACTOR = 5  # times the usual turn, for an early one to count as the start
_SLOW_EXTRA = 1e8  # ns on top of that, so that a chance delay of a quick turn does not


class SampledStack(NamedTuple):
    """What a sample found the loop's thread at."""

    stack: Stack
    loader: int | None  # whose batch came last, unless a step has followed
    waits_for_ranks: bool  # asleep within the backward pass of a job that runs on the CPU


@dataclass
class Period:
    """One turn of the loop or several in a row, with their samples. Times are in ns."""

    turns: int = 0
    length: int = 0
    waited: int = 0  # for DataLoaders
    samples: dict[int, float] = field(default_factory=dict)  # by the number of what was seen
    count: int = 0  # of the samples

    def add(self, other: "Period") -> None:
        self.turns += other.turns
        self.length += other.length
        self.waited += other.waited
        self.count += other.count
        for number, ns in other.samples.items():
            self.samples[number] = self.samples.get(number, 0) + ns


def joined(periods: Iterable[Period]) -> Period:
    """Return a new period that is the sum of these."""
    whole = Period()
    for period in periods:
        whole.add(period)
    return whole


def is_slow_start(ns: float, usual: float) -> bool:
    """Return whether an early turn took so much longer than usual that it is the start's."""
    return ns > _SLOW_FACTOR * usual + _SLOW_EXTRA


def _simplified(stack: Stack) -> Stack:
    """Reduce a stack to what many share: the user's lines, and the modules that they call."""
    first: dict[tuple[str, int], Frame] = {}
    for frame in stack:
        frame = frame if is_users(frame.file) else frame._replace(line=0)
        first.setdefault((frame.module, frame.line), frame)
    return tuple(first.values())


class Timeline:
    """Adds up the loop's turns and samples into a bounded number of periods."""

    def __init__(self) -> None:
        self.seen: list[SampledStack] = []
        self._numbers: dict[SampledStack, int] = {}
        self._first: list[Period] = []  # a turn each
        self._later: list[Period] = []
        self._usual: list[int] = []
        self._width = 0  # ns, up to which a later period grows
        self._turn = Period()  # under way, up to the latest event
        self._tail = Period()  # since then. It is not the loop's, if the loop is over
        self._latest: int | None = None

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    @property
    def usual_turn(self) -> float:
        """Return the seconds of a usual turn, or 0 while there has been only the first."""
        return median(self._usual or [0]) / 1e9

    def sample(self, seen: SampledStack, ns: float) -> None:
        """Add a sample that stands for so many ns to the time since the last event."""
        if not self.has_begun:
            return
        if len(self.seen) >= _MOST_STACKS and seen not in self._numbers:
            seen = seen._replace(stack=_simplified(seen.stack))
        if len(self.seen) >= 2 * _MOST_STACKS and seen not in self._numbers:
            seen = SampledStack((), None, False)
        if (number := self._numbers.get(seen)) is None:
            number = self._numbers[seen] = len(self.seen)
            self.seen.append(seen)
        self._tail.samples[number] = self._tail.samples.get(number, 0) + ns
        self._tail.count += 1

    def event(self, time: int, waited: int = 0) -> None:
        """Note that the loop was still going at `time`, and `waited` since the last event."""
        self._turn.length += max(waited, time - (self._latest or time))
        self._turn.waited += waited
        self._latest = time
        if self._tail.count:
            self._turn.add(self._tail)
            self._tail = Period()

    def leave_out(self, ns: int) -> None:
        """Take so many ns since the last event out of the loop, as they were our own."""
        if self._latest is not None:
            self._latest += ns

    def end_turn(self, time: int) -> None:
        """End the turn that is under way at `time`, and begin the next."""
        self.event(time)
        turn, self._turn = self._turn, Period()
        turn.turns = 1
        if self._first and len(self._usual) < _USUAL_TURNS:
            self._usual.append(turn.length)
        if len(self._first) < FIRST_TURNS:
            self._first.append(turn)
        elif self._later and self._later[-1].length < self._width:
            self._later[-1].add(turn)
        else:
            self._later.append(turn)
            if len(self._later) > _MOST_PERIODS:
                self._coarsen()

    def _coarsen(self) -> None:
        """Join neighbouring periods, so that about half as many are left."""
        periods, self._later = self._later, [Period()]
        self._width = 2 * sum(period.length for period in periods) // _MOST_PERIODS
        for period in periods:
            if self._later[-1].length >= self._width:
                self._later.append(Period())
            self._later[-1].add(period)

    def start_again(self) -> None:
        """Count all so far as part of the first turn, as turns now end by another event."""
        self._turn = joined([*self._first, *self._later, self._turn])
        self._first, self._later, self._usual, self._width = [], [], [], 0

    def split(self, until: Period | None = None) -> tuple[Period, list[Period]]:
        """Return the start, and the periods of the steady state.

        The start is the first turn, and those after it that were slow outside the loaders, as a
        step is that compiles. For a loop that is not over, `until` has the time since the last
        event.
        """
        periods = [joined([period]) for period in (*self._first, *self._later)] or [Period()]
        starting = 1 if self._usual else 0
        for number, turn in enumerate(self._first[:-1]):
            if is_slow_start(turn.length - turn.waited, median(self._usual)):
                starting = number + 1
        periods[-1].add(self._turn)
        if until:
            periods.append(joined([self._tail, until]))
        return joined(periods[:starting]), periods[starting:]

    def since_event(self, time: int) -> int:
        """Return the ns from the last event to `time`."""
        return max(0, time - (self._latest or time))
