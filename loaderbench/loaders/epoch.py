"""One pass of the threaded loader: it draws indices, keeps batches ready, and ends its threads."""

import math
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

import torch

from loaderbench.loaders import LoaderError
from loaderbench.loaders.fetching import Fetcher, Job, Order
from loaderbench.loaders.pool import GRACE, ThreadPool
from loaderbench.stages import claim

_TINY_ITEM = 50e-6  # seconds; below this, passing the GIL between threads costs more than it gains
_TINY_BATCH = 1e-3  # seconds; below this, so does handing a batch from one thread to another
_GIL_WORK = 2  # seconds of the threads' work, after which it is known whether they run at once


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch raises a RuntimeError here, so this is one too."""


class LoaderWarning(UserWarning):
    """Of something in the dataset that its author would want to change."""


class EpochSettings(Protocol):
    """What an epoch needs of its loader."""

    dataset: Any
    batch_sampler: Any
    generator: torch.Generator | None
    num_workers: int
    prefetch_factor: int | None
    timeout: float
    in_order: bool
    persistent_workers: bool
    dataset_factory: Callable[[], Any] | None
    _has_started: bool
    _told_of_gil: bool

    @property
    def _index_sampler(self) -> Any: ...

    def __len__(self) -> int: ...


class Epoch(Iterator[Any]):
    """An iterator of batches.

    It draws from the sampler and the generator just when torch's iterator would, with as many
    workers. So one seed gives torch's order, and leaves the generators as torch does.
    """

    def __init__(self, loader: EpochSettings) -> None:
        self._loader, self._fetcher = loader, Fetcher(loader)
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._pool: ThreadPool | None = None
        self._threads, self._prefetch_factor = loader.num_workers, loader.prefetch_factor or 2
        self._timeout = loader.timeout if 0 < loader.timeout < threading.TIMEOUT_MAX else None
        # The consumer cannot time itself out or let a batch pass, and has no dataset of its own.
        self._may_inline = loader.in_order and not (self._timeout or loader.dataset_factory)
        self._item_seconds = 0 if self._fetcher.gathers else math.inf  # until one is timed
        self._batch_size = 1
        self._work = self._waited = 0.0  # seconds, of all threads and of the consumer

        self._index_sampler, self._rcvd_idx = loader._index_sampler, 0  # as torch names them
        if not (loader.persistent_workers and loader._has_started):
            iter(self._index_sampler)
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        loader._has_started = True
        self._orders = _orders(iter(self._index_sampler), loader.batch_sampler is not None)
        self._drawn = deque(islice(self._orders, self._prefetch_factor * self._threads))
        self._pending: deque[Job] = deque()  # these were drawn before all of `_drawn`

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if os.getpid() != self._pid:
            raise LoaderError(
                "this iterator was made before the process forked, and its threads stayed behind. "
                "Loop over the loader anew in this process."
            )
        with self._lock:
            if not (self._pending or self._drawn):
                self.close()
                raise StopIteration
            try:
                self._prefetch()
                return self._wait() if self._pending else self._load_here()
            except BaseException as error:
                # A traceback keeps this iterator alive, so the threads cannot wait for it to go.
                self._pause(0 if isinstance(error, LoaderTimeout) else GRACE)
                if isinstance(error, StopIteration):  # it would pass for the end of the epoch
                    raise RuntimeError("the dataset or collate_fn raised StopIteration") from error
                raise

    def close(self) -> None:
        """End the epoch and its threads now. Dropping the iterator does the same."""
        if os.getpid() == self._pid:
            with self._lock:
                self._pause(GRACE)
                self._drawn.clear()

    def _pause(self, grace: float) -> None:
        """End the threads. As with torch, a consumer that catches an error can go on."""
        if self._pool:
            self._stop_when_dropped.detach()
            self._pool.stop(grace)
            self._pool = None
        while self._pending:
            self._drawn.appendleft(self._pending.pop().order)
        self._fetcher.buffers.clear()

    def _advance(self, order: Order) -> None:
        """The consumer gets this batch or its error, and another is drawn in its place."""
        self._rcvd_idx = order.number + 1
        self._drawn.extend(islice(self._orders, 1))

    def _wait(self) -> Any:
        start = perf_counter()
        if not self._loader.in_order:
            self._put_a_ready_one_first()
        self._wait_for(self._pending[0].done)
        self._waited += perf_counter() - start
        job = self._pending.popleft()
        self._advance(job.order)
        if job.error:
            raise job.error
        claim((self._fetcher.key, job.order.number))
        self._learn(job.seconds, job.order)
        self._work += job.seconds
        if self._work > _GIL_WORK:
            self._judge_the_gil()
        self._prefetch()
        if not self._pending:
            self._pause(GRACE)
        return job.batch

    def _wait_for(self, done: threading.Event) -> None:
        if not done.wait(self._timeout):
            order = self._pending[0].order
            raise LoaderTimeout(
                f"the loader timed out after {self._timeout} seconds on batch {order.number} "
                f"(indices {order.indices}). Look for a stuck read, or raise `timeout`."
            )

    def _put_a_ready_one_first(self) -> None:
        while not (ready := [job for job in self._pending if job.done.is_set()]):
            self._wait_for(self._fetcher.progress)
            self._fetcher.progress.clear()
        self._pending.remove(ready[0])
        self._pending.appendleft(ready[0])

    def _load_here(self) -> Any:
        """On the consumer's thread, for batches that are quicker to make than to hand over."""
        order = self._drawn.popleft()
        self._advance(order)
        start = perf_counter()
        batch = self._fetcher.batchify(self._fetcher.fetch(order.indices))
        self._learn(perf_counter() - start, order)
        return batch

    def _learn(self, seconds: float, order: Order) -> None:
        self._batch_size = max(len(order.indices), 1)
        latest = seconds / self._batch_size
        # Smoothed, so that one odd batch does not change the way we load.
        earlier = latest if math.isinf(self._item_seconds) else self._item_seconds
        self._item_seconds = 0.75 * earlier + 0.25 * latest

    def _judge_the_gil(self) -> None:
        work, self._work = self._work, -math.inf  # once an epoch
        if self._loader._told_of_gil or self._item_seconds < _TINY_ITEM or not self._pool:
            return
        if self._threads > 1 and holds_gil(work, self._waited, *self._pool.clocks()):
            self._loader._told_of_gil = True
            warnings.warn(
                f"With ThreadedDataLoader, {type(self._loader.dataset).__name__} runs on one core, "
                "because it holds the GIL. harness.DataLoader with workers would be quicker.",
                LoaderWarning,
                stacklevel=4,
            )

    def _prefetch(self) -> None:
        tiny = self._item_seconds < _TINY_ITEM
        if tiny and self._may_inline and self._item_seconds * self._batch_size < _TINY_BATCH:
            return
        while self._drawn and len(self._pending) < self._depth():
            order = self._drawn.popleft()
            self._batch_size = max(len(order.indices), 1)
            whole = tiny or self._is_whole or not order.indices
            job, pool = Job(self._fetcher, order, whole), self._pool or self._start_pool()
            self._pending.append(job)
            if not whole:
                for position in range(len(order.indices)):
                    pool.submit(partial(job.load_one, position))
            elif tiny and self._loader.in_order:
                pool.submit(job.load_all_in_turn)
            else:
                pool.submit(job.load_all)

    @property
    def _is_whole(self) -> bool:
        """Whether one thread makes a whole batch, and not each thread some of its items."""
        return self._fetcher.in_bulk or not self._loader.in_order

    def _depth(self) -> int:
        """`prefetch_factor` times as many batches as it takes to give each thread a task."""
        tasks = 1 if self._is_whole else self._batch_size
        return self._prefetch_factor * math.ceil(self._threads / tasks)

    def _start_pool(self) -> ThreadPool:
        device = torch.cuda.current_device() if self._fetcher.pin else None
        self._pool = pool = ThreadPool(self._threads, device)
        self._stop_when_dropped = weakref.finalize(self, pool.stop)  # at exit, too
        pool.start()
        pool.clocks()
        return pool


def holds_gil(work: float, waited: float, elapsed: float, running: float, queued: float) -> bool:
    """Threads that wait for nothing when alone, yet stand still together, wait for the GIL."""
    busy = running + queued
    return waited > elapsed / 4 and 0.7 < busy / elapsed < 1.25 and busy < 0.65 * work


def _orders(sampler: Iterator[Any], batched: bool) -> Iterator[Order]:
    for number, drawn in enumerate(sampler):
        yield Order(number, list(drawn) if batched else [drawn])
