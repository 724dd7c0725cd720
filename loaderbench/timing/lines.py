"""Sampling which line each loading thread is at, and whether it computes or waits there."""

import random
import sys
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from loaderbench import clock
from loaderbench.loaders.introspection import is_users
from loaderbench.stages import Open, StagePath, Tracer
from loaderbench.timing import guard
from loaderbench.timing.calls import Function
from loaderbench.timing.helpers import helper_of
from loaderbench.timing.stacks import Frame, Stack, stack_of

Place = tuple[str, int, str]  # file, line and function

# Seconds after which a thread that holds the GIL is asked for it. With Python's 5 ms, nearly every
# sample would fall on the next line that lets go of it.
_SWITCH_INTERVAL = 1e-5
_SWITCH_AMONG_THREADS = 1e-4  # seconds. Several threads would else spend their time on switching

# Each sample delays the thread that it looks at, so the pauses grow as samples add up.
_FIRST_PAUSE = 0.004  # seconds, so that a run of a tenth of a second has enough to name a line
_LONGEST_PAUSE = 0.1  # seconds, at which a sample costs a thread some tenths of a percent
_TICKS_TO_DOUBLE = 200  # ticks, each so many of which add the first pause once more
_SAMPLES_A_BATCH = 2  # samples of each of the first batches. More tell little
_SAMPLES_TO_DOUBLE = 8  # samples of loading that do the same, as the first few name the slow line
_BACK_OFF = 1.5  # times the pause, after a sample that found the consumer waiting for its workers
_REST = 1  # seconds for which an idle worker's sampler rests, unless a batch begins

# Loading begins within these modules. Frames outside are the trainer's, which a fork has too.
_ENTRIES = {f"loaderbench.timing.{one}" for one in ("consumer", "recorder", "iterators", "workers")}


class LineSample(NamedTuple):
    """What one sample found a loading thread doing."""

    path: StagePath
    place: Place | None
    ns: float  # that it stands for
    asleep: bool | None  # None where the system does not tell
    queued: float  # of the thread's recent time awake, the share in line for a core
    within: frozenset[Function] = frozenset()  # the user's functions and `__getitem__`s under way


class _Loading(NamedTuple):
    """Where a loading thread was found."""

    thread: int | None  # the system's id of the one that does the work, if it is in this process
    key: Hashable  # of its batch
    path: StagePath
    place: Place | None
    stack: Stack = ()


