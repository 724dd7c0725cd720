"""From the log ratios of independent blocks to an interval and a verdict.

It is a repeated t-test: the interval may be read after every block, and measuring may stop for any
reason, since each reading uses only a share of the error rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Literal

import numpy as np

CASE_ERROR = 1 / 200  # the chance that one case's interval misses, where a run has few cases
RUN_ERROR = 1 / 20  # the chance that any interval of a run misses: the usual 95 %
LEAST_BLOCKS = 3  # blocks for an interval. That of two would be too wide to decide anything
_WIDEST = 20  # half of an interval in log ratios, so that its ends stay finite
_MOST_BLOCKS = 10**5  # blocks, more than any budget has room for
_SEARCH_STEP = 1.2  # times the blocks, in each step of the search for how many are needed


def error_rate(cases: int) -> float:
    """Return the chance allowed for one case's interval ever to miss the true ratio."""
    return min(CASE_ERROR, RUN_ERROR / cases)


@dataclass(frozen=True)
class Estimate:
    """A ratio of two times, with its interval once there are enough blocks."""

    ratio: float
    low: float | None = None
    high: float | None = None

    def verdict(self, threshold: float) -> Literal["slower", "faster", "same", "inconclusive"]:
        """Judge the ratio. A change of less than `threshold`, a share, does not count."""
        if self.low is None or self.high is None:
            return "inconclusive"
        limit = 1 + threshold
        if self.low > 1 and self.ratio > limit:
            return "slower"
        if self.high < 1 and self.ratio < 1 / limit:
            return "faster"
        return "same" if 1 / limit <= self.low and self.high <= limit else "inconclusive"


def estimate(logs: Sequence[float], error: float, once: bool = False) -> Estimate:
    """Estimate the ratio from the log ratios of blocks, with this chance of `error`.

    The interval may be read after every block. With `once`, it is narrower and may be read only
    once.
    """
    mean, blocks = fmean(logs), len(logs)
    if blocks < LEAST_BLOCKS:
        return Estimate(math.exp(mean))
    reach = min(margin(blocks, error, once) * stdev(logs), _WIDEST)
    return Estimate(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))


def blocks_needed(logs: Sequence[float], error: float, threshold: float) -> int:
    """Return about how many blocks in all give a verdict, if the present figures hold."""
    size, limit, spread = abs(fmean(logs)), math.log1p(threshold), stdev(logs)
    wanted = size if size > limit else max(limit - size, limit / 2)
    blocks = len(logs) + 1
    while margin(blocks, error) * spread > wanted and blocks < _MOST_BLOCKS:
        blocks = math.ceil(blocks * _SEARCH_STEP)
    return blocks


def margin(blocks: int, error: float, once: bool = False) -> float:
    """Return half of the interval's width, in standard deviations of a block."""
    # Successive readings mostly err together, so these shares add up to less than `error` over any
    # number of blocks. The constants come from simulation, and the tests hold them to it.
    share = error if once else error / (13 + 0.6 * blocks)
    return student_t(blocks - 1, share) / math.sqrt(blocks)


@cache
def student_t(freedom: int, chance: float) -> float:
    """Return the size that Student's t exceeds by this chance. The base install has no scipy."""
    # With t = sqrt(freedom) / tan(angle), the angle's density is sin(angle) ** (freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    area = np.cumsum(np.sin((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) / math.tan(np.interp(chance * area[-1], area, edges[1:]))
