"""What a caller may ask of one comparison."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from loaderbench.gate.worker.messages import Pair

THRESHOLD = 0.02  # the share by which a case must be slower to count, by default
LEAST_BUDGET = 60  # seconds by default, so that a noisy case among few is settled too
ENOUGH_OBJECTIONS = 10  # cases. More tell a reviewer nothing new, and each takes several runs


@dataclass(frozen=True)
class Options:
    """The settings of one comparison."""

    budget: float | None = None  # seconds of timing
    threshold: float = THRESHOLD
    examining: bool = True  # output, work and memory are compared. If not, every case is timed
    timing: bool = True
    thorough: bool = False  # every reached case is timed to the threshold, whatever else is found
    everything: bool = False  # those that it does not reach are timed too
    accepted: Collection[str] = ()
    final: bool = True  # a slowdown is confirmed and explained, as it blocks a merge
    added: Pair[float] | None = None  # for calibration: shares by which head is slowed
    least_budget: float = LEAST_BUDGET
    deadline: float = math.inf  # by `clock.monotonic`, at which the caller will cut it short
    enough: int = ENOUGH_OBJECTIONS  # cases that are worse, at which it ends unless it is thorough

    @property
    def times_all(self) -> bool:
        """Whether even the cases that only import changed code are timed, to the threshold."""
        return self.thorough or self.everything or bool(self.budget)
