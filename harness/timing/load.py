"""The machine, and how much of it other programs took during a run."""

import os
import platform
import sys
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from harness import system
from harness.timing.result import Result


@dataclass(frozen=True)
class Machine(Result):
    system: str
    python: str
    torch: str | None
    memory: int
    cores: int  # that it has
    usable_cores: float  # that this process may use
    load_average: float
    other_work: float | None  # how many of our cores other processes kept busy, on average
    queued: float  # the share of the run that the training loop stood in line for a core


class Load:
    def __init__(self) -> None:
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # whose workers are ours
        self._thread, self._cores = threading.get_native_id(), system.allowed_cores()
        self._start = self._read()

    def _read(self) -> list[float]:
        """Seconds: on the clock, of all work on our cores, of our own, and in line for a core."""
        cores = [one for n, one in enumerate(psutil.cpu_times(True)) if n in self._cores]
        busy = sum(one.user + one.system + getattr(one, "nice", 0) for one in cores)
        ours = 0.0
        for iterator in list(self.iterators):
            for worker in getattr(iterator, "_workers", ()):
                with suppress(psutil.Error, ValueError):
                    ours += sum(psutil.Process(worker.pid).cpu_times()[:4])
        ours += sum(os.times()[:4])  # with the workers that have ended
        return [time.monotonic(), busy, ours, system.scheduled(self._thread)[1]]

    def machine(self) -> Machine:
        seconds, busy, ours, queued = (
            b - a for a, b in zip(self._start, self._read(), strict=True)
        )
        return Machine(
            platform.platform(terse=True),
            platform.python_version(),
            getattr(sys.modules.get("torch"), "__version__", None),
            system.total_memory(),
            os.cpu_count() or 1,
            system.core_limit(),
            psutil.getloadavg()[0],
            max(0, busy - ours) / seconds if seconds > 0.1 else None,  # the counts are coarse
            queued / seconds if seconds else 0,
        )
