"""Timing that leaves out the time for which other programs had the core."""

import threading
from functools import cache
from typing import NamedTuple

from loaderbench import clock


class Clocks(NamedTuple):
    """One reading of the wall clock, of this thread's CPU time, and of the process's waits."""

    wall: float  # seconds
    cpu: float  # seconds
    waits: int  # how often the process has given up its core of its own accord

    def undisturbed_since(self, start: "Clocks") -> float | None:
        """Return the seconds that a quiet machine would have taken, or None if that is unknown.

        They are known if the process never waited: then they are its CPU time.
        """
        return self.cpu - start.cpu if self.waits == start.waits and _cpu_clock_works() else None


def read_clocks() -> Clocks:
    import resource  # Windows has none, and `benchmark` works there

    waits = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return Clocks(clock.now(), clock.thread_time(), waits)


class UndisturbedClock:
    """A timer like `time.perf_counter`, less the time for which other programs had the core.

    From one call to the next it counts CPU time if nothing waited, and else the wall clock's.
    """

    def __init__(self) -> None:
        _cpu_clock_works()  # its first call waits, which must not fall into a measurement
        self._last, self._seconds = read_clocks(), 0.0

    def __call__(self) -> float:
        start, self._last = self._last, read_clocks()
        self._seconds += self._last.undisturbed_since(start) or self._last.wall - start.wall
        return self._seconds


@cache
def _cpu_clock_works() -> bool:
    """Tell whether the system counts waits, and CPU time finely. Some sandboxes do neither."""
    start = read_clocks()
    threading.Event().wait(0.001)  # the kernel has to see a wait, whichever clock is in use
    counts_waits = read_clocks().waits > start.waits
    readings = {clock.thread_time() for _ in range(100)}  # a clock that ticks gives one or two
    return counts_waits and len(readings) > 10
