"""The work of one call, counted without the clock."""

import contextlib
import gc
import math
import os
import sys
import threading
import tracemalloc
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from loaderbench import clock
from loaderbench.operation import Operation

LONGEST_CALL = 3  # seconds, for one to be counted. That makes pure Python many times as slow
MOST_INSTRUCTIONS = 50_000  # of one function. Temporaries are sought no further, as it is slow
SMALL = 2048  # bytes. A smaller rise between two instructions may be of our own making


@dataclass(frozen=True)
class Work:
    """What one call does, in figures that do not depend on the machine's speed."""

    allocated: float  # bytes, by Python and NumPy
    read: float  # bytes, not counting mapped files
    calls: float


def work(
    operation: Operation, checkout: str, by_instruction: bool = True, most_calls: float = math.inf
) -> Work | None:
    """Count the mean work of one burst of calls.

    It is None if workers or threads take part, if a call is too slow, or beyond `most_calls` of
    functions. Allocation is the sum of the rises of the peak, which is read at each call and return
    in the checkout's code, and `by_instruction` after each of its operators too. Of a program that
    it runs, only the bytes read are counted.
    """
    forks, began = list[bool](), clock.process_time()
    os.register_at_fork(before=lambda: forks.append(True))
    if is_alone():
        operation.time(operation.burst)  # the first calls do more
    if forks or not is_alone() or clock.process_time() - began > LONGEST_CALL * operation.burst:
        return None
    counter, read, tracing = _Counter(checkout, most_calls), 0, sys.gettrace()
    gc.disable()
    for _ in range(operation.burst):
        if operation.prepare:
            operation.prepare()
        before, counter.level = bytes_read(), 0
        tracemalloc.start()
        sys.settrace(counter.on_frame if by_instruction else tracing)
        sys.setprofile(counter.on_call)
        try:
            operation.call()
        finally:
            sys.setprofile(None)
            sys.settrace(tracing)
            counter.add_rise()
            tracemalloc.stop()
        read += bytes_read(less_this_read=True) - before
    gc.enable()
    if counter.calls > most_calls:
        return None
    return Work(*(total / operation.burst for total in (counter.allocated, read, counter.calls)))


class _Counter:
    """Counts calls and allocated bytes, as the hooks of Python's profiler and tracer."""

    def __init__(self, checkout: str, most_calls: float) -> None:
        self._checkout, self._most_calls = checkout, most_calls
        self.allocated = self.calls = self.level = 0
        self._instructions: Counter[int] = Counter()  # by the id of their function's code

    def add_rise(self, least: int = 0) -> None:
        """Add how far the peak has risen since the last reading, if by at least `least` bytes.

        What was freed in the meantime still shows in the peak.
        """
        now, peak = tracemalloc.get_traced_memory()
        if least == 0 or peak - self.level >= least:
            self.allocated += max(0, peak - self.level)
            self.level = now
            tracemalloc.reset_peak()
        elif self.level - now >= least:  # what takes its place will count
            self.level = now
            tracemalloc.reset_peak()

    def on_call(self, frame: FrameType, event: str, _: object) -> None:
        """Count a call, and read the allocations at each call and return in the checkout."""
        if event == "call" or event == "c_call":
            self.calls += 1
            if self.calls > self._most_calls:  # the rest of the call runs at its usual speed
                sys.setprofile(None)
                sys.settrace(None)
                tracemalloc.stop()
        if frame.f_code.co_filename.startswith(self._checkout):
            self.add_rise()

    def on_frame(self, frame: FrameType, *_: object) -> Any:
        """Return a tracer that reads the allocations after each instruction of this frame."""
        code = frame.f_code
        if not code.co_filename.startswith(self._checkout):
            return None
        key = id(code)
        if self._instructions[key] > MOST_INSTRUCTIONS:
            return None

        def on_instruction(frame: FrameType, *_: object) -> Any:
            self.add_rise(SMALL)
            self._instructions[key] += 1
            if self._instructions[key] > MOST_INSTRUCTIONS:
                frame.f_trace_opcodes = False
            return on_instruction

        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return on_instruction


def bytes_read(less_this_read: bool = False) -> int:
    """Return the bytes that this process has read so far, or 0 if the system does not say.

    Asking reads some bytes too, which are included unless `less_this_read` is set.
    """
    with contextlib.suppress(OSError):  # some sandboxes have no I/O counters
        text = Path("/proc/self/io").read_bytes()  # with the children that have ended
        return int(text.split()[1]) + (0 if less_this_read else len(text))
    return 0


def is_alone() -> bool:
    """Tell whether this process has no other thread and no child."""
    return threading.active_count() == 1 and not psutil.Process().children()
