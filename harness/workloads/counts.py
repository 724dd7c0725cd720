"""The work of one call, counted without the clock."""

import contextlib
import gc
import os
import sys
import threading
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from harness.workloads.operation import Operation

LONGEST_CALL = 3  # seconds, for one to be counted. That makes pure Python many times as slow


@dataclass(frozen=True)
class Work:
    allocated: float  # bytes, by Python and NumPy
    read: float  # bytes, not counting mapped files
    calls: float


def work(operation: Operation, checkout: str) -> Work | None:
    """The mean of one burst of calls, unless workers or threads take part.

    Of a program that it runs, only the bytes read are counted.
    """
    forks, began = list[bool](), time.process_time()
    os.register_at_fork(before=lambda: forks.append(True))
    if is_alone():
        operation.time(operation.burst)  # the first calls do more
    if forks or not is_alone() or time.process_time() - began > LONGEST_CALL * operation.burst:
        return None
    allocated = calls = level = read = 0

    def count(frame: FrameType, event: str, _: object) -> None:
        nonlocal allocated, calls, level
        if event == "call" or event == "c_call":
            calls += 1
        if frame.f_code.co_filename.startswith(checkout):
            now, peak = tracemalloc.get_traced_memory()
            allocated += max(0, peak - level)  # what is freed between two events still shows
            level = now
            tracemalloc.reset_peak()

    gc.disable()
    for _ in range(operation.burst):
        if operation.prepare:
            operation.prepare()
        before, level = _bytes_read(), 0
        tracemalloc.start()
        sys.setprofile(count)
        try:
            operation.call()
        finally:
            sys.setprofile(None)
            allocated += max(0, tracemalloc.get_traced_memory()[1] - level)
            tracemalloc.stop()
        read += _bytes_read(less_this_read=True) - before
    gc.enable()
    return Work(*(total / operation.burst for total in (allocated, read, calls)))


def _bytes_read(less_this_read: bool = False) -> int:
    with contextlib.suppress(OSError):  # some sandboxes have no I/O counters
        text = Path("/proc/self/io").read_bytes()  # with the children that have ended
        return int(text.split()[1]) + (0 if less_this_read else len(text))
    return 0


def is_alone() -> bool:
    return threading.active_count() == 1 and not psutil.Process().children()
