"""What a worker notes of itself, beside its times, so that the usual faults can be recognized."""

import heapq
import os
import random
import sys
import threading
from collections.abc import Sequence
from operator import sub
from typing import Any, NamedTuple

import numpy as np

from loaderbench import clock, system
from loaderbench.batches import digest, leaf_digests
from loaderbench.loaders.generators import Generators, differ, is_generator, state_of
from loaderbench.loaders.introspection import datasets_in
from loaderbench.memory import ProcessMemory

SLOW_ITEM = 10_000_000  # ns. A quicker item is never named, as any may be held up so long
_MOST_SLOW = 8  # items of a batch that are named; a warning shows fewer
_INDEX_LENGTH = 40  # characters of an index that are kept, since it may be any object
_TIMES_SORTED = 64  # items of a batch, about, from which its median is taken at little cost

# The first items of a worker's stream are compared with the other workers'.
_FEWEST_ITEMS = 8  # items, twice as many as must be equal for a warning
MOST_ITEMS = 200  # items, which bounds the memory
_DIGEST_SECONDS = 0.01  # seconds of hashing, after which no more than the fewest are taken

_LEAST_GROWTH = 20e6  # bytes of one worker. Less may be the allocator settling
_BATCHES_HELD = 3  # batches that a healthy worker may hold at once, while it makes and sends them
RISES = 3  # between readings of a worker's memory, which tell growth from a single step
_LONGEST_GAP = 8  # times the batches so far, by which memory is read again though it is steady
_LEAST_COMPUTING = 0.01  # seconds for which a pool's thread has run, so that it did not only start
_LEAST_SHARE = 0.1  # of the worker's own time, for a pool's thread to count as sharing the work


class Fetched(NamedTuple):
    """What a fetcher noted of the items of one batch. Times are in ns."""

    items: int | None
    usual: float | None  # for an item
    slowest: list[tuple[str, int]]  # indices, and their times


class Streamed(NamedTuple):
    """Digests of some of the first items of a worker's stream, one for each leaf."""

    worker: int
    digests: list[list[str]]
    knows_itself: bool  # the dataset asked which worker it is in, or was told


class Drawn(NamedTuple):
    """A random generator that a worker keeps drawing from."""

    worker: int
    kind: str
    state: str


class Vitals(NamedTuple):
    """The memory, cores and threads of a worker, after so many batches."""

    pid: int
    batches: int
    memory: int | None  # private bytes, if they were read this time
    cores: set[int]
    threads: int  # that compute
    age: float  # seconds
    running: float  # seconds on a core
    queued: float  # seconds in line for one


