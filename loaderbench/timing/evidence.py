"""What a worker notes of itself, beside its times, so that the usual faults can be recognized."""

import heapq
import os
import random
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from operator import sub
from typing import Any, NamedTuple

import numpy as np

from loaderbench import clock, system
from loaderbench.batches import digest, leaf_digests
from loaderbench.loaders.generators import Generators, differ, is_generator, state_of
from loaderbench.loaders.introspection import datasets_in
from loaderbench.memory import ProcessMemory

SLOW_ITEM = 10_000_000  # ns; a quicker one is never named
_FEWEST_ITEMS, _MOST_ITEMS, _DIGEST_SECONDS = 8, 200, 0.01  # of a stream, that are compared


class Fetched(NamedTuple):
    """One batch. Times are in ns."""

    items: int | None
    usual: float | None  # for an item
    slowest: list[tuple[str, int]]  # indices, and their times


class Streamed(NamedTuple):
    """Some of the first items of a worker's stream."""

    worker: int
    digests: list[list[str]]
    knows_itself: bool  # the dataset asked which worker it is in, or was told


class Drawn(NamedTuple):
    """A random generator that a worker keeps drawing from."""

    worker: int
    kind: str
    state: str


class Vitals(NamedTuple):
    """A worker after so many batches."""

    pid: int
    batches: int
    memory: int  # private bytes
    cores: set[int]
    threads: int  # that compute
    age: float
    running: float  # seconds on a core
    queued: float  # seconds in line for one


def fetched(
    indices: Any, items: int | None, stamps: list[int], disturbed: bool, queued: float
) -> Fetched:
    """`stamps` are the times before each item, and after the last.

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
        worst = heapq.nlargest(8, range(len(times)), times.__getitem__)
        slowest = [(str(indices[at])[:40], times[at]) for at in worst if times[at] > least]
    some = sorted(times[:: 1 + len(times) // 64])
    return Fetched(items, some[(len(some) - 1) // 2], slowest)


class RepeatCheck:
    """In one of several workers: its first items and random draws, to compare with the others'."""

    def __init__(self, info: Any, collate: Any, was_told: bool) -> None:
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
        digests = []
        for item in items[: _MOST_ITEMS - self._items]:
            if self._items >= _FEWEST_ITEMS and self._seconds > _DIGEST_SECONDS:
                break
            start = clock.now()
            digests.append(leaf_digests(item))
            self._items, self._seconds = (
                self._items + 1,
                self._seconds + clock.now() - start,
            )
        return [Streamed(self._worker, digests, self._asked)] if digests else []

    def of_draws(self) -> list[Drawn]:
        """A generator that moves only in the first batch shuffles, rightly alike in all workers."""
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
    """What a new seed changes and a few draws do not. A seed for each item is no fault."""
    if isinstance(generator, np.random.Generator):
        return None
    if isinstance(generator, np.random.RandomState):
        return state_of(generator)["state"].get("key")
    if isinstance(generator, random.Random):
        return generator.getstate()[1][:-1]
    return generator.initial_seed()


class VitalsCheck:
    """In a worker: readings at ever longer intervals, as each takes some milliseconds."""

    def __init__(self) -> None:
        self.batches, self._due, self._began = 0, 1, clock.monotonic()
        self._thread = threading.get_native_id()
        self._start = system.scheduled(self._thread)

    def read(self) -> list[Vitals]:
        batches = self.batches
        if batches >= self._due:
            self._due = batches + 1 + batches // 2
            with suppress(OSError, KeyError):  # not Linux
                running, queued = map(sub, system.scheduled(self._thread), self._start)
                cores, age = system.allowed_cores(self._thread), clock.monotonic() - self._began
                memory, threads = (
                    ProcessMemory().private_anonymous,
                    self._computing(running + queued),
                )
                return [Vitals(os.getpid(), batches, memory, cores, threads, age, running, queued)]
        return []

    def _computing(self, own: float) -> int:
        """The worker's thread, and those of pools in compiled libraries that do a share."""
        native = set(map(int, os.listdir("/proc/self/task")))
        native -= {thread.native_id for thread in threading.enumerate()}
        return 1 + sum(sum(system.scheduled(each)) > max(0.01, own / 10) for each in native)
