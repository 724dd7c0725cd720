"""The limits that a container or a job scheduler sets on this process, through Linux's cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")
# For each cgroup version: the limit's file, the usage's file, and the key of droppable page cache.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
# For each cgroup version: the files that together hold the quota and its period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


class MemoryLimit(NamedTuple):
    total: int  # bytes
    left: int  # bytes, counting page cache that the kernel can drop as free


def core_quota() -> float:
    """Return how many cores' worth of time our cgroups allow, or infinity if they set no quota."""
    quotas = [math.inf]
    for folder, version in _folders("cpu"):
        with suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas)


def memory_limits() -> Iterator[MemoryLimit]:
    """Yield the limit of each cgroup that holds this process and has one."""
    for folder, version in _folders("memory"):
        *files, droppable = _MEMORY_FILES[version]
        with suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in files)
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield MemoryLimit(limit, max(0, limit - usage + int(stat.get(droppable, 0))))


def _folders(controller: str) -> Iterator[tuple[Path, int]]:
    """Yield our cgroup's folder and those above it, each with its cgroup version.

    A container sees only some of them, and a limit of "max" is none, so callers ignore errors.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for level in [own, *own.parents]:
            if not controllers:
                yield ROOT / level, 2
            elif controller in controllers.split(","):
                yield ROOT / controller / level, 1
