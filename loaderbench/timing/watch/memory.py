"""Whether the memory of a training process, or of one that it started, keeps growing."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import psutil

from loaderbench.timing.faults import free_memory
from loaderbench.timing.result import Result

_LEAST_GROWTH = 30e6  # bytes; less may be the allocator settling
_HORIZON = 30 * 86_400  # seconds. Memory that lasts longer is of no concern
_MOST_READINGS, _FEWEST_READINGS = 128, 8  # of a process


@dataclass(frozen=True)
class Growth(Result):
    pid: int
    is_trainer: bool  # or else the trainer started it
    gained: int  # bytes
    seconds: float
    free: int | None  # bytes that were left


class Memory:
    def __init__(self) -> None:
        self._readings: dict[int, list[tuple[float, int]]] = {}  # the time, and the bytes
        self._began = self._due = self._listing_due = time.monotonic()
        self._processes: list[psutil.Process] = []

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def read(self, leave_out: Collection[int]) -> None:
        """A loader's workers are left out: they read their own, with the pages that they copy."""
        now, readings = time.monotonic(), {}
        if now >= self._listing_due:  # which takes a while on a large machine
            began, own = time.thread_time(), psutil.Process()
            self._processes = [own, *own.children(recursive=True)]
            self._listing_due = now + 2000 * (time.thread_time() - began)
        for process in self._processes:
            with suppress(psutil.Error):
                if process.pid not in leave_out:
                    used = process.memory_info()
                    earlier = self._readings.get(process.pid, [])
                    earlier = earlier[::2] if len(earlier) >= _MOST_READINGS else earlier
                    # Less mapped files, which the kernel may drop.
                    readings[process.pid] = [*earlier, (now, used.rss - getattr(used, "shared", 0))]
        self._readings = readings
        self._due = now + min(60, max(0.5, (now - self._began) / 50))

    def growth(self) -> list[Growth]:
        found = (_growth(pid, readings) for pid, readings in self._readings.items())
        return [one for one in found if one]


def _growth(pid: int, readings: list[tuple[float, int]]) -> Growth | None:
    """The first fifth of the time is left to settle. Each other must stay above the one before."""
    if len(readings) < _FEWEST_READINGS:
        return None
    began, fifth = readings[0][0], (readings[-1][0] - readings[0][0]) / 4.999
    lowest: dict[int, tuple[int, float]] = {}
    for when, used in readings:
        part = int((when - began) / fifth)
        lowest[part] = min(lowest.get(part, (used, when)), (used, when))
    floors = [lowest[part] for part in range(1, 5) if part in lowest]
    if len(floors) < 4:
        return None
    gained, seconds = floors[-1][0] - floors[0][0], floors[-1][1] - floors[0][1]
    if gained < _LEAST_GROWTH or any(b[0] - a[0] < gained / 8 for a, b in pairwise(floors)):
        return None
    free = free_memory()
    if free is not None and free * seconds / gained > _HORIZON:
        return None
    return Growth(pid, pid == os.getpid(), gained, seconds, free)
