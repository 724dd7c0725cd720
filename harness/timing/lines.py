"""Sampling which line each loading thread is at, and whether it computes or waits there."""

import ctypes
import gc
import os
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, methodcaller
from time import perf_counter_ns
from types import CodeType
from typing import Any, NamedTuple

from harness.loaders.introspection import is_users
from harness.stages import Open, StagePath, Tracer

Place = tuple[str, int, str]  # file, line and function

# A thread that holds the GIL is asked for it after this time. With Python's 5 ms, nearly every
# sample would fall on the next line that lets go of it.
_SWITCH_INTERVAL = 1e-5
_AMONG_THREADS = 1e-4  # which would otherwise spend their time on switching
_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.1  # seconds between samples, which grow with the run
_SAMPLES_A_BATCH = 4  # more tell little, and each delays the loading thread
_HERE = os.path.dirname(__file__)
# Frames outside these are the trainer's, which a forked worker has too.
_ENTRIES = {
    os.path.join(_HERE, f"{name}.py") for name in ("timer", "watch", "iterators", "workers")
}
_OURS = os.path.dirname(_HERE) + os.sep


class Sample(NamedTuple):
    path: StagePath
    place: Place | None
    ns: float  # that it stands for
    asleep: bool | None  # None where the system does not tell
    queued: float  # of the thread's recent time awake, the share in line for a core


class Sampler:
    """A thread that adds a Sample to the log of each batch that is being made."""

    def __init__(
        self, tracer: Tracer, ticks: int = 0, in_worker: Callable[[], None] | None = None
    ) -> None:
        """`in_worker` is called at every tick. A worker's time outside any stage is sampled too."""
        self.ticks = ticks
        self.fetch_seconds = 0.0  # of the latest batch
        self.packages: set[str] = set()  # installed ones that count as the user's
        self.wrappers: set[CodeType] = set()  # code that passes batches on to the training loop
        self._tracer, self._in_worker = tracer, in_worker
        self._files: dict[int, _ThreadFiles] = {}
        self._stopped, self._interval = threading.Event(), sys.getswitchinterval()
        self._woken, self._rests = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="loaderbench", daemon=True)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()
        self._thread.join()
        sys.setswitchinterval(self._interval)
        for files in self._files.values():
            files.close()

    def wake(self) -> None:
        """Loading begins. From the first call on, the thread rests whenever none is under way."""
        self._rests = True
        self._woken.set()

    def _run(self) -> None:
        draw = random.Random().expovariate  # so that samples keep no rhythm with the batches
        if sys.platform == "linux":  # or that interval lasts 50 µs longer
            ctypes.CDLL(None).prctl(29, 1, 0, 0, 0)  # PR_SET_TIMERSLACK
        stepping = False  # then samples are rarer, and each stands for more
        while True:
            mean = _FIRST_PAUSE * (1 + self.ticks / 200 + 3 * stepping)
            mean = min(_LONGEST_PAUSE, max(mean, self.fetch_seconds / _SAMPLES_A_BATCH))
            pause, start = draw(1 / mean), perf_counter_ns()
            if self._stopped.wait(pause):
                return
            # A call that never lets go of the GIL has held this sample up, and gets that time.
            ns = max(0, perf_counter_ns() - start - pause * 1e9) + mean * 1e9
            sys.setswitchinterval(_AMONG_THREADS if self._threads()[1:] else _SWITCH_INTERVAL)
            self._woken.clear()
            found = list(self._look())
            for thread, key, path, place in found:
                if thread not in self._files:
                    self._files[thread] = _ThreadFiles(thread)
                state = self._files[thread].read() if place else (None, 0)
                with self._tracer.lock:
                    self._tracer.log(key).facts.append(Sample(path, place, ns, *state))
            stepping = [path for _, _, path, _ in found] == [("step",)]
            self.ticks += 1
            if self._in_worker:
                self._in_worker()
            loading = any(opened[-1][1][:1] == ("wait",) for _, opened in self._threads())
            idle = not (found or loading or self._threads()[1:] or self._stopped.is_set())
            if self._rests and idle:
                self._woken.wait(1)

    def _threads(self) -> list[tuple[int, list[Open]]]:
        return list(self._tracer.threads.values())

    def _look(self) -> Iterator[tuple[int, Hashable, StagePath, Place | None]]:
        threads = self._tracer.threads
        # A copy first, or a thread that starts meanwhile would be taken for one that has ended.
        for ident in set(threads) - {thread.ident for thread in threading.enumerate()}:
            threads.pop(ident, None)
        for ident, (thread, opened) in list(threads.items()):
            _, path, key, _ = opened[-1]
            if path[:1] == ("step",):
                if self.wrappers:
                    place = self._place(ident, "wrapper")
                    yield thread, key, ("wrapper",) if place else ("step",), place
            elif path not in ((), ("wait",)):
                yield thread, key, path, self._place(ident, "stage")
            elif (path or self._in_worker) and (place := self._place(ident, "gap")):
                yield thread, key, ("unexplained",), place
        for thread in self._files.keys() - {thread for thread, _ in self._threads()}:
            self._files.pop(thread).close()

    def _place(self, ident: int, within: str) -> Place | None:
        """The innermost line of the user's, or else of the dataset's package, or else of any."""
        best, rank, wrapped = None, 1 if within == "gap" else 0, None
        for code, line, names in _stack(ident):
            if code.co_filename in _ENTRIES or code.co_name == "_worker_loop":
                break
            package = str(names.get("__name__")).partition(".")[0]
            own = 3 if is_users(code.co_filename) else 2 if package in self.packages else 1
            if own > rank and not code.co_filename.startswith(_OURS):
                name = getattr(code, "co_qualname", code.co_name)
                best, rank = (code.co_filename, line or 0, name), own
            if code in self.wrappers:
                wrapped = best
        return wrapped if within == "wrapper" else best


def _stack(ident: int) -> list[tuple[CodeType, int | None, dict[str, Any]]]:
    """The code, line and globals of each of a thread's frames, innermost first.

    Before Python 3.12, a garbage collection while another thread's frames are read can deadlock
    or crash. So the collector is off meanwhile, and all of it is one call with no bytecode in it:
    no other thread moves on, and none forks with the collector off.
    """
    call = methodcaller("__call__")
    innermost = map(methodcaller("get", ident), map(call, [sys._current_frames]))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    read: Any = partial(list, map(attrgetter("f_code", "f_lineno", "f_globals"), frames))
    return list(map(call, [gc.disable, read, gc.enable if gc.isenabled() else gc.disable]))[1]


class _ThreadFiles:
    """What Linux says of a thread. The files stay open: each call costs the thread the GIL."""

    def __init__(self, thread: int) -> None:
        self._open: list[int] = []
        self._clocks, self._queued = [0, 0], 0.0
        with suppress(OSError):
            for name in "stat", "schedstat":
                self._open.append(os.open(f"/proc/self/task/{thread}/{name}", os.O_RDONLY))
        self.read()

    def read(self) -> tuple[bool | None, float]:
        asleep = None
        with suppress(OSError, IndexError):
            # Reading lets go of the GIL, so a thread that only waited for it is running again.
            asleep = os.pread(self._open[0], 64, 0).rpartition(b")")[2][1:2] != b"R"
            before, self._clocks = self._clocks, [*map(int, os.pread(self._open[1], 64, 0).split())]
            running, queued = self._clocks[0] - before[0], self._clocks[1] - before[1]
            self._queued = queued / (running + queued) if running + queued else self._queued
        return asleep, self._queued

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())
