"""Memory: the bytes and the files that a case uses, and how they grow with each call."""

import contextlib
import gc
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderbench.counts import is_alone
from loaderbench.gate.instruments import reach
from loaderbench.gate.worker.case import OpenCase
from loaderbench.operation import Operation

WINDOWS = 3  # growth counts only if it goes on in each
WINDOW_SECONDS, WINDOW_CALLS = 0.1, 100
OUR_OWN = 8192  # bytes by which a window may grow from reading it
COARSE = 1e6  # bytes a call. Pages come and go, so less than this is seen only in the heap's books
SMALL_OBJECT = 64  # bytes, about


@dataclass(frozen=True)
class MemoryUsage:
    peak: int  # bytes, with workers and shared memory
    inherited: int  # of those, what the process began with: the third-party packages
    growth: float  # bytes with each call
    files: int  # open at once, in one process
    file_growth: float  # with each call
    seconds: float  # a call, roughly. It only steers the budget
    size: int = 0  # bytes of the object that a `mem_` benchmark makes


class _Reading(NamedTuple):
    peak: int
    pages: int  # bytes held now
    heap: int  # bytes in use, in this process alone
    files: int  # the most that one process has open


def held() -> int:
    return _read((), (), at_rest=False).pages


def measure(case: OpenCase, operation: Operation, inherited: int, length: int) -> MemoryUsage:
    return usage(operation, reach.read(case.scratch).files, inherited, length, _ours(case))


def now(case: OpenCase) -> tuple[int, int]:
    """The peak so far, and the files that are open, with no wait for workers to come to rest."""
    with reach.paused():
        reading = _read(reach.read(case.scratch).files, _ours(case), at_rest=False)
    return reading.peak, reading.files


def _ours(case: OpenCase) -> tuple[str, ...]:
    """Our own files are no memory of the case's, even if TMPDIR lies in /dev/shm."""
    return f"{case.side.root}/", f"{case.scratch.parent.parent}/"


def usage(
    operation: Operation,
    named: Sequence[str],
    inherited: int,
    length: int,
    ours: tuple[str, ...] = (),
) -> MemoryUsage:
    """`named` are the files that it opened. `length` makes the windows so many times as long."""
    readings, seconds = [_read(named, ours)], list[float]()
    growth = file_growth = math.inf
    while len(seconds) < WINDOWS and (growth > 0 or file_growth > 0):
        calls, spent, deadline = 0, 0.0, time.monotonic() + length * WINDOW_SECONDS
        while calls < length or (calls < WINDOW_CALLS and time.monotonic() < deadline):
            spent += operation.time(operation.burst) * operation.burst
            calls += operation.burst
        seconds.append(spent / calls)
        readings.append(_read(named, ours))
        old, new = readings[-2:]
        pages = new.pages - old.pages if new.pages - old.pages > COARSE * calls else 0
        heap = new.heap - old.heap - OUR_OWN if is_alone() else 0
        growth = min(growth, max(0, pages, heap) / calls)
        file_growth = min(file_growth, max(0, new.files - old.files) / calls)
    peak = max(reading.peak for reading in readings[:2])  # as many calls, however it goes on
    if operation.size and operation.prepare:
        operation.prepare()
    size = operation.size() if operation.size else 0
    return MemoryUsage(peak, inherited, growth, readings[1].files, file_growth, seconds[0], size)


def _read(named: Iterable[str], ours: tuple[str, ...], at_rest: bool = True) -> _Reading:
    """Mapped files are left out, and so are pages that a worker shares with its parent.

    So the figure does not depend on what else runs, as PSS would.
    """
    if at_rest:
        sys._clear_type_cache()  # it keeps up to 4,096 names alive, and so grows like a leak
        gc.collect()
        _wait_until_idle()
    own = _kilobytes(os.getpid(), "status")
    pages, let_go, files = own["RssAnon"], own["VmHWM"] - own["VmRSS"], 0
    shared = [Path(name) for name in named if _is_in_memory(name, ours)]
    for process in _family():
        with contextlib.suppress(OSError, KeyError):  # it has ended
            links = {link: _target(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()}
            in_memory = [link for link in links if _is_in_memory(links[link], ours)]
            shared += in_memory
            files = max(files, len(links) - len(in_memory))
            if process.pid != os.getpid():
                worker = _kilobytes(process.pid, "status")
                pages += _kilobytes(process.pid, "smaps_rollup")["Private_Dirty"]
                let_go += worker["VmHWM"] - worker["VmRSS"]
    blocks = {}
    for path in shared:
        with contextlib.suppress(OSError):
            blocks[path.stat().st_ino] = path.stat().st_blocks
    mapped = 1024 * own["RssShmem"]
    if any(folder.startswith("/dev/shm/") for folder in ours):
        mapped -= sum(
            one.rss for one in psutil.Process().memory_maps() if one.path.startswith(ours)
        )
    total = 1024 * pages + max(512 * sum(blocks.values()), mapped)
    books = psutil.heap_info()
    heap = books.heap_used + books.mmap_used + SMALL_OBJECT * sys.getallocatedblocks()
    return _Reading(total + 1024 * let_go, total, heap, files)


def _is_in_memory(file: str, ours: tuple[str, ...]) -> bool:
    return file.startswith(("/dev/shm/", "/memfd:")) and not file.startswith(ours)


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _target(link: Path) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(link)
    return ""


def _kilobytes(pid: int, file: str) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[-1] == "kB"}


def _wait_until_idle() -> None:
    """Until workers and threads have prefetched all that they will, or for some seconds."""
    quiet, deadline = 0, time.monotonic() + 5
    while quiet < 3 and not is_alone() and time.monotonic() < deadline:
        states = []
        for process in _family():
            with contextlib.suppress(OSError):
                for file in Path(f"/proc/{process.pid}/task").glob("*/stat"):
                    states.append(file.read_text().rpartition(")")[2].split()[0])
        quiet = quiet + 1 if sum(state in "RD" for state in states) == 1 else 0  # we run
        time.sleep(0.005)
