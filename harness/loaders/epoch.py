"""One pass of the threaded loader: it draws indices, keeps batches ready, and ends its threads."""

import math
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any

import torch

from harness.loaders import LoaderError, safety
from harness.loaders.fetching import Exhausted, Fetcher, Job, Order, Streams, fetcher_for
from harness.loaders.generators import Generators
from harness.loaders.pool import GRACE, ThreadPool
from harness.loaders.workers import Worker, current
from harness.stages import claim

if TYPE_CHECKING:
    from harness.loaders.threaded import ThreadedDataLoader

_TINY_ITEM = 50e-6  # seconds; below this, passing the GIL between threads costs more than it gains
_TINY_BATCH = 1e-3  # seconds; below this, so does handing a batch from one thread to another
_LONG_CHECK = 2  # seconds; one that takes longer is not repeated in every short epoch
_GIL_WORK = 2  # seconds of the threads' work, after which it is known whether they run at once


class LoaderTimeout(TimeoutError, RuntimeError):
    """No batch came in time. torch raises a RuntimeError here, so this is one too."""


class LoaderWarning(UserWarning):
    """Of something in the dataset that its author would want to change."""


class Epoch(Iterator[Any]):
    """An iterator of batches. `padded` counts the padding in the latest."""

    def __init__(self, loader: "ThreadedDataLoader") -> None:
        self.padded, self._yielded, self._loader = 0, 0, loader
        self._lock, self._pid = threading.RLock(), os.getpid()
        sampler: Any = iter(loader._index_sampler)
        groups = sampler if loader.batch_sampler is not None else ([i] for i in sampler)
        self._fetcher = fetcher_for(loader, loader._kept or self._new_workers())
        pad_to = loader.batch_size if loader.pad_last else 0
        self._orders: Any = map(partial(_order, pad_to or 0), enumerate(groups))
        self._pending: deque[Job] = deque()
        self._pool: ThreadPool | None = None
        self._by_item = type(self._fetcher) is Fetcher
        self._streams = self._fetcher if isinstance(self._fetcher, Streams) else None
        self._threads = 1 if self._streams else len(self._fetcher.workers)
        self._checked = not self._by_item or bool(loader._hazard) or monotonic() < loader._check_due
        self._item_seconds = math.inf if self._by_item or self._streams else 0  # until one is timed
        self._batch_size, self._work, self._waited = 1, math.nan, 0.0
        self._preloaded = 0  # batches that have items from the check, so their time tells nothing
        self._timeout = loader.timeout if 0 < loader.timeout < threading.TIMEOUT_MAX else None
        # The consumer cannot time itself out, and has none of what a worker opened for itself.
        own = loader.dataset_factory or self._fetcher.dealt or self._streams
        self._may_inline = not (self._timeout or own)

    def _new_workers(self) -> list[Worker]:
        loader = self._loader
        # torch draws this here. Without the same draw, our shuffle would differ.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        workers = [Worker(loader, number, seed) for number in range(loader.num_workers or 1)]
        loader._kept = workers if loader.persistent_workers else []
        return workers

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if os.getpid() != self._pid:
            raise LoaderError(
                "this iterator was made before the process forked, and its threads stayed behind. "
                "Loop over the loader anew in this process."
            )
        with self._lock:
            try:
                if not self._pending:
                    if not self._checked:
                        self._check()
                    self._prefetch()
                if self._pending and not (self._loader.in_order or self._streams):
                    self._put_a_ready_one_first()
                order = self._pending[0].order if self._pending else next(self._orders, None)
                if order is not None:
                    batch = self._wait() if self._pending else self._load_now(order)
                    claim((self._fetcher.key, order[0]))
                    self.padded = self._loader.padded = order[2]
                    if self._streams:
                        self._count_a_batch()
                    return batch
            except Exhausted:
                pass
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
        if os.getpid() == self._pid:
            with self._lock:
                self._pause(GRACE)
                self._pending.clear()
                self._orders = iter(())

    def _pause(self, grace: float) -> None:
        """End the threads. As with torch, a consumer that catches an error can go on."""
        if self._pool:
            self._stop_when_dropped.detach()
            self._pool.stop(grace)
            self._pool = None
        again = []
        while self._pending and not (self._streams and self._pending[-1].begun):  # cannot go back
            again.append(self._pending.pop().order)
        self._orders = chain(again[::-1], self._orders) if again else self._orders
        self._fetcher.buffers.clear()

    def _check(self) -> None:
        fetcher, first = self._fetcher, list[Order]()
        for order in islice(self._orders, safety.ITEMS):
            first.append(order)
            if sum(len(indices) for _, indices, _ in first) >= safety.ITEMS:
                break
        self._orders = chain(first, self._orders)
        indices = list(islice((index for order in first for index in order[1]), safety.ITEMS))
        if not indices:
            return
        if fetcher.keeps:
            fetcher.batch_of = {id(index): order[0] for order in first for index in order[1]}
        pool = self._pool or self._start_pool()
        owners = fetcher.collate_fn, *(worker.dataset for worker in fetcher.workers[:2])
        generators, pair = Generators(*owners), self._threads > 1
        check = safety.Check(fetcher.try_out, indices, generators, pair, fetcher.keeps)
        began = monotonic()
        try:
            for number, task in enumerate((check.lead, check.follow)[: 1 + pair]):
                pool.submit(task, number)
            self._wait_for(check.done, first[0], lambda: check.loads)
        finally:
            check.cancel()
        self._checked, self._work = True, 0 if check.computes and pair else math.nan
        pool.clocks()
        if (seconds := monotonic() - began) > _LONG_CHECK:
            self._loader._check_due = monotonic() + 20 * seconds
        if check.hazard:
            self._load_one_at_a_time(*check.hazard)
        elif fetcher.keeps:
            fetcher.ready = {id(index): (index, item) for index, item in check.items}
            self._preloaded = len(first)

    def _load_one_at_a_time(self, cause: str, remedy: str) -> None:
        if not self._loader._hazard:
            self._loader._hazard = cause
            self._warn(f"loads one batch at a time, because it {cause}. {remedy}.")

    def _warn(self, text: str) -> None:
        name = type(self._loader.dataset).__name__
        warnings.warn(f"With ThreadedDataLoader, {name} {text}", LoaderWarning, stacklevel=5)

    def _count_a_batch(self) -> None:
        self._yielded += 1
        if (length := self._loader._IterableDataset_len_called) and self._yielded > length:
            self._warn(
                f"is too long. Length of IterableDataset was reported to be {length}, but "
                f"{self._yielded} samples have been fetched. Give each worker its own part."
            )

    def _wait_for(self, done: threading.Event, order: Order, progress: Any = int) -> None:
        """The time-out starts anew while `progress()` changes."""
        before = None
        while before != (before := progress()):
            if done.wait(self._timeout):
                return
        raise LoaderTimeout(
            f"the loader timed out after {self._timeout} seconds on batch {order[0]} "
            f"(indices {order[1]}). Look for a stuck read, or raise `timeout`."
        )

    def _put_a_ready_one_first(self) -> None:
        start = perf_counter()
        while not (ready := [job for job in self._pending if job.done.is_set()]):
            self._wait_for(self._fetcher.progress, self._pending[0].order)
            self._fetcher.progress.clear()
        self._waited += perf_counter() - start
        self._pending.remove(ready[0])
        self._pending.appendleft(ready[0])

    def _wait(self) -> Any:
        job, start = self._pending[0], perf_counter()
        self._wait_for(job.done, job.order)
        self._pending.popleft()
        if job.error:
            raise job.error
        self._learn(job.seconds, job.order)
        self._work, self._waited = self._work + job.seconds, self._waited + perf_counter() - start
        if self._work > _GIL_WORK and job.order[0] >= self._preloaded:
            self._judge_the_gil()
        self._prefetch()
        if not self._pending and self._may_inline:
            self._pause(GRACE)
        return job.batch

    def _load_now(self, order: Order) -> Any:
        """With nothing ahead: for batches that are tiny, or that must not load beside anything."""
        if not self._may_inline:
            self._submit(order, whole=True)
            return self._wait()
        start, outer, current.worker = perf_counter(), current.worker, None
        try:
            batch = self._fetcher.batchify(self._fetcher.fetch(order[1]))
        finally:
            current.worker = outer
        self._learn(perf_counter() - start, order)
        return batch

    def _learn(self, seconds: float, order: Order) -> None:
        if order[0] < self._preloaded:
            return
        self._batch_size = max(len(order[1]), 1)
        latest = seconds / self._batch_size
        # Smoothed, so that one odd batch does not change the way we load.
        earlier = latest if math.isinf(self._item_seconds) else self._item_seconds
        self._item_seconds = 0.75 * earlier + 0.25 * latest
        if self._streams and self._streams.generators.were_seeded:
            self._load_one_at_a_time(*safety.SEEDS)

    def _judge_the_gil(self) -> None:
        work, self._work = self._work, math.nan
        if self._loader._told_of_gil or self._item_seconds < _TINY_ITEM or not self._pool:
            return
        if holds_gil(work, self._waited, *self._pool.clocks()):
            self._loader._told_of_gil = True
            self._warn(
                "runs on one core, because it holds the GIL. torch's DataLoader with worker "
                "processes would be quicker."
            )

    def _prefetch(self) -> None:
        """Draw indices on the consumer's thread, so that a seed fixes the order."""
        tiny = self._item_seconds < _TINY_ITEM
        if tiny and self._may_inline and self._item_seconds * self._batch_size < _TINY_BATCH:
            return
        if self._loader._hazard or (self._streams and self._streams.is_starting):
            return
        while len(self._pending) < self._depth() and (order := next(self._orders, None)):
            self._batch_size = max(len(order[1]), 1)
            self._submit(order, whole=tiny or self._is_whole or not order[1])

    @property
    def _is_whole(self) -> bool:
        return self._fetcher.in_bulk or self._fetcher.dealt or not self._by_item

    def _submit(self, order: Order, whole: bool) -> None:
        job, pool = Job(self._fetcher, order, whole), self._pool or self._start_pool()
        self._pending.append(job)
        tiny = self._item_seconds < _TINY_ITEM
        if not whole:
            for position in range(len(order[1])):
                pool.submit(partial(job.load_one, position), order[0])
        elif self._streams or self._loader._hazard or (tiny and self._loader.in_order):
            pool.submit(job.load_all_in_turn, order[0])
        else:
            pool.submit(job.load_all, order[0])

    def _depth(self) -> int:
        """`prefetch_factor` times as many batches as it takes to give each thread a task."""
        tasks = 1 if self._is_whole else self._batch_size
        return (self._loader.prefetch_factor or 2) * math.ceil(self._threads / tasks)

    def _start_pool(self) -> ThreadPool:
        device = torch.cuda.current_device() if self._fetcher.pin else None
        workers = self._fetcher.workers
        groups = [workers] if self._streams else [[worker] for worker in workers]
        self._pool = pool = ThreadPool(
            [partial(_become, group) for group in groups], device, self._fetcher.dealt
        )
        self._stop_when_dropped = weakref.finalize(self, pool.stop)  # at exit, too
        pool.start()
        return pool


def holds_gil(work: float, waited: float, elapsed: float, running: float, queued: float) -> bool:
    """Threads that wait for nothing when alone, yet stand still together, wait for the GIL."""
    busy = running + queued
    return waited > elapsed / 4 and 0.7 < busy / elapsed < 1.25 and busy < 0.65 * work


def _become(workers: Sequence[Worker]) -> None:
    current.worker = workers[0]
    for worker in workers:
        worker.start()


def _order(pad_to: int, numbered: tuple[int, Any]) -> Order:
    number, indices = numbered[0], list(numbered[1])
    padded = max(pad_to - len(indices), 0)
    return number, indices + indices[:1] * padded, padded
