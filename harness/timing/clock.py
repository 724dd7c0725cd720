"""A clock that leaves out the time for which other programs or virtual machines had the core.

Code that never waits takes its CPU time on a quiet machine. Code that sleeps, reads a disk or waits
for a thread or process does not, so it is timed by the wall clock.
"""

import resource
import time
from functools import cache
from typing import NamedTuple


class Reading(NamedTuple):
    wall: float
    cpu: float
    waits: int

    def undisturbed_since(self, start: "Reading") -> float | None:
        """The seconds on a quiet machine, or None if they cannot be known."""
        return self.cpu - start.cpu if self.waits == start.waits and _trusted() else None


def read() -> Reading:
    waits = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return Reading(time.perf_counter(), time.thread_time(), waits)


class Undisturbed:
    """Like `time.perf_counter`. From one call to the next it counts CPU time, if nothing waited."""

    def __init__(self) -> None:
        _trusted()
        self._last, self._seconds = read(), 0.0

    def __call__(self) -> float:
        start, self._last = self._last, read()
        self._seconds += self._last.undisturbed_since(start) or self._last.wall - start.wall
        return self._seconds


@cache
def _trusted() -> bool:
    """Some sandboxes count no waits, or count CPU time only in ticks."""
    start = read()
    time.sleep(0.001)
    return read().waits > start.waits and len({time.thread_time() for _ in range(100)}) > 10
