"""A stand-in for a training step, beside which a loader is tuned without the model."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from threading import Thread
from typing import Any, NamedTuple

from loaderbench import clock
from loaderbench.errors import UserError
from loaderbench.system import usable_cores
from loaderbench.timing.cuda import finish_cuda
from loaderbench.units import duration, plural

BATCHES = 30  # whose steps are measured, by default: enough for a mean step
_WARMUP = 5  # steps that are left out of that mean, since they may compile
_PAUSE_FACTOR = 20  # times the median step. A longer one holds a checkpoint or a validation
_PAUSE_SECONDS = 1  # are added to that limit, as a very short step may still wait for its GPU
_WORK = bytes(20_000)  # so many bytes that hashing them lets go of the GIL


class StepTimes(NamedTuple):
    """The seconds of one step: by the wall clock, on the loop's thread, and on all threads."""

    seconds: float
    computing: float
    in_all_threads: float

    @classmethod
    def now(cls) -> "StepTimes":
        return cls(clock.now(), clock.thread_time(), clock.process_time())

    def until_now(self) -> "StepTimes":
        return StepTimes(*(end - start for start, end in zip(self, self.now(), strict=True)))


@dataclass(frozen=True)
class StandIn:
    """A step that takes as long as the user's, and as much of the cores."""

    seconds: float
    computing: float  # of those seconds, how many keep a core busy
    steps: int  # that it was measured on
    threads: int = 1  # that compute at once, as torch's do in a step on the CPU

    @classmethod
    def of(cls, steps: list[StepTimes]) -> "StandIn":
        """Take the mean, since a step that waits for the GPU now and then takes that time too."""
        usual = usual_steps(steps)
        seconds, computing, in_all_threads = map(fmean, zip(*usual, strict=True))
        threads = round(in_all_threads / computing) if computing else 1
        return cls(seconds, computing, len(usual), max(1, min(threads, math.ceil(usable_cores()))))

    @classmethod
    def measured(cls, step: Callable[[Any], object], loader: Any) -> "StandIn":
        """Time a step that may use the GPU, on a loader's first batches."""
        steps = []
        for batch in islice(loader, BATCHES):
            began = StepTimes.now()
            step(batch)
            on_the_cpu = began.until_now()
            finish_cuda(())
            steps.append(on_the_cpu._replace(seconds=clock.now() - began.seconds))
        if not steps:
            raise UserError("the loader gives no batch. Check its data, and drop_last.")
        return cls.of(steps)

    def __call__(self, batch: Any) -> None:
        end = clock.now() + self.seconds
        others = [Thread(target=self._compute) for _ in range(self.threads - 1)]
        for thread in others:
            thread.start()
        self._compute()
        for thread in others:
            thread.join()
        if not others:  # a step on several cores waits only for those, and the trial shows how long
            clock.sleep(max(0, end - clock.now()))

    def _compute(self) -> None:
        computed = clock.thread_time() + self.computing
        while clock.thread_time() < computed:
            hashlib.sha256(_WORK)

    def __str__(self) -> str:
        return (
            f"a stand-in for the step, which took {duration(self.seconds)} over "
            f"{plural(self.steps, 'batch')} and computed for {duration(self.computing)} of that"
            + (f", on {self.threads} threads" if self.threads > 1 else "")
        )


def usual_steps(steps: list[StepTimes]) -> list[StepTimes]:
    """Leave out the first steps and the long pauses."""
    warm = steps[min(_WARMUP, len(steps) // 2) :]
    longest = _PAUSE_FACTOR * median(step.seconds for step in warm) + _PAUSE_SECONDS
    return [step for step in warm if step.seconds < longest]
