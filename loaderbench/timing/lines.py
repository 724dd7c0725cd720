"""Sampling which line each loading thread is at, and whether it computes or waits there."""

import ctypes
import os
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import takewhile
from time import perf_counter_ns
from typing import NamedTuple

from loaderbench.loaders.introspection import is_users
from loaderbench.stages import Open, StagePath, Tracer
from loaderbench.timing import guard
from loaderbench.timing.helpers import OUR_THREADS, helper_of
from loaderbench.timing.stacks import Stack, stack_of

Place = tuple[str, int, str]  # file, line and function

# A thread that holds the GIL is asked for it after this time. With Python's 5 ms, nearly every
# sample would fall on the next line that lets go of it.
_SWITCH_INTERVAL = 1e-5
_AMONG_THREADS = 1e-4  # which would otherwise spend their time on switching
_FIRST_PAUSE, _LONGEST_PAUSE = 0.004, 0.1  # seconds between samples, which grow with the run
_SAMPLES_A_BATCH = 4  # more tell little, and each delays the loading thread
# Frames outside these are the trainer's, which a forked worker has too.
_ENTRIES = {f"loaderbench.timing.{name}" for name in ("timer", "watch.run", "iterators", "workers")}


class Sample(NamedTuple):
    path: StagePath
    place: Place | None
    ns: float  # that it stands for
    asleep: bool | None  # None where the system does not tell
    queued: float  # of the thread's recent time awake, the share in line for a core


class Sampler:
    """A thread that adds a Sample to the log of each batch that is being made."""

    def __init__(
        self,
        tracer: Tracer,
        ticks: int = 0,
        on_tick: Callable[[float], None] | None = None,
        in_worker: bool = False,
    ) -> None:
        """`on_tick` is given the ns that each tick stands for.

        In a worker, time outside any stage is sampled too.
        """
        self.ticks = ticks
        self.fetch_seconds = 0.0  # of the latest batch
        self.least_pause = 0.0  # seconds, where a training loop is followed throughout
        self.packages: set[str] = set()  # installed ones that count as the user's
        self._tracer, self._on_tick, self._in_worker = tracer, on_tick, in_worker
        self._files: dict[int, ThreadFiles] = {}
        self._stopped, self._interval = threading.Event(), sys.getswitchinterval()
        self._woken = threading.Event()
        self._thread = threading.Thread(
            target=guard.attempt, args=(guard.SAMPLES, self._run), name=OUR_THREADS, daemon=True
        )
        guard.attempt(guard.SAMPLES, self._thread.start)

    def stop(self) -> None:
        self._stopped.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join()
        for files in self._files.values():
            files.close()

    def wake(self) -> None:
        """Loading begins. In a worker, the thread rests whenever none is under way."""
        self._woken.set()

    def _run(self) -> None:
        if sys.platform == "linux":  # or the switch interval lasts 50 µs longer
            ctypes.CDLL(None).prctl(29, 1, 0, 0, 0)  # PR_SET_TIMERSLACK
        sys.setswitchinterval(_SWITCH_INTERVAL)
        try:
            for ns in self._ticks():
                self._sample(ns)
        finally:
            sys.setswitchinterval(self._interval)

    def _ticks(self) -> Iterator[float]:
        """Pause, and give the ns that the next sample stands for.

        The pauses are random, so that samples keep no rhythm with the batches. Where the thread
        rests, only exponential ones give the start of a batch its share. Where it follows a
        training loop throughout, more even ones tell as much with half the samples.
        """
        chance = random.Random()
        is_even = self._on_tick is not None and not self._in_worker
        previous = perf_counter_ns()
        while True:
            mean = _FIRST_PAUSE * (1 + self.ticks / 200) * (2 if is_even else 1)
            if is_even:
                mean = max(mean, self.least_pause)
            else:
                mean = max(mean, self.fetch_seconds / _SAMPLES_A_BATCH)
            mean = min(mean, _LONGEST_PAUSE)
            pause = mean * (chance.uniform(0.5, 1.5) if is_even else chance.expovariate(1))
            start = perf_counter_ns()
            if self._stopped.wait(pause):
                return
            end = perf_counter_ns()
            # A call that never lets go of the GIL has held this sample up, and gets that time.
            yield end - previous if is_even else max(0, end - start - pause * 1e9) + mean * 1e9
            previous = end

    def _sample(self, ns: float) -> None:
        sys.setswitchinterval(_AMONG_THREADS if self._threads()[1:] else _SWITCH_INTERVAL)
        self._woken.clear()
        # The stacks come first: their threads move on while this one works.
        found = list(self._look()) if self._in_worker or self._may_load() else []
        if self._on_tick:
            self._on_tick(ns)
        for thread, key, path, place in found:
            if thread and thread not in self._files:
                self._files[thread] = ThreadFiles(thread)
            state = self._files[thread].read() if thread and place else (None, 0)
            with self._tracer.lock:
                self._tracer.log(key).facts.append(Sample(path, place, ns, *state))
        self.ticks += 1
        if self._in_worker and not (found or self._threads()[1:] or self._stopped.is_set()):
            self._woken.wait(1)

    def _may_load(self) -> bool:
        threads = self._threads()
        return len(threads) > 1 or any(opened[-1][1][:1] != ("step",) for _, opened in threads)

    def _threads(self) -> list[tuple[int, list[Open]]]:
        return list(self._tracer.threads.values())

    def _look(self) -> Iterator[tuple[int | None, Hashable, StagePath, Place | None]]:
        """For each thread that loads: who does the work, and in which batch, stage and line."""
        threads = self._tracer.threads
        # A copy first, or a thread that starts meanwhile would be taken for one that has ended.
        for ident in set(threads) - {thread.ident for thread in threading.enumerate()}:
            threads.pop(ident, None)
        for thread in self._files.keys() - {thread for thread, _ in self._threads()}:
            self._files.pop(thread).close()
        for ident, (thread, opened) in list(threads.items()):
            _, path, key, _ = opened[-1]
            if path[:1] == ("step",) or not (path or self._in_worker):
                continue
            stack = _inside_loading(stack_of(ident))
            if path in ((), ("wait",)):
                if place := self._place(stack, least=2):
                    yield thread, key, ("unexplained",), place
            elif path[-1] == "sampler":  # its own line, and not that of the dataset which it reads
                yield thread, key, path, self._place(stack[::-1])
            elif helper := helper_of(stack):
                yield helper.thread, key, path, self._place(stack + helper.stack)
            else:
                yield thread, key, path, self._place(stack)

    def _place(self, stack: Stack, least: int = 1) -> Place | None:
        """The innermost line of the user's (3), or else of the dataset's package (2), or of any."""
        best, rank = None, least - 1
        for frame in reversed(stack):
            own = 3 if is_users(frame.file) else 2 if frame.package in self.packages else 1
            if own > rank and not frame.is_ours:
                best, rank = (frame.file, frame.line, frame.function), own
        return best


def _inside_loading(stack: Stack) -> Stack:
    inner = takewhile(
        lambda frame: frame.module not in _ENTRIES and frame.function != "_worker_loop",
        reversed(stack),
    )
    return tuple(inner)[::-1]


class ThreadFiles:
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
