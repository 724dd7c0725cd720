"""One pass of the threaded loader: it draws indices, keeps batches ready, and ends its threads."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset, default_collate

from harness.batches import pinned
from harness.loaders.buffers import Assembly, Buffers
from harness.loaders.pool import GRACE, ThreadPool
from harness.stages import for_batch, stage

if TYPE_CHECKING:
    from harness.loaders.threaded import ThreadedDataLoader

_TINY_ITEM = 50e-6  # seconds; below this, passing the GIL between threads costs more than it gains
_TINY_BATCH = 1e-3  # seconds; below this, so does handing a batch from one thread to another

_Order = tuple[int, list[Any], int]  # a batch's number, its indices, and how many are padding


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch raises a RuntimeError here, so this is one too."""


class Epoch(Iterator[Any]):
    """An iterator of batches. `padded` counts the padding in the latest."""

    def __init__(self, loader: "ThreadedDataLoader") -> None:
        self.padded = 0
        self._loader, self._fetcher = loader, Fetcher(loader)
        batched = self._fetcher.batched
        groups = iter(loader.batch_sampler) if batched else ([i] for i in iter(loader.sampler))
        # torch draws its workers' seed here. Without the same draw, our shuffle would differ.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        pad_to = loader.batch_size if loader.pad_last else 0
        self._orders: Any = map(partial(_order, pad_to or 0), enumerate(groups))
        self._pending: deque[Job] = deque()
        self._pool: ThreadPool | None = None
        self._item_seconds = math.inf  # until a batch has been timed
        self._batch_size = 1
        # The consumer cannot time itself out, and has no dataset instance of its own.
        self._may_inline = not loader.timeout and loader.dataset_factory is None
        self._prefetch()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            if not self._pending:
                self._prefetch()
            order = self._pending[0].order if self._pending else next(self._orders, None)
            if order is not None:
                batch = self._wait() if self._pending else self._load_here(order)
                self.padded = self._loader.padded = order[2]
                return batch
        except BaseException as error:
            # A traceback keeps this iterator alive, so the threads cannot wait for it to go.
            self._pause(0 if isinstance(error, LoaderTimeout) else GRACE)
            if isinstance(error, StopIteration):  # it would pass for the end of the epoch
                raise RuntimeError("the dataset or collate_fn raised StopIteration") from error
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """End the epoch and its threads now. Dropping the iterator does the same."""
        self._pause(GRACE)
        self._orders = iter(())

    def _pause(self, grace: float) -> None:
        """End the threads. As with torch, a consumer that catches an error can go on."""
        if self._pool:
            self._stop_when_dropped.detach()
            self._pool.stop(grace)
            self._pool = None
        if self._pending:
            self._orders = chain([job.order for job in self._pending], self._orders)
            self._pending.clear()
        self._fetcher.buffers.clear()

    def _wait(self) -> Any:
        job = self._pending[0]
        number, indices, _ = job.order
        if not job.done.wait(self._loader.timeout or None):
            raise LoaderTimeout(
                f"the loader timed out after {self._loader.timeout} seconds on batch {number} "
                f"(indices {indices}). Look for a stuck read, or raise `timeout`."
            )
        self._pending.popleft()
        if job.error:
            raise job.error
        self._learn(job.seconds, len(indices))
        self._prefetch()
        if not self._pending:
            self._pause(GRACE)
        return job.batch

    def _load_here(self, order: _Order) -> Any:
        number, indices, _ = order
        start = perf_counter()
        with for_batch(number):
            batch = self._fetcher.batchify(self._fetcher.fetch(indices))
        self._learn(perf_counter() - start, len(indices))
        return batch

    def _learn(self, seconds: float, items: int) -> None:
        latest = seconds / max(items, 1)
        # Smoothed, so that one odd batch does not change the way we load.
        earlier = latest if math.isinf(self._item_seconds) else self._item_seconds
        self._item_seconds = 0.75 * earlier + 0.25 * latest

    def _prefetch(self) -> None:
        """Draw indices on the consumer's thread, so that a seed fixes the order."""
        tiny = self._item_seconds < _TINY_ITEM
        if tiny and self._may_inline and self._item_seconds * self._batch_size < _TINY_BATCH:
            return
        while len(self._pending) < self._depth() and (order := next(self._orders, None)):
            _, indices, _ = order
            self._batch_size = max(len(indices), 1)
            whole = tiny or self._fetcher.in_bulk or not indices
            job, pool = Job(self._fetcher, order, whole), self._pool or self._start_pool()
            self._pending.append(job)
            if whole:
                pool.submit(job.load_all_in_turn if tiny else job.load_all)
            else:
                for position in range(len(indices)):
                    pool.submit(partial(job.load_one, position))

    def _depth(self) -> int:
        """`prefetch_factor` times as many batches as it takes to give each thread a task."""
        tasks = 1 if self._fetcher.in_bulk else self._batch_size
        return self._loader.prefetch_factor * math.ceil(self._loader.num_workers / tasks)

    def _start_pool(self) -> ThreadPool:
        device = torch.cuda.current_device() if self._fetcher.pin else None
        self._pool = pool = ThreadPool(self._loader.num_workers, device)
        self._stop_when_dropped = weakref.finalize(self, pool.stop)  # at exit, too
        pool.start()
        return pool


def _order(pad_to: int, numbered: tuple[int, Any]) -> _Order:
    number, indices = numbered[0], list(numbered[1])
    padded = max(pad_to - len(indices), 0)
    return number, indices + indices[:1] * padded, padded


class Fetcher:
    """What the threads of one epoch share. It refers to no iterator, so that one can be dropped."""

    def __init__(self, loader: "ThreadedDataLoader") -> None:
        self._dataset, self._factory = loader.dataset, loader.dataset_factory
        self._collate_fn, self._own = loader.collate_fn, threading.local()
        self.batched = loader.batch_sampler is not None
        self.pin = loader.pin_memory and torch.cuda.is_available()
        self.in_bulk = self.batched and _reads_in_bulk(loader.dataset)
        self.in_place = self.batched and loader.collate_fn is default_collate
        self.buffers = Buffers(self.pin)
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
            batch = collate(items if self.batched else items[0])
        if not self.pin:
            return batch
        with stage("pin"):
            return pinned(batch)


class Job:
    """One batch in the making. Once `done` is set, it has its `batch` or its `error`."""

    def __init__(self, fetcher: Fetcher, order: _Order, whole: bool) -> None:
        self.order, self.done = order, threading.Event()
        self.batch: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0  # of work, over all threads
        self._fetcher, self._lock = fetcher, threading.Lock()
        self._number, self._indices, _ = order
        self._left = len(self._indices)
        self._items: list[Any] = [None] * self._left
        self._errors: dict[int, BaseException] = {}
        in_place = fetcher.in_place and not whole
        self._assembly = Assembly(fetcher.buffers, self._left) if in_place else None

    def load_all(self) -> None:
        self._finish(lambda: self._fetcher.fetch(self._indices))

    def load_all_in_turn(self) -> None:
        """For tiny items, over which two threads would only fight for the GIL."""
        with self._fetcher.turn:
            self.load_all()

    def load_one(self, position: int) -> None:
        start = perf_counter()
        try:
            with for_batch(self._number):
                (item,) = self._fetcher.fetch([self._indices[position]])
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
