"""What a process and its descendants use, and how much more they may."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.errors import UserError

# For cgroup v2 and v1: the limit's file, the usage's file, and the key of droppable page cache.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


class Need(NamedTuple):
    """Bytes that a loader is expected to take."""

    memory: int  # beside the shared memory
    shm: int

    def shortfall(self, limit: float | None = None) -> str | None:
        """What does not fit, with the numbers. `limit` is for memory and shared memory together."""
        for place, needed, room, source in (
            ("memory", self.memory + self.shm, limit, "the limit is {}"),
            ("memory", self.memory + self.shm, available_memory(), "{} are free"),
            ("/dev/shm", self.shm, available_shm() if psutil.LINUX else None, "{} are free"),
        ):
            if room is not None and needed > room:
                return f"about {amount(needed)} of {place}, and {source.format(amount(room))}"
        return None


def amount(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.0f} MB"


def tree_pss(pid: int | None = None) -> int:
    """Bytes of memory, with each shared page divided among the processes that share it."""
    return _tree_sum(pid, lambda process: process.memory_full_info().pss)


def tree_faults(pid: int | None = None) -> int:
    """Page faults so far, minor and major, with those of descendants that have ended."""

    def faults(process: psutil.Process) -> int:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[7:11]))  # minflt, cminflt, majflt, cmajflt

    return _tree_sum(pid, faults)


def tree_reads(pid: int | None = None) -> tuple[int, int]:
    """Bytes so far that came from storage, and bytes that read calls returned from anywhere."""
    return (
        _tree_sum(pid, lambda process: process.io_counters().read_bytes),
        _tree_sum(pid, lambda process: process.io_counters().read_chars),
    )


def available_memory() -> int:
    """Bytes that can still be allocated, within the limits of the machine and of our cgroups."""
    return min([psutil.virtual_memory().available, *_cgroup_headroom()])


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


def _cgroup_headroom(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """What is left under each memory limit, from our own cgroup up to the root."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, cache = _CGROUP_FILES[bool(controllers)]
        own = Path(group.lstrip("/"))
        for level in [own, *own.parents]:
            folder = mount / controllers / level
            # A container sees only some of the levels, and "max" means no limit.
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, left + int(stat.get(cache, 0)))
