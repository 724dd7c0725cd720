"""The machine, and how much of it other programs took during a run."""

import os
import platform
import sys
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from operator import sub
from typing import Any

import psutil

from loaderbench import clock, system
from loaderbench.memory import total_memory
from loaderbench.timing import guard
from loaderbench.timing.result import Result

_SHORTEST = 0.1  # seconds of a run, for the kernel's counts in ticks of 10 ms to say anything


@dataclass(frozen=True)
class Machine(Result):
    """The machine on which a run took place, and how busy it was."""

    system: str
    python: str
    torch: str | None
    memory: int  # bytes
    cores: int  # that it has
    usable_cores: float  # that this process may use
    load_average: float
    other_work: float | None  # how many of our cores other processes kept busy, on average
    queued: float  # the share of the run that the training loop stood in line for a core


class Load:
    """Measures how much other programs use our cores, from when it is made."""

    def __init__(self, job: int | None = None) -> None:
        """The work of the process `job`, and of all below it, is not that of other programs."""
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # whose workers are ours
        self._job, self._thread = job, threading.get_native_id()
        self._start = guard.attempt(guard.LOAD, self._read)

    def workers(self) -> set[int]:
        """Return the process ids of the loaders' workers."""
        found = set()
        for iterator in list(self.iterators):
            with suppress(ValueError):  # they have been closed
                found |= {worker.pid for worker in getattr(iterator, "_workers", ())}
        return found

    def _read(self) -> list[float]:
        """Return seconds: on the clock, of all work on our cores, of ours, and in line for one."""
        allowed = system.allowed_cores()
        cores = [one for n, one in enumerate(psutil.cpu_times(True)) if n in allowed]
        busy = sum(one.user + one.system + getattr(one, "nice", 0) for one in cores)
        pids = {os.getpid(), *self.workers()}
        if self._job:
            with suppress(psutil.Error):
                below = psutil.Process(self._job).children(recursive=True)
                pids |= {self._job, *(process.pid for process in below)}
        ours = 0.0
        for pid in pids:
            with suppress(psutil.Error):
                ours += sum(psutil.Process(pid).cpu_times()[:4])  # with children that have ended
        return [clock.monotonic(), busy, ours, system.scheduled(self._thread)[1]]

    def machine(self) -> Machine:
        """Describe the machine, with its load since this object was made."""
        seconds = busy = ours = queued = 0.0
        if self._start and (latest := guard.attempt(guard.LOAD, self._read)):
            seconds, busy, ours, queued = map(sub, latest, self._start)
        return Machine(
            system=platform.platform(terse=True),
            python=platform.python_version(),
            torch=getattr(sys.modules.get("torch"), "__version__", None),
            memory=guard.attempt(guard.LOAD, total_memory) or 0,
            cores=os.cpu_count() or 1,
            usable_cores=system.core_limit(),
            load_average=(guard.attempt(guard.LOAD, psutil.getloadavg) or [0])[0],
            other_work=max(0, busy - ours) / seconds if seconds > _SHORTEST else None,
            queued=queued / seconds if seconds else 0,
        )