def fetched(
    indices: Any, items: int | None, stamps: list[int], disturbed: bool, queued: float
) -> Fetched:
    """Sum up a batch's items from `stamps`, the times before each item and after the last.

    No item of a `disturbed` batch is named as slow, as the delay may not have been its own. Nor is
    one that may have spent half of its time in line for a core. `queued` is this thread's seconds
    in that line before the batch.
    """
    times = list(map(sub, stamps[1:], stamps))
    if not times:
        return Fetched(items, None, [])
    slowest = []
    if max(times) > SLOW_ITEM and not disturbed:
        waited = system.scheduled(threading.get_native_id())[1] - queued
        least = max(SLOW_ITEM, 2e9 * waited)
        worst = heapq.nlargest(_MOST_SLOW, range(len(times)), times.__getitem__)
        slowest = [
            (str(indices[at])[:_INDEX_LENGTH], times[at]) for at in worst if times[at] > least
        ]
    some = sorted(times[:: 1 + len(times) // _TIMES_SORTED])
    return Fetched(items, some[(len(some) - 1) // 2], slowest)


class RepeatCheck:
    """Notes a worker's first items and random draws, to compare with other workers'."""

    def __init__(self, info: Any, collate: Any, was_told: bool) -> None:
        """`info` is torch's WorkerInfo. A worker_init_fn `was_told` the worker's number.

        `info` is given a subclass, which notes whether the dataset reads the worker's id.
        """
        self._worker, self._asked = info.id, was_told
        self._batches, self._items, self._seconds = 0, 0, 0.0
        modules = [sys.modules.get(type(part).__module__) for part in datasets_in(info.dataset)]
        shared = [held for module in modules for held in getattr(module, "__dict__", {}).values()]
        self._generators = Generators(info.dataset, collate, *filter(is_generator, shared))
        self._states = [self._generators.get()]
        check = self

        class Noting(type(info)):  # type: ignore[misc]
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                check._asked |= name == "id"
                return super().__getattribute__(name)

        Noting.__name__ = Noting.__qualname__ = type(info).__name__
        object.__setattr__(info, "__class__", Noting)

    def of_items(self, items: Sequence[Any]) -> list[Streamed]:
        """Return the digests of a stream's next items, until there are enough."""
        digests = []
        for item in items[: MOST_ITEMS - self._items]:
            if self._items >= _FEWEST_ITEMS and self._seconds > _DIGEST_SECONDS:
                break
            start = clock.now()
            digests.append(leaf_digests(item))
            self._items += 1
            self._seconds += clock.now() - start
        return [Streamed(self._worker, digests, self._asked)] if digests else []

    def of_draws(self) -> list[Drawn]:
        """Call it after each batch. After the second, return the generators still in use.

        A generator that moves only in the first batch shuffles, rightly alike in all workers.
        """
        self._batches += 1
        if self._batches == 1:
            self._states.append(self._generators.get())
        if self._batches != 2:
            return []
        return [
            Drawn(self._worker, _name(generator), digest((start, _seed_of(generator))))
            for generator, start, later in zip(self._generators.each, *self._states, strict=True)
            if differ(later, state_of(generator))
        ]


def _name(generator: Any) -> str:
    return f"{type(generator).__module__.partition('.')[0]} {type(generator).__name__}"


def _seed_of(generator: Any) -> Any:
    """Return the part of a generator's state that a new seed changes and a few draws do not.

    By this, a dataset that seeds it anew for each item is not taken for a faulty one.
    """
    if isinstance(generator, np.random.Generator):
        return None
    if isinstance(generator, np.random.RandomState):
        return state_of(generator)["state"].get("key")
    if isinstance(generator, random.Random):
        return generator.getstate()[1][:-1]
    return generator.initial_seed()


def least_growth(batch_bytes: float) -> float:
    """Return the bytes that a worker must gain before it is said to grow."""
    return _LEAST_GROWTH + _BATCHES_HELD * batch_bytes


class VitalsCheck:
    """Reads a worker's Vitals from within it, at ever longer intervals.

    Reading its memory stops the worker for milliseconds. So that is done only as often as it takes
    to see growth that is worth a warning.
    """

    def __init__(self) -> None:
        self.batches = 0  # that the worker has made
        self.batch_bytes = 0  # of the first
        self._due = 1  # batches
        self._memory_due = 2.0  # batches. The first is left out, since it may open files
        self._latest_memory: tuple[int, int] | None = None  # the batches, and the bytes
        self._began, self._thread = clock.monotonic(), threading.get_native_id()
        self._start = system.scheduled(self._thread)

    def read(self) -> list[Vitals]:
        """Return one reading if it is due and this is Linux, and else none."""
        batches = self.batches
        if batches < self._due:
            return []
        self._due = batches + 1 + batches // 2
        try:
            running, queued = map(sub, system.scheduled(self._thread), self._start)
            vitals = Vitals(
                pid=os.getpid(),
                batches=batches,
                memory=self._read_memory(batches) if batches >= self._memory_due else None,
                cores=system.allowed_cores(self._thread),
                threads=self._computing_threads(running + queued),
                age=clock.monotonic() - self._began,
                running=running,
                queued=queued,
            )
        except (OSError, KeyError):
            return []
        return [vitals]

    def _read_memory(self, batches: int) -> int:
        """Read the private bytes, and plan the next reading for when they will have risen."""
        memory = ProcessMemory().private_anonymous
        if self._latest_memory:
            earlier_batches, earlier_memory = self._latest_memory
            gain_a_batch = max(1, (memory - earlier_memory) / (batches - earlier_batches))
            one_rise = least_growth(self.batch_bytes) / RISES
            self._memory_due = min(batches + one_rise / gain_a_batch, _LONGEST_GAP * batches)
        self._latest_memory = batches, memory
        return memory

    def _computing_threads(self, own_seconds: float) -> int:
        """Count the worker's thread, and those of compiled libraries' pools that do a share."""
        native = set(map(int, os.listdir("/proc/self/task")))
        native -= set(map(clock.native_id, threading.enumerate()))
        least = max(_LEAST_COMPUTING, _LEAST_SHARE * own_seconds)
        return 1 + sum(sum(system.scheduled(thread)) > least for thread in native)
