"""Turning a list of indices into a batch, on one thread or on several."""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.utils.data import Subset, default_collate

from harness.batches import pinned
from harness.loaders.buffers import Assembly, Buffers
from harness.stages import for_batch, stage


class Fetcher:
    """What the threads of one epoch share. It refers to no iterator, so that one can be dropped."""

    def __init__(
        self,
        dataset: Any,
        factory: Callable[[], Any] | None,
        collate_fn: Callable[[Any], Any],
        batched: bool,
        pin: bool,
    ) -> None:
        self._dataset, self._factory, self._own = dataset, factory, threading.local()
        self._collate_fn, self._batched, self._pin = collate_fn, batched, pin
        self.in_bulk = batched and _reads_in_bulk(dataset)
        self.in_place = batched and not self.in_bulk and collate_fn is default_collate
        self.buffers = Buffers(pin)
        self.turn = threading.Lock()

    def fetch(self, indices: list[Any]) -> Any:
        items: list[Any] = []
        with stage("fetch"):
            dataset = self._dataset if self._factory is None else self._own_dataset(self._factory)
            try:
                if self.in_bulk:
                    return dataset.__getitems__(indices)
                for index in indices:
                    items.append(dataset[index])
            except Exception as error:
                where = f"indices {indices}" if self.in_bulk else f"index {indices[len(items)]}"
                _annotate(error, f"while loading the dataset's {where}")
                raise
        return items

    def _own_dataset(self, factory: Callable[[], Any]) -> Any:
        if not hasattr(self._own, "dataset"):
            self._own.dataset = factory()
        return self._own.dataset

    def batchify(self, items: Any, assembly: Assembly | None = None) -> Any:
        with stage("batchify"):
            collate = assembly.finish if assembly else self._collate_fn
            batch = collate(items if self._batched else items[0])
        if not self._pin:
            return batch
        with stage("pin"):
            return pinned(batch)


class Job:
    """One batch in the making. Once `done` is set, it has its `batch` or its `error`."""

    def __init__(self, fetcher: Fetcher, number: int, indices: list[Any], whole: bool) -> None:
        self.indices, self.done = indices, threading.Event()
        self.batch: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0  # of work, over all threads
        self._fetcher, self._number = fetcher, number
        self._lock = threading.Lock()
        self._left = len(indices)
        self._items: list[Any] = [None] * len(indices)
        self._errors: dict[int, BaseException] = {}
        in_place = fetcher.in_place and not whole
        self._assembly = Assembly(fetcher.buffers, len(indices)) if in_place else None

    def load_all(self) -> None:
        self._finish(lambda: self._fetcher.fetch(self.indices))

    def load_all_in_turn(self) -> None:
        """For tiny items, over which two threads would only fight for the GIL."""
        with self._fetcher.turn:
            self.load_all()

    def load_one(self, position: int) -> None:
        start = perf_counter()
        try:
            with for_batch(self._number):
                (item,) = self._fetcher.fetch([self.indices[position]])
                if self._assembly:
                    with stage("batchify"):
                        item = self._assembly.place(position, item)
            self._items[position] = item
        except BaseException as error:
            self._errors[position] = error
        with self._lock:
            self.seconds += perf_counter() - start
            self._left -= 1
            last = self._left == 0
        if last:
            self._finish(self._gathered)

    def _gathered(self) -> list[Any]:
        if self._errors:
            raise self._errors[min(self._errors)]  # the one that a plain loop would meet
        return self._items

    def _finish(self, items: Callable[[], Any]) -> None:
        start = perf_counter()
        try:
            with for_batch(self._number):
                self.batch = self._fetcher.batchify(items(), self._assembly)
        except BaseException as error:
            self.error = error
        self._items, self._assembly = [], None
        self.seconds += perf_counter() - start
        self.done.set()


def _reads_in_bulk(dataset: Any) -> bool:
    # A Subset always has `__getitems__`, and only passes the call on.
    while getattr(type(dataset), "__getitems__", None) is getattr(Subset, "__getitems__", False):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _annotate(error: Exception, where: str) -> None:
    """In the message where that is plain text; else in a note, as with a KeyError's key."""
    plain = type(error).__str__ is BaseException.__str__
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        error.add_note(where)
