"""Numbers that come one by one, in bounded memory."""

import math
from array import array

import numpy as np


class Series:
    """Counts and adds up numbers, and keeps the latest `window` of them.

    The count and the mean are of all. The spread and the percentiles are of those that are kept.
    """

    def __init__(self, window: int | None = None, zeros: int = 0) -> None:
        """Begin with so many `zeros`, for a stage that the earlier batches did not have."""
        self.count, self.total, self._window = zeros, 0.0, window or math.inf
        self.recent = array("d", [0]) * min(zeros, window or zeros)

    def add(self, value: float) -> None:
        self.count, self.total = self.count + 1, self.total + value
        self.recent.append(value)
        if len(self.recent) > self._window:
            del self.recent[0]

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def std(self) -> float:
        return float(np.std(list(self.recent) or [math.nan]))

    def percentiles(self, *ranks: float) -> list[float]:
        return list(map(float, np.percentile(list(self.recent) or [math.nan], ranks)))
