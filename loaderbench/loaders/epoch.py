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
from typing import Any, Protocol

import torch

from loaderbench import clock
from loaderbench.loaders import LoaderError
from loaderbench.loaders.fetching import BatchJob, BatchOrder, Fetcher
from loaderbench.loaders.pool import GRACE, ThreadPool
from loaderbench.stages import claim

_TINY_ITEM = 50e-6  # seconds; below this, passing the GIL between threads costs more than it gains
_TINY_BATCH = 1e-3  # seconds; below this, so does handing a batch from one thread to another
_GIL_WORK = 2  # seconds of the threads' work, after which it is known whether they run at once
_SMOOTHING = 0.25  # the latest batch's weight in an item's time, so one odd batch changes nothing
_STARVED = 0.25  # of the elapsed time. A consumer that waits less would gain little from processes
_ONE_CORE = 0.7, 1.25  # cores. Threads that keep so many busy run one at a time
_MOSTLY_BLOCKED = 0.65  # of the threads' work. Busy for less, they spend the rest at a lock


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch raises a RuntimeError here, so this is one too."""


class LoaderWarning(UserWarning):
    """The dataset does something that its author would want to change."""


class EpochSettings(Protocol):
    """The attributes that an epoch reads from its loader."""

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
    """The threaded loader's iterator, which yields the batches of one epoch.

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
        self._pending: deque[BatchJob] = deque()  # these were drawn before all of `_drawn`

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

    def _advance(self, order: BatchOrder) -> None:
        """Count this batch as delivered, and draw the indices of another in its place."""
        self._rcvd_idx = order.number + 1
        self._drawn.extend(islice(self._orders, 1))

    def _wait(self) -> Any:
        """Return the next batch from the threads or raise its error, and start further ones."""
        start = clock.now()
        if not self._loader.in_order:
            self._put_a_ready_one_first()
        self._wait_for(self._pending[0].done)
        self._waited += clock.now() - start
        job = self._pending.popleft()
        self._advance(job.order)
        if job.error:
            raise job.error
        claim((self._fetcher.key, job.order.number))
        self._update_item_time(job.seconds, job.order)
        self._work += job.seconds
        if self._work > _GIL_WORK:
            self._warn_if_gil_bound()
        self._prefetch()
        if not self._pending:
            self._pause(GRACE)
        return job.batch

    def _wait_for(self, done: threading.Event) -> None:
        """Wait for the event, or raise LoaderTimeout once the loader's `timeout` is over."""
        if not done.wait(self._timeout):
            order = self._pending[0].order
            raise LoaderTimeout(
                f"the loader timed out after {self._timeout} seconds on batch {order.number} "
                f"(indices {order.indices}). Look for a stuck read, or raise `timeout`."
            )

    def _put_a_ready_one_first(self) -> None:
        """Wait until any pending batch is done, and move it to the front."""
        while not (ready := [job for job in self._pending if job.done.is_set()]):
            self._wait_for(self._fetcher.progress)
            self._fetcher.progress.clear()
        self._pending.remove(ready[0])
        self._pending.appendleft(ready[0])

    def _load_here(self) -> Any:
        """Make the next batch on the consumer's thread, which is quicker for tiny batches."""
        order = self._drawn.popleft()
        self._advance(order)
        start = clock.now()
        batch = self._fetcher.batchify(self._fetcher.fetch(order.indices))
        self._update_item_time(clock.now() - start, order)
        return batch

    def _update_item_time(self, seconds: float, order: BatchOrder) -> None:
        """Update the moving average of an item's time, given that a batch took `seconds`."""
        self._batch_size = max(len(order.indices), 1)
        latest = seconds / self._batch_size
        earlier = latest if math.isinf(self._item_seconds) else self._item_seconds
        self._item_seconds = (1 - _SMOOTHING) * earlier + _SMOOTHING * latest

    def _warn_if_gil_bound(self) -> None:
        """Warn, once for each loader, if the GIL lets only one of its threads run."""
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
        """Give drawn batches to the threads until enough are pending.

        Tiny batches are left for the consumer's own thread. Tiny items are loaded by one thread at
        a time. Other items are each a task of their own, unless a batch has to be read whole.
        """
        tiny = self._item_seconds < _TINY_ITEM
        batch_seconds = self._item_seconds * self._batch_size
        if tiny and self._may_inline and batch_seconds < _TINY_BATCH:
            return
        while self._drawn and len(self._pending) < self._depth():
            order = self._drawn.popleft()
            self._batch_size = max(len(order.indices), 1)
            whole = tiny or self._is_whole or not order.indices
            job, pool = BatchJob(self._fetcher, order, whole), self._pool or self._start_pool()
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
        """Return how many batches may be pending: `prefetch_factor` tasks for each thread."""
        tasks = 1 if self._is_whole else self._batch_size
        return self._prefetch_factor * math.ceil(self._threads / tasks)

    def _start_pool(self) -> ThreadPool:
        """Start the threads, which end when this iterator is dropped."""
        device = torch.cuda.current_device() if self._fetcher.pin else None
        self._pool = pool = ThreadPool(self._threads, device)
        self._stop_when_dropped = weakref.finalize(self, pool.stop)  # at exit, too
        pool.start()
        pool.clocks()
        return pool


def holds_gil(work: float, waited: float, elapsed: float, running: float, queued: float) -> bool:
    """Whether the threads' times show that the GIL lets only one run at once.

    All are seconds. `work` is what the tasks took, and `waited` is the consumer's wait, within
    `elapsed`. The threads had a core for `running`, and stood in line for one for `queued`.
    """
    busy = running + queued
    if waited <= _STARVED * elapsed:
        return False
    fewest_cores, most_cores = _ONE_CORE
    return fewest_cores < busy / elapsed < most_cores and busy < _MOSTLY_BLOCKED * work


def _orders(sampler: Iterator[Any], batched: bool) -> Iterator[BatchOrder]:
    """Number what the sampler draws, and make each draw a list of indices."""
    for number, drawn in enumerate(sampler):
        yield BatchOrder(number, list(drawn) if batched else [drawn])
