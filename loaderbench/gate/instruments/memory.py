"""The instrument for memory: the bytes and files that a case uses, and their growth per call."""

import contextlib
import gc
import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderbench import clock, family
from loaderbench.counts import is_alone
from loaderbench.gate.instruments import reach
from loaderbench.gate.worker.case import OpenCase
from loaderbench.memory import ProcessMemory
from loaderbench.operation import Operation

WINDOWS = 3  # runs of calls between two readings. Growth counts only if it goes on in each
WINDOW_SECONDS = 0.1  # at most, so that a slow case costs little
WINDOW_CALLS = 100  # at most, so that a quick case does not fill the memory with a leak
OUR_OWN = 8192  # bytes by which a window may grow from reading it
COARSE = 1e6  # bytes a call. Pages come and go, so less than this is seen only in the heap's books
SMALL_OBJECT = 64  # bytes, about. Python tells only how many blocks its own allocator has given out
DISK_BLOCK = 512  # bytes, the unit of st_blocks
LONGEST_WAIT = 5  # seconds for workers to come to rest, since some never do
POLL_SECONDS = 0.005  # between two checks of whether they rest
QUIET_POLLS = 3  # in a row, since a worker also sleeps briefly between two batches


@dataclass(frozen=True)
class MemoryUsage:
    """The memory and the open files of one case on one side."""

    peak: int  # bytes, with workers and shared memory
    inherited: int  # of those, what the process began with: the third-party packages
    growth: float  # bytes with each call
    files: int  # open at once, in one process
    file_growth: float  # with each call
    seconds: float  # a call, roughly. It only steers the budget
    size: int = 0  # bytes of the object that a `mem_` benchmark makes


class _Reading(NamedTuple):
    """The memory of this process and its workers at one moment."""

    peak: int
    pages: int  # bytes held now
    heap: int  # bytes in use, in this process alone
    files: int  # the most that one process has open


def held() -> int:
    """Return the bytes that this process and its workers hold now."""
    return _read((), (), at_rest=False).pages


def measure(case: OpenCase, operation: Operation, inherited: int, length: int) -> MemoryUsage:
    """Call an opened case's operation repeatedly, and return its memory. See `usage`."""
    return usage(operation, reach.noted(case.scratch, "shared"), inherited, length, _ours(case))


def peak(case: OpenCase) -> int:
    """Return the peak bytes so far, without waiting for workers."""
    return _read(reach.noted(case.scratch, "shared"), _ours(case), at_rest=False).peak


def _ours(case: OpenCase) -> tuple[str, ...]:
    """Return the gate's own folders, which are not the case's memory even in /dev/shm."""
    return f"{case.side.root}/", f"{case.scratch.parent.parent}/"


def usage(
    operation: Operation,
    named: Sequence[str],
    inherited: int,
    length: int,
    ours: tuple[str, ...] = (),
) -> MemoryUsage:
    """Call the operation in a few windows, and return its peak and its least growth in a window.

    `named` are the files that it opened, and `ours` the folders whose files do not count.
    `inherited` is the bytes held before the case was set up. `length` makes the windows so many
    times as long.
    """
    readings, seconds = [_read(named, ours)], list[float]()
    growth = file_growth = math.inf
    while len(seconds) < WINDOWS and (growth > 0 or file_growth > 0):
        calls, spent, deadline = 0, 0.0, clock.monotonic() + length * WINDOW_SECONDS
        while calls < length or (calls < WINDOW_CALLS and clock.monotonic() < deadline):
            spent += operation.time(operation.burst) * operation.burst
            calls += operation.burst
        seconds.append(spent / calls)
        readings.append(_read(named, ours))
        old, new = readings[-2:]
        pages = new.pages - old.pages if new.pages - old.pages > COARSE * calls else 0
        heap = new.heap - old.heap - OUR_OWN if is_alone() else 0
        growth = min(growth, max(0, pages, heap) / calls)
        file_growth = min(file_growth, max(0, new.files - old.files) / calls)
    # Only the first window counts, since a case that grows has had more of them.
    peak = max(reading.peak for reading in readings[:2])
    if operation.size and operation.prepare:
        operation.prepare()
    size = operation.size() if operation.size else 0
    return MemoryUsage(peak, inherited, growth, readings[1].files, file_growth, seconds[0], size)


def _read(named: Iterable[str], ours: tuple[str, ...], at_rest: bool = True) -> _Reading:
    """Read the memory of this process and its workers, by default once they have come to rest.

    Mapped files are left out, and so are pages that a worker shares with its parent. So the figure
    does not depend on what else runs, as PSS would. Shared memory counts if it is open, mapped or
    among the files in `named`, unless it lies in one of the folders `ours`.
    """
    if at_rest:
        sys._clear_type_cache()  # it keeps up to 4,096 names alive, and so grows like a leak
        gc.collect()
        _wait_until_idle()
    own = ProcessMemory()
    held, below_peak, mapped = own.anonymous, own.below_peak, own.shared
    most_files = 0
    shared_files = [Path(name) for name in named if _is_in_memory(name, ours)]
    for process in family.members():
        with contextlib.suppress(psutil.Error, OSError, KeyError):  # it has ended
            links = {link: _target(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
            in_memory = [link for link in links if _is_in_memory(links[link], ours)]
            shared_files += in_memory
            most_files = max(most_files, len(links) - len(in_memory))
            if process.pid != os.getpid():
                worker = ProcessMemory(process)
                held += worker.private_dirty
                below_peak += worker.below_peak
    if any(folder.startswith("/dev/shm/") for folder in ours):
        mapped -= own.mapped_from(ours)
    # Shared memory may be open and not mapped, or mapped and no longer open.
    held += max(_bytes_in(shared_files), mapped)
    books = psutil.heap_info()
    heap = books.heap_used + books.mmap_used + SMALL_OBJECT * sys.getallocatedblocks()
    return _Reading(held + below_peak, held, heap, most_files)


def _bytes_in(files: Iterable[Path]) -> int:
    """Return the room that these files take. One that is listed twice counts once."""
    blocks = {}
    for path in files:
        with contextlib.suppress(OSError):
            status = path.stat()
            blocks[status.st_ino] = status.st_blocks
    return DISK_BLOCK * sum(blocks.values())


def _is_in_memory(file: str, ours: tuple[str, ...]) -> bool:
    """Tell whether a file is shared memory, and lies outside the folders `ours`."""
    return file.startswith(("/dev/shm/", "/memfd:")) and not file.startswith(ours)


def _target(link: Path) -> str:
    """Return where a link in /proc leads, or the empty string if its file has been closed."""
    with contextlib.suppress(OSError):
        return os.readlink(link)
    return ""


def _wait_until_idle() -> None:
    """Wait until workers and threads have prefetched all that they will, or for some seconds."""
    quiet, deadline = 0, clock.monotonic() + LONGEST_WAIT
    while quiet < QUIET_POLLS and not is_alone() and clock.monotonic() < deadline:
        quiet = quiet + 1 if _busy_threads() == 1 else 0  # the one is ours
        clock.sleep(POLL_SECONDS)


def _busy_threads() -> int:
    """Count the threads of this process and its descendants that run or wait for the disk."""
    states = []
    for process in family.members():
        with contextlib.suppress(OSError):
            for file in Path(f"/proc/{process.pid}/task").glob("*/stat"):
                states.append(file.read_text().rpartition(")")[2].split()[0])
    return sum(state in "RD" for state in states)
