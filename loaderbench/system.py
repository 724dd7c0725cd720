"""The cores that this process may use, and how long a thread has had to wait for one."""

import math
import os

from loaderbench import cgroups


def allowed_cores(thread: int = 0) -> set[int]:
    """Return the numbers of the cores on which a thread, by default this one, may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(thread)
    return set(range(os.cpu_count() or 1))


def core_limit() -> float:
    """Return how many cores this process can keep busy. A cgroup's quota may be a fraction."""
    return min(len(allowed_cores()), cgroups.core_quota())


def usable_cores() -> int:
    """Return `core_limit` as a whole number, for the size of a pool."""
    return math.ceil(core_limit())


def scheduled(thread: int) -> tuple[float, float]:
    """Return a thread's seconds on a core, and in line for one. Both are 0 if they are unknown."""
    try:
        # Unbuffered, since this is read for every batch.
        with open(f"/proc/{thread}/schedstat", "rb", buffering=0) as file:
            running, queued, _ = file.read(100).split()
    except OSError:
        return 0, 0
    return int(running) / 1e9, int(queued) / 1e9
