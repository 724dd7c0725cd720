"""The machine as this process may use it: cores, memory, cgroups and the clock."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderbench import units
from loaderbench.errors import UserError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each cgroup version: the limit's file, the usage's file, and the key of droppable page cache.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


class Need(NamedTuple):
    """Bytes that a loader is expected to take."""

    memory: int  # beside the shared memory
    shm: int

    def outside_shm(self) -> "Need":
        """The same for harness.DataLoader, whose shared memory is not in /dev/shm."""
        return Need(self.memory + self.shm, 0)

    def shortfall(self, limit: float | None = None) -> str | None:
        """What does not fit, with the numbers. `limit` is for memory and shared memory together."""
        for place, needed, room, source in (
            ("memory", self.memory + self.shm, limit, "the limit is {}"),
            ("memory", self.memory + self.shm, available_memory(), "{} are free"),
            ("/dev/shm", self.shm, available_shm() if psutil.LINUX else None, "{} are free"),
        ):
            if room is not None and needed > room:
                has = source.format(units.size(room))
                return f"about {units.size(needed)} of {place}, and {has}"
        return None


def tree_pss(pid: int | None = None) -> int:
    """Bytes of memory, with each shared page divided among the processes that share it."""
    return _tree_sum(pid, lambda process: process.memory_full_info().pss)


def tree_faults(pid: int | None = None) -> int:
    """Page faults so far, minor and major, with those of descendants that have ended."""

    def faults(process: psutil.Process) -> int:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[7:11]))  # minflt, cminflt, majflt, cmajflt

    return _tree_sum(pid, faults)


def tree_reads() -> tuple[int, int]:
    """Bytes so far that came from storage, and bytes that read calls returned from anywhere."""
    return (
        _tree_sum(None, lambda process: process.io_counters().read_bytes),
        _tree_sum(None, lambda process: process.io_counters().read_chars),
    )


def available_memory() -> int:
    """Bytes that can still be allocated, within the limits of the machine and of our cgroups."""
    return min([psutil.virtual_memory().available, *(left for _, left in _memory_limits())])


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_shm() -> int:
    """Bytes that still fit in /dev/shm, whose pages count as memory too."""
    try:
        return min(shutil.disk_usage("/dev/shm").free, available_memory())
    except OSError:
        return 0


def _tree_sum(pid: int | None, measure: Callable[[psutil.Process], int]) -> int:
    if not psutil.LINUX:
        raise UserError("memory, page faults and reads can be measured only on Linux")
    root = psutil.Process(pid)
    total = 0
    for process in [root, *root.children(recursive=True)]:
        # It may have ended since it was listed, and some sandboxes have no I/O counters.
        with suppress(psutil.Error, OSError, AttributeError):
            total += measure(process)
    return total


def private_memory() -> int:
    """Bytes that this process alone has written, less files and shared memory. Linux only."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    kb = {name: int(amount) for name, amount, _ in map(str.split, lines)}
    mapped = kb["Pss_Dirty:"] - kb["Pss_Anon:"] if "Pss_Dirty:" in kb else kb.get("Pss_Shmem:", 0)
    return 1024 * (kb["Private_Dirty:"] - mapped)


def allowed_cores(thread: int = 0) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(thread)
    return set(range(os.cpu_count() or 1))


def core_limit() -> float:
    """The cores that this process may run on, within the quotas of its cgroups."""
    return min(len(allowed_cores()), core_quota())


def core_quota() -> float:
    limits = [math.inf]
    for folder, version in _cgroups("cpu"):
        with suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                limits.append(quota / period)
    return min(limits)


def usable_cores() -> int:
    return math.ceil(core_limit())


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each cgroup's limit, and what is left under it."""
    for folder, version in _cgroups("memory"):
        *files, droppable = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in files)
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield limit, max(0, limit - usage + int(stat.get(droppable, 0)))


def _cgroups(controller: str) -> Iterator[tuple[Path, int]]:
    """Our cgroup's folder and those above it, each with its version.

    A container sees only some of them, and a limit of "max" is none, so callers ignore errors.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for level in [own, *own.parents]:
            if not controllers:
                yield CGROUPS / level, 2
            elif controller in controllers.split(","):
                yield CGROUPS / controller / level, 1


class Clocks(NamedTuple):
    wall: float
    cpu: float
    waits: int

    def undisturbed_since(self, start: "Clocks") -> float | None:
        """The seconds on a quiet machine, or None if they cannot be known."""
        return self.cpu - start.cpu if self.waits == start.waits and _cpu_clock_works() else None


def scheduled(thread: int) -> tuple[float, float]:
    """A thread's seconds on a core, and in line for one. Zeros where the system does not tell."""
    try:
        # Unbuffered, since this is read for every batch.
        with open(f"/proc/{thread}/schedstat", "rb", buffering=0) as file:
            running, queued, _ = file.read(100).split()
    except OSError:
        return 0, 0
    return int(running) / 1e9, int(queued) / 1e9


def read_clocks() -> Clocks:
    import resource  # Windows has none, and `benchmark` works there

    waits = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return Clocks(time.perf_counter(), time.thread_time(), waits)


class UndisturbedClock:
    """Like `time.perf_counter`, less the time for which other programs had the core.

    From one call to the next it counts CPU time if nothing waited, and else the wall clock's.
    """

    def __init__(self) -> None:
        _cpu_clock_works()
        self._last, self._seconds = read_clocks(), 0.0

    def __call__(self) -> float:
        start, self._last = self._last, read_clocks()
        self._seconds += self._last.undisturbed_since(start) or self._last.wall - start.wall
        return self._seconds


@cache
def _cpu_clock_works() -> bool:
    """Some sandboxes count no waits, or count CPU time only in ticks."""
    start = read_clocks()
    time.sleep(0.001)
    counts_waits = read_clocks().waits > start.waits
    return counts_waits and len({time.thread_time() for _ in range(100)}) > 10
