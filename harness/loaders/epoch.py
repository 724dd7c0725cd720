"""One pass of the threaded loader: it draws indices, keeps batches ready, and ends its threads."""

import math
import weakref
from collections import deque
from functools import partial
from itertools import chain
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from harness.loaders.fetching import Fetcher, Job
from harness.loaders.pool import GRACE, ThreadPool
from harness.stages import for_batch

if TYPE_CHECKING:
    from harness.loaders.threaded import ThreadedDataLoader

_TINY_ITEM = 50e-6  # seconds; below this, passing the GIL between threads costs more than it gains
_TINY_BATCH = 1e-3  # seconds; below this, so does handing a batch from one thread to another

_Order = tuple[int, list[Any], int]  # a batch's number, its indices, and how many are padding


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch raises a RuntimeError here, so this is one too."""


class Epoch:
    """An iterator of batches. `padded` counts the padding in the latest."""

    def __init__(self, loader: "ThreadedDataLoader") -> None:
        self.padded = 0
        self._loader = loader
        batched = loader.batch_sampler is not None
        self._pin = loader.pin_memory and torch.cuda.is_available()
        self._fetcher = Fetcher(
            loader.dataset, loader.dataset_factory, loader.collate_fn, batched, self._pin
        )
        groups = iter(loader.batch_sampler) if batched else ([i] for i in iter(loader.sampler))
        # torch draws its workers' seed here. Without the same draw, our shuffle would differ.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        pad_to = loader.batch_size if loader.pad_last else 0
        self._orders: Any = map(partial(_order, pad_to or 0), enumerate(groups))
        self._pending: deque[tuple[_Order, Job]] = deque()
        self._pool: ThreadPool | None = None
        self._item_seconds: float | None = None
        self._batch_size = 1
        # The consumer cannot time itself out, and has no dataset instance of its own.
        self._may_inline = not loader.timeout and loader.dataset_factory is None
        self._prefetch()

    def __iter__(self) -> "Epoch":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            if not self._pending:
                self._prefetch()
            order = self._pending[0][0] if self._pending else next(self._orders, None)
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
            self._orders = chain([order for order, _ in self._pending], self._orders)
            self._pending.clear()
        self._fetcher.buffers.clear()

    def _wait(self) -> Any:
        (number, indices, _), job = self._pending[0]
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
        earlier = latest if self._item_seconds is None else self._item_seconds
        self._item_seconds = 0.75 * earlier + 0.25 * latest

    def _prefetch(self) -> None:
        """Draw indices on the consumer's thread, so that a seed fixes the order."""
        cost = math.inf if self._item_seconds is None else self._item_seconds
        tiny = cost < _TINY_ITEM
        if tiny and self._may_inline and cost * self._batch_size < _TINY_BATCH:
            return
        while len(self._pending) < self._depth() and (order := next(self._orders, None)):
            number, indices, _ = order
            self._batch_size = max(len(indices), 1)
            whole = tiny or self._fetcher.in_bulk or not indices
            job, pool = Job(self._fetcher, number, indices, whole), self._pool or self._start_pool()
            self._pending.append((order, job))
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
        device = torch.cuda.current_device() if self._pin else None
        self._pool = pool = ThreadPool(self._loader.num_workers, device)
        self._stop_when_dropped = weakref.finalize(self, pool.stop)  # at exit, too
        pool.start()
        return pool


def _order(pad_to: int, numbered: tuple[int, Any]) -> _Order:
    number, indices = numbered[0], list(numbered[1])
    padded = max(pad_to - len(indices), 0)
    return number, indices + indices[:1] * padded, padded
