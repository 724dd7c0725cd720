"""What a workload hands to those who time, compare or profile it."""

import gc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loaderbench import clock
from loaderbench.timing.epochs import Epochs

WARMING_SECONDS = 0.03  # of calls at least, so that a quick one finds its caches filled

Checks = dict[str, Callable[[], object]]  # by a name that completes "the output for ..."


@dataclass(frozen=True)
class Operation:
    """A case that is set up: the call to measure, and all else that can be asked of it."""

    call: Callable[[], object]  # what is timed
    output: Callable[[], object] | None = None  # the same values whenever it is called
    prepare: Callable[[], object] | None = None  # untimed, before every call
    burst: int = 1  # calls that belong together: a sample is a whole number of bursts
    loader: Callable[[], Any] | None = None  # a new loader like the one timed, for diagnosis
    queries: Sequence[Any] = ()  # what successive calls ask for
    answer: Callable[[Any], object] | None = None  # to one of the queries
    epoch: Callable[..., Any] | None = None  # a new loader of all the data. It takes `shuffle`
    # What a comparison checks: before any call, and after the work and memory are measured.
    first_checks: Callable[[], Checks] = dict
    last_checks: Callable[[], Checks] = dict
    epochs: Callable[[], Epochs] | None = None  # of a user's loader: compared and timed whole
    size: Callable[[], int] | None = None  # bytes of the object that a `mem_` benchmark makes
    close: Callable[[], object] | None = None
    without_gc: bool = False  # the garbage collector runs only between calls
    number: int = 1  # times that one call runs the benchmark, whose time is reported for each
    times_itself: bool = False  # a call returns its own seconds
    timer: Callable[[], float] | None = None  # a clock of the benchmark's own choice
    alone: Callable[[], "Operation | None"] | None = None  # ends this one: the same with no workers

    def time(self, calls: int) -> float:
        """Make so many calls, each prepared if it needs that, and return their mean seconds."""
        if not self.prepare:
            return self.run(calls) / calls
        total = 0.0
        for _ in range(calls):
            self.prepare()
            total += self.run(1)
        return total / calls

    def run(self, calls: int) -> float:
        """Make so many calls in a row with nothing prepared, and return their seconds in all."""
        call: Any = self.call
        if self.times_itself:
            return sum(call() for _ in range(calls))
        pausing, repeats = self.without_gc and gc.isenabled(), itertools.repeat(None, calls)
        if pausing:
            gc.disable()
        now = self.timer or clock.now
        try:
            start = now()
            for _ in repeats:
                call()
            return now() - start
        finally:
            if pausing:
                gc.enable()

    def warm_up(self, seconds: float) -> int:
        """Run until warm, and return the number of calls that takes about `seconds`."""
        deadline = clock.now() + WARMING_SECONDS
        best = self.time(self.burst)
        while clock.now() < deadline:
            best = min(best, self.time(self.burst))
        return self.burst * max(1, round(seconds / best / self.burst))