class Sampler:
    """Adds a LineSample to the log of each batch that is being made, from a thread of its own."""

    def __init__(
        self,
        tracer: Tracer,
        ticks: int = 0,
        on_tick: Callable[[float], None] | None = None,
        in_worker: bool = False,
    ) -> None:
        """Start sampling, as slowly as after so many `ticks`.

        `on_tick` is given the ns that each tick stands for. In a worker, time outside any stage
        is sampled too.
        """
        self.ticks = ticks
        self.fetch_seconds = 0.0  # of the latest batch
        self.least_pause = 0.0  # seconds, where a training loop is followed throughout
        self.packages: set[str] = set()  # installed ones that count as the user's
        self._tracer, self._on_tick, self._in_worker = tracer, on_tick, in_worker
        self._follows_loop = on_tick is not None and not in_worker
        self._states: dict[int, clock.ThreadState] = {}
        self._samples = 0  # that found a thread loading
        self._idle_pause = 0.0  # seconds, while the consumer only waits for its workers
        self._is_resting = self._was_woken = False
        self._pauses = self._sample_between_pauses(sys.getswitchinterval())
        self._ticker = clock.Ticker(partial(guard.attempt, guard.SAMPLES, next, self._pauses))
        guard.attempt(guard.SAMPLES, self._ticker.start)

    def stop(self) -> None:
        self._ticker.stop()
        self._pauses.close()
        for state in self._states.values():
            state.close()

    def wake(self) -> None:
        """Hear that a batch begins. In a worker, the sampler rests whenever none is under way."""
        self._was_woken = True
        if self._is_resting:
            self._ticker.wake()

    def _sample_between_pauses(self, usual_interval: float) -> Generator[float, None, None]:
        """Yield the seconds of each pause, and take a sample after it.

        The pauses are random, so that samples keep no rhythm with the batches. Where the sampler
        rests, only exponential ones give the start of a batch its share. Where it follows a
        training loop throughout, more even ones tell as much with half the samples.
        """
        ended = clock.now_ns()
        chance = random.Random(ended)
        sys.setswitchinterval(_SWITCH_INTERVAL)
        try:
            while True:
                mean = self._mean_pause()
                factor = chance.uniform(0.5, 1.5) if self._follows_loop else chance.expovariate(1)
                previous, began = ended, clock.now_ns()
                yield mean * factor
                ended = clock.now_ns()
                # A call that never lets go of the GIL has held this sample up, and gets that time.
                delay = max(0, ended - began - mean * factor * 1e9)
                self._was_woken = False
                is_busy = self._sample(
                    ended - previous if self._follows_loop else mean * 1e9 + delay
                )
                self._is_resting = self._in_worker and not is_busy
                if self._is_resting and not self._was_woken:
                    yield _REST
                self._is_resting = False
        finally:
            sys.setswitchinterval(usual_interval)

    def _mean_pause(self) -> float:
        """Return the seconds that the next pause has on average."""
        by_age = _FIRST_PAUSE * (1 + self.ticks / _TICKS_TO_DOUBLE)
        if self._follows_loop:
            return min(_LONGEST_PAUSE, max(2 * by_age, self.least_pause))
        at_first = max(_FIRST_PAUSE, self.fetch_seconds / _SAMPLES_A_BATCH)
        by_samples = at_first * (1 + self._samples / _SAMPLES_TO_DOUBLE)
        return min(_LONGEST_PAUSE, max(by_age, by_samples, self._idle_pause))

    def _sample(self, ns: float) -> bool:
        """Take a sample that stands for so many ns. Return whether any thread may be loading."""
        has_threads = len(self._tracer.threads) > 1
        sys.setswitchinterval(_SWITCH_AMONG_THREADS if has_threads else _SWITCH_INTERVAL)
        # The stacks come first: their threads move on while this one works.
        may_load = self._in_worker or self._may_load()
        found = list(self._loading_threads()) if may_load else []
        if self._on_tick:
            self._on_tick(ns)
        for thread, key, path, place, stack in found:
            if thread and thread not in self._states:
                self._states[thread] = clock.ThreadState(thread)
            asleep, queued = self._states[thread].read() if thread and place else (None, 0)
            sample = LineSample(path, place, ns, asleep, queued, _cacheable_in(stack))
            with self._tracer.lock:
                self._tracer.log(key).facts.append(sample)
        if found:
            self._samples, self._idle_pause = self._samples + 1, 0
        elif may_load and not (self._in_worker or has_threads):
            self._idle_pause = _BACK_OFF * self._mean_pause()
        self.ticks += 1
        return bool(found) or has_threads

    def _may_load(self) -> bool:
        """Return False if the only thread is in its step, which saves reading its stack."""
        threads = self._threads()
        return len(threads) > 1 or any(opened[-1][1][:1] != ("step",) for _, opened in threads)

    def _threads(self) -> list[tuple[int, list[Open]]]:
        """List the system's id and the open stages of each thread that has used a timer."""
        return list(self._tracer.threads.values())

    def _forget_ended_threads(self) -> None:
        threads = self._tracer.threads
        # A copy first, or a thread that starts meanwhile would be taken for one that has ended.
        for ident in set(threads) - {thread.ident for thread in threading.enumerate()}:
            threads.pop(ident, None)
        for thread in self._states.keys() - {thread for thread, _ in self._threads()}:
            self._states.pop(thread).close()

    def _loading_threads(self) -> Iterator[_Loading]:
        """Yield the batch, the stage and the line of each thread that is loading now."""
        self._forget_ended_threads()
        for ident, (thread, opened) in list(self._tracer.threads.items()):
            _, path, key, _ = opened[-1]
            if path[:1] == ("step",) or not (path or self._in_worker):
                continue
            stack = _inside_loading(stack_of(ident))
            if path in ((), ("wait",)):  # outside any stage, only the user's code is of interest
                if place := self._place([frame for frame in stack if self._closeness(frame)]):
                    yield _Loading(thread, key, ("unexplained",), place)
            elif path[-1] == "sampler":  # its own line, and not that of the dataset which it reads
                yield _Loading(thread, key, path, self._place(stack[::-1]))
            elif helper := helper_of(stack):
                yield _Loading(helper.thread, key, path, self._place(stack + helper.stack), stack)
            else:
                yield _Loading(thread, key, path, self._place(stack), stack)

    def _place(self, stack: Sequence[Frame]) -> Place | None:
        """Return the innermost line of the user's, or else of the dataset's package, or of any."""
        frames = [frame for frame in reversed(stack) if not frame.is_ours]
        best = max(frames, key=self._closeness, default=None)
        return (best.file, best.line, best.function) if best else None

    def _closeness(self, frame: Frame) -> int:
        """Return 2 for a frame of the user's, 1 for one of the dataset's package, and else 0."""
        return 2 if is_users(frame.file) else int(frame.package in self.packages)


def _cacheable_in(stack: Stack) -> frozenset[Function]:
    """Return the functions of a stack that a report may advise to cache."""
    named = (one for one in stack if is_users(one.file) or one.function.endswith("__getitem__"))
    return frozenset((frame.file, frame.function) for frame in named)


def _inside_loading(stack: Stack) -> Stack:
    """Return the frames below the innermost call of ours that asked for a batch."""
    inner = takewhile(
        lambda frame: frame.module not in _ENTRIES and frame.function != "_worker_loop",
        reversed(stack),
    )
    return tuple(inner)[::-1]
