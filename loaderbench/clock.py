"""The one place where time is read and samples are taken, so that a test can make both up.

Import the module and call `clock.now()`. A name that is imported from here would keep the real
clock. The functions are the standard library's own, so a reading costs nothing extra.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

now = time.perf_counter  # seconds, for measuring
now_ns = time.perf_counter_ns
monotonic = time.monotonic  # seconds, for deadlines
date = time.time  # seconds since 1970
thread_time = time.thread_time  # seconds for which this thread has had a core
thread_time_ns = time.thread_time_ns
process_time = time.process_time  # the same, for all threads of this process
MONOTONIC_ID = getattr(time, "CLOCK_MONOTONIC", None)  # for the C library. Windows has none
sleep = time.sleep
frames = sys._current_frames  # the innermost frame of each thread, by its `threading.get_ident()`

OUR_THREADS = "loaderbench"  # the name of every thread that only observes
_PR_SET_TIMERSLACK = 29  # an option of Linux's prctl


class Ticker:
    """A thread that calls `tick` again and again.

    Each call returns the seconds to pause before the next, or None to end.
    """

    def __init__(self, tick: Callable[[], float | None]) -> None:
        self._tick, self._is_stopped = tick, False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, name=OUR_THREADS, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Cut the present pause short."""
        self._woken.set()

    def stop(self) -> None:
        """End the thread, and wait for a call that is under way."""
        self._is_stopped = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        if sys.platform == "linux":  # which lets every wait, also one for the GIL, run 50 µs over
            ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, 1, 0, 0, 0)
        while not self._is_stopped and (pause := self._tick()) is not None:
            if self._woken.wait(pause):
                self._woken.clear()


def native_id(thread: threading.Thread) -> int:
    """Return the system's id of a thread, or 0 if it has none.

    After a plain `os.fork`, Python keeps the parent's id for the child's main thread.
    """
    if sys.platform == "linux" and thread is threading.main_thread():
        return os.getpid()
    return thread.native_id or 0


class ThreadState:
    """Reads from Linux whether a thread sleeps, and how long it has stood in line for a core.

    The files stay open, since each system call makes the reader wait for the GIL again.
    """

    def __init__(self, native_id: int) -> None:
        self._files: list[int] = []
        self._running = self._queued = 0  # ns in all, at the latest reading
        self._queued_share = 0.0
        with suppress(OSError):
            for name in "stat", "schedstat":
                self._files.append(os.open(f"/proc/self/task/{native_id}/{name}", os.O_RDONLY))
        self.read()

    def read(self) -> tuple[bool | None, float]:
        """Return whether it is asleep (None if unknown), and the share that it stood in line.

        The share is of its time awake since the reading before.
        """
        asleep = None
        with suppress(OSError, IndexError, ValueError):
            # Reading lets go of the GIL, so a thread that only waited for it is running again.
            after_the_name = os.pread(self._files[0], 64, 0).rpartition(b")")[2]
            asleep = not after_the_name.startswith(b" R")
            running, queued, _ = map(int, os.pread(self._files[1], 64, 0).split())
            if awake := running + queued - self._running - self._queued:
                self._queued_share = (queued - self._queued) / awake
            self._running, self._queued = running, queued
        return asleep, self._queued_share

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
