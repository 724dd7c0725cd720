"""A stand-in for a training step, beside which a loader is tuned without the model."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from statistics import fmean, median
from typing import Any

from loaderbench import clock
from loaderbench.errors import UserError
from loaderbench.timing.cuda import finish_cuda
from loaderbench.units import duration, plural

BATCHES = 30  # whose steps are measured, by default: enough for a mean step
_WARMUP = 5  # steps that are left out of that mean, since they may compile
_PAUSE_FACTOR = 20  # times the median step. A longer one holds a checkpoint or a validation
_PAUSE_SECONDS = 1  # are added to that limit, as a very short step may still wait for its GPU
_WORK = bytes(20_000)  # so many bytes that hashing them lets go of the GIL


@dataclass(frozen=True)
class StandIn:
    """A step that takes as long as the user's, and as much of a core."""

    seconds: float
    computing: float  # of those seconds, how many keep a core busy
    steps: int  # that it was measured on

    @classmethod
    def of(cls, steps: list[tuple[float, float]]) -> "StandIn":
        """Take the mean, since a step that waits for the GPU now and then takes that time too."""
        usual = usual_steps(steps)
        return cls(fmean(one[0] for one in usual), fmean(one[1] for one in usual), len(usual))

    @classmethod
    def measured(cls, step: Callable[[Any], object], loader: Any) -> "StandIn":
        """Time a step that may use the GPU, on a loader's first batches."""
        steps = []
        for batch in islice(loader, BATCHES):
            began, computed = clock.now(), clock.thread_time()
            step(batch)
            computing = clock.thread_time() - computed
            finish_cuda(())
            steps.append((clock.now() - began, computing))
        if not steps:
            raise UserError("the loader gives no batch. Check its data, and drop_last.")
        return cls.of(steps)

    def __call__(self, batch: Any) -> None:
        end, computed = clock.now() + self.seconds, clock.thread_time() + self.computing
        while clock.thread_time() < computed:
            hashlib.sha256(_WORK)
        clock.sleep(max(0, end - clock.now()))

    def __str__(self) -> str:
        return (
            f"a stand-in for the step, which took {duration(self.seconds)} over "
            f"{plural(self.steps, 'batch')} and computed for {duration(self.computing)} of that"
        )


def usual_steps(steps: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Leave out the first steps and the long pauses. A step is its seconds and its CPU seconds."""
    warm = steps[min(_WARMUP, len(steps) // 2) :]
    longest = _PAUSE_FACTOR * median(seconds for seconds, _ in warm) + _PAUSE_SECONDS
    return [(seconds, computing) for seconds, computing in warm if seconds < longest]
