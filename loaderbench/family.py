"""A process together with all its descendants, and the kernel's counters summed over them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from loaderbench.errors import UserError


def members(pid: int | None = None) -> list[psutil.Process]:
    """Return the process, by default this one, and then its descendants."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def tree_sum(measure: Callable[[psutil.Process], int], pid: int | None = None) -> int:
    """Add up `measure` over the process, by default this one, and its descendants."""
    if not psutil.LINUX:
        raise UserError("memory, page faults and reads can be measured only on Linux")
    total = 0
    for process in members(pid):
        # It may have ended since it was listed, and some sandboxes have no I/O counters.
        with suppress(psutil.Error, OSError, KeyError, AttributeError):
            total += measure(process)
    return total


def tree_faults(pid: int | None = None) -> int:
    """Count the page faults so far, minor and major, with those of descendants that have ended."""

    def faults(process: psutil.Process) -> int:
        fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[7:11]))  # minflt, cminflt, majflt, cmajflt

    return tree_sum(faults, pid)


def tree_reads() -> tuple[int, int]:
    """Return the bytes read so far from storage, and those that all read calls have returned."""
    return (
        tree_sum(lambda process: process.io_counters().read_bytes),
        tree_sum(lambda process: process.io_counters().read_chars),
    )
