"""Numbers that come one by one, in bounded memory."""

import math
from array import array

import numpy as np


class Series:
    """The count and the mean are of all. The rest is of the latest `window`."""

    def __init__(self, window: int | None = None, zeros: int = 0) -> None:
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
