"""Finding out whether threads can share a dataset, by experiment and not by luck.

The first items are loaded one by one, under watch. Some are then loaded again by two threads that
take turns at every line, which is the worst that threads can do to each other.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import compress
from queue import SimpleQueue
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import system
from harness.batches import leaf_digests
from harness.loaders.generators import Generators, differ, hooks

SEEDS = (
    "seeds or restores a random generator that all threads share",
    "Draw the random parameters once for each item, or make a generator within the item",
)
SHARES = (
    "gives other data when two items load at once: it may fill one buffer, or seek in one file",
    "Pass dataset_factory, so that each thread has a dataset of its own",
)
ITEMS, SECONDS = 8, 0.25  # watched at most, if they come so quickly
CHEAP = 0.02  # seconds; items that come within them are all loaded again, and else only two
ROUNDS = 8  # in which a difference must come again, as a coin that we cannot seed might cause it
_STATELESS = tuple(f"{package.__path__[0]}{os.sep}" for package in (np, torch))


class _Load(NamedTuple):
    index: Any
    start: list[Any]  # the generators' states
    end: list[Any]
    digests: list[str]  # of the item's leaves


class Check:
    """One thread runs `lead`, and a second one `follow`, while the consumer waits for `done`."""

    def __init__(
        self,
        load: Callable[[Any], Any],
        indices: Sequence[Any],
        generators: Generators,
        pair: bool,
        kept: bool,
    ) -> None:
        """Unless the items are `kept` for the first batches, the generators are put back."""
        self._kept = kept
        self._load, self._indices, self._generators = load, indices, generators
        self.done, self.loads = threading.Event(), 0
        self.hazard: tuple[str, str] | None = None  # its cause and remedy
        self.items: list[tuple[Any, Any]] = []  # after their indices, for the first batches
        self.computes = False  # an item hardly waits for anything
        self.cancelled, self._pair, self._patience = False, pair, 0.0
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def lead(self) -> None:
        before = self._generators.get()
        try:
            loads = self._one_by_one()
            after = self._generators.get()
            if self._generators.were_seeded or (loads and self._ends_alike(loads[0])):
                self.hazard = SEEDS
            elif any(map(self._disturb, loads[::2], loads[1::2])):
                self.hazard = SHARES
            if not self.cancelled:
                self._generators.set(after if self._kept and not self.hazard else before)
        finally:
            self.done.set()

    def cancel(self) -> None:
        self.cancelled = True
        self._calls.put(None)

    def follow(self) -> None:
        for call in iter(self._calls.get, None):
            call()

    def _outcome(self, index: Any) -> Any:
        self.loads += 1
        try:
            return None if self.cancelled else self._load(index)
        except BaseException as error:  # it comes again in its own batch
            return error

    def _one_by_one(self) -> list[_Load]:
        """Returns the loads to repeat, whose items all differ."""
        loads, began = list[_Load](), time.perf_counter()
        for index in self._indices:
            start, wall, cpu = self._generators.get(), time.perf_counter(), time.thread_time()
            if loads[1:] and wall - began > SECONDS:
                break
            _, before = system.scheduled(threading.get_native_id())
            with self._generators.watched():
                item = self._outcome(index)
            seconds, cpu = time.perf_counter() - wall, time.thread_time() - cpu
            queued = system.scheduled(threading.get_native_id())[1] - before
            self.computes |= cpu + queued > 0.8 * seconds
            self._patience = max(self._patience, 2 * seconds + 0.02)
            if not isinstance(item, BaseException):
                self.items.append((index, item))
                if not loads[1:] or wall - began < CHEAP:
                    load = _Load(index, start, self._generators.get(), leaf_digests(item))
                    if all(load.digests != other.digests for other in loads):
                        loads.append(load)
        return loads

    def _again(self, index: Any, states: list[Any]) -> Any:
        if not self.cancelled:
            self._generators.set(states)
        return self._outcome(index)

    def _ends_alike(self, load: _Load) -> bool:
        """Whether a generator ends where it did, from another start: then it was seeded."""
        for at, (start, end) in enumerate(zip(load.start, load.end, strict=True)):
            if differ(start, end):
                self._again(load.index, [*load.start[:at], end, *load.start[at + 1 :]])
                if not differ(self._generators.get()[at], end):
                    return True
        return False

    def _disturb(self, *loads: _Load) -> bool:
        """Whether a leaf is always the same when its item loads alone, and never beside another."""

        def same(side: int, item: Any) -> set[tuple[int, int]]:
            pairs = zip(loads[side].digests, leaf_digests(item), strict=False)
            return {(side, leaf) for leaf, (old, new) in enumerate(pairs) if old == new}

        suspects = {(side, n) for side in (0, 1) for n in range(len(loads[side].digests))}
        for _ in range(ROUNDS):
            first, second = self._together(loads)
            suspects -= same(0, first) | same(1, second)
            for side in {side for side, _ in suspects}:
                # On the same thread as before, since an item may depend on its worker.
                again = partial(self._again, loads[side].index, loads[side].start)
                steady = same(
                    side, self._result(self._hand_over(again)) if side and self._pair else again()
                )
                suspects = {leaf for leaf in suspects if leaf[0] != side or leaf in steady}
            if not suspects or self.cancelled:
                return False
        return True

    def _together(self, loads: Sequence[_Load]) -> list[Any]:
        if self.cancelled or not self._pair:
            # With one thread, the second item may still overwrite what the first returned.
            return [self._again(load.index, load.start) for load in loads]
        # Each turn swaps only the generators that these items draw from.
        moved = [any(differ(x.start[n], x.end[n]) for x in loads) for n in range(len(loads[0].end))]
        (drawn := Generators()).each = list(compress(self._generators.each, moved))
        turns = _Turns(drawn, [list(compress(x.start, moved)) for x in loads], self._patience)
        run = [partial(self._outcome, load.index) for load in loads]
        second = self._hand_over(partial(turns.take_part, 1, run[1]))
        return [turns.take_part(0, run[0]), self._result(second)]

    def _hand_over(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put(lambda: future.set_result(call()))
        return future

    def _result(self, future: Future[Any]) -> Any:
        while not (self.cancelled or wait([future], 0.1).done):
            pass
        return None if self.cancelled else future.result()


class _Turns:
    """Two threads, of which only one runs. Each has states of its own for the generators."""

    def __init__(self, generators: Generators, states: list[list[Any]], patience: float) -> None:
        self._generators, self._states = generators, states
        self._patience, self._stalls = patience, 0
        self._changed, self._turn = threading.Condition(), 0
        self._parked = {1}
        generators.set(states[0])

    def take_part(self, side: int, work: Callable[[], Any]) -> Any:
        seen = set()

        def hook(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_code.co_filename.startswith(_STATELESS):
                return None
            if event in ("line", "c_call") and (at := (frame.f_code, frame.f_lasti)) not in seen:
                seen.add(at)
                self._pass(side)
            return hook

        self._pass(side)
        with hooks(hook, hook):
            result = work()
        self._pass(side)
        with self._changed:
            self._give(1 - side)
        return result

    def _pass(self, side: int) -> None:
        with self._changed:
            if self._turn == side:
                if 1 - side not in self._parked or self._stalls > 3:
                    return
                self._give(1 - side)
            self._parked.add(side)
            if not self._changed.wait_for(lambda: self._turn == side, self._patience):
                self._stalls += 1  # the other waits for a lock that we hold
                self._give(side)

    def _give(self, side: int) -> None:
        if side != self._turn:
            self._states[self._turn] = self._generators.get()
            self._generators.set(self._states[side])
        self._turn = side
        self._parked.discard(side)
        self._changed.notify_all()
