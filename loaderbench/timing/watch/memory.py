"""Finding out whether the memory of a training process or of its descendants keeps growing."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import psutil

from loaderbench import clock, family
from loaderbench.memory import ProcessMemory
from loaderbench.timing.faults import free_memory
from loaderbench.timing.result import Result

_LEAST_GROWTH = 30e6  # bytes; less may be the allocator settling
_HORIZON = 30 * 86_400  # seconds. Memory that lasts longer is of no concern
_MOST_READINGS = 128  # of a process. Then every other one is dropped, so that we stay small
_FEWEST_READINGS = 8  # of a process. Fewer show no trend
_PARTS = 5  # into which the run is cut. The first is left for the memory to settle
_LEAST_RISE = 1 / 8  # of the whole gain, from each part to the next, so that one step is no leak
_PAUSE_SHARE = 1 / 50  # of the run so far, between two readings: a long run needs them less often
_SHORTEST_PAUSE = 0.5  # seconds, so that the readings cost a short run little
_LONGEST_PAUSE = 60  # seconds, so that a report on a long run is up to date
_LISTING_SHARE = 1 / 2000  # of the time may go to listing processes, which is slow on a big machine


@dataclass(frozen=True)
class Growth(Result):
    """The memory that one process has steadily gained."""

    pid: int
    is_trainer: bool  # or else the trainer started it
    gained: int  # bytes
    seconds: float
    free: int | None  # bytes that were left


class Memory:
    """A log of the memory of this process and its descendants, which stays small in a long run."""

    def __init__(self) -> None:
        self._readings: dict[int, list[tuple[float, int]]] = {}  # by pid: the time, and the bytes
        self._began = self._due = self._listing_due = clock.monotonic()
        self._processes: list[psutil.Process] = []

    def is_due(self) -> bool:
        """Tell whether it is time for the next `read`."""
        return clock.monotonic() >= self._due

    def read(self, leave_out: Collection[int]) -> None:
        """Add a reading for each process, and forget those that have ended.

        `leave_out` has the pids of a loader's workers. They read their own memory, with the pages
        that they copy from their parent.
        """
        now = clock.monotonic()
        if now >= self._listing_due:
            began = clock.thread_time()
            self._processes = family.members()
            self._listing_due = now + (clock.thread_time() - began) / _LISTING_SHARE
        readings = {}
        for process in self._processes:
            if process.pid in leave_out:
                continue
            earlier = self._readings.get(process.pid, [])
            if len(earlier) >= _MOST_READINGS:
                earlier = earlier[::2]
            with suppress(psutil.Error):
                readings[process.pid] = [*earlier, (now, ProcessMemory(process).anonymous)]
        self._readings = readings
        pause = _PAUSE_SHARE * (now - self._began)
        self._due = now + min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, pause))

    def growth(self) -> list[Growth]:
        """Return the growth of each process that will run out of memory if it goes on."""
        found = (_growth(pid, readings) for pid, readings in self._readings.items())
        return [one for one in found if one]


def _growth(pid: int, readings: list[tuple[float, int]]) -> Growth | None:
    """Return a process's growth, if its lowest reading rises from each part of the run to the next.

    Each reading is a time and the bytes in use. Judging by the lowest ignores memory that is freed.
    """
    if len(readings) < _FEWEST_READINGS:
        return None
    began = readings[0][0]
    length = readings[-1][0] - began
    parts: list[list[tuple[int, float]]] = [[] for _ in range(_PARTS)]
    for when, used in readings:
        part = int(_PARTS * (when - began) / length)
        parts[min(part, _PARTS - 1)].append((used, when))
    if not all(parts[1:]):
        return None
    lowest, times = zip(*(min(part) for part in parts[1:]), strict=True)
    gained, seconds = lowest[-1] - lowest[0], times[-1] - times[0]
    is_steady = all(later - earlier >= _LEAST_RISE * gained for earlier, later in pairwise(lowest))
    if gained < _LEAST_GROWTH or not is_steady:
        return None
    free = free_memory()
    if free is not None and free * seconds / gained > _HORIZON:
        return None
    return Growth(pid, pid == os.getpid(), gained, seconds, free)
