"""Stage timers where a torch DataLoader makes its batches: in a worker, or else in its consumer.

A batch travels in a TimedBatch, which carries the worker's spans to the consumer's process and
times its own way there. The iterator unwraps it, so no code of the user's ever sees one.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from operator import length_hint
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset, _utils

from loaderbench import clock, stages, system
from loaderbench.batches import size_of
from loaderbench.loaders.introspection import reads_in_bulk
from loaderbench.stages import Row, SpanLog, stage
from loaderbench.timing import evidence, guard, recorder
from loaderbench.timing.calls import CallWatch
from loaderbench.timing.lines import Sampler
from loaderbench.timing.probes import Probes

# `since`: when this thread was last ready to receive a batch. One that lies in the queue
# until then is not being handed over.
ready = threading.local()


@dataclass
class Collate:
    """Stands in for an iterator's collate_fn, which is how our timers get into its workers."""

    inner: Callable[[Any], Any]
    ticks: int  # of the consumer's sampler, whose pace the workers take up
    packages: set[str]
    compare: bool  # whether the workers' first items and draws are wanted
    has_init: bool  # whether the loader has a worker_init_fn
    patch_worker: Callable[[], None]
    started: Callable[[], None] | None = None  # with no workers: called once there is a fetcher
    pid: int = field(default_factory=os.getpid)

    def __call__(self, items: Any) -> Any:
        return self.inner(items)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arrive in a spawned worker, which has none of the consumer's patches yet."""
        vars(self).update(state)
        self.patch_worker()


def timed_creation(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's `create_fetcher`, so that it times the fetchers that get a Collate.

    A worker calls it after worker_init_fn, and again at every epoch.
    """

    def create_fetcher(kind: Any, dataset: Any, batched: Any, collate: Any, *more: Any) -> Any:
        if type(collate) is not Collate:
            return create(kind, dataset, batched, collate, *more)
        in_worker = collate.pid != os.getpid()
        if in_worker:
            guard.be_quiet()
        worker = guard.attempt(guard.STAGES, _this_worker, collate) if in_worker else None
        probes = guard.attempt(guard.STAGES, Probes, dataset)
        with _in_place(probes):  # a stream may take hold of its transform now
            fetcher = create(kind, dataset, batched, collate.inner, *more)
        guard.attempt(guard.BATCHES, time_fetcher, fetcher, probes, worker, collate.compare)
        if collate.started:
            collate.started()
        return fetcher

    return create_fetcher


def _in_place(probes: Probes | None) -> ExitStack:
    """Put the probes into their dataset, until the returned stack is closed."""
    undo = ExitStack()
    if probes:
        guard.attempt(guard.STAGES, undo.enter_context, probes)
    return undo


class _WorkerRecord:
    """The tracer, the sampler and the checks of one worker. They end with its process."""

    def __init__(self, collate: Collate) -> None:
        info: Any = torch.utils.data.get_worker_info()
        self.tracer, self.vitals = stages.Tracer(f"worker {info.id}"), evidence.VitalsCheck()
        self.repeats = None
        if collate.compare and info.num_workers > 1:
            with suppress(Exception):  # a strange dataset must not end the training
                self.repeats = evidence.RepeatCheck(info, collate.inner, collate.has_init)
        self._threads = torch.get_num_threads()
        stages.activate(self.tracer)
        self.sampler = Sampler(self.tracer, collate.ticks, self._note_vitals, in_worker=True)
        self.sampler.packages = collate.packages

    def _note_vitals(self, _: float) -> None:
        """Add a reading to the next batch if one is due, in the sampler's thread."""
        for vitals in guard.attempt(guard.MEMORY, self.vitals.read) or ():
            with self.tracer.lock:
                threads = max(vitals.threads, self._threads)
                self.tracer.log(None).facts.append(vitals._replace(threads=threads))


_workers: dict[int, _WorkerRecord] = {}


def _this_worker(collate: Collate) -> _WorkerRecord:
    """Return this process's record, which lasts over the epochs of a persistent worker."""
    if os.getpid() not in _workers:
        _workers[os.getpid()] = _WorkerRecord(collate)
    return _workers[os.getpid()]


def time_fetcher(
    fetcher: Any,
    probes: Probes | None,
    worker: _WorkerRecord | None = None,
    is_first_epoch: bool = True,
) -> None:
    """Make one of torch's fetchers time its stages, and return each batch as a TimedBatch."""
    fetcher._probes, fetcher._worker, fetcher._warm = probes, worker, False
    fetcher._is_first_epoch = is_first_epoch
    fetcher.__class__ = _timed(fetcher.__class__)
    if worker:
        _in_place(probes)  # for good, as nobody else looks at this copy of the dataset


@cache
def _timed(kind: Any) -> type:
    """Return a subclass of a fetcher's class that times each fetch while a tracer is active."""

    class TimedFetcher(kind):
        def fetch(self, indices: Any) -> Any:
            began = clock.now_ns()
            if stages.active and (timer := guard.attempt(guard.STAGES, _Fetch, self, indices)):
                batch = timer.run(super().fetch)
                if timed := guard.attempt(guard.STAGES, timer.finish, batch):
                    timed.log.overhead = (
                        0 if self._worker else clock.now_ns() - began - timer.working
                    )
                    return timed
            else:
                batch = super().fetch(indices)
            return TimedBatch(batch, SpanLog(), []) if guard.failures else batch

    return TimedFetcher


class _Stamped(list[Any]):
    """A list of indices that notes the time whenever the next one is asked for."""

    stamps: list[int]

    def __iter__(self) -> Iterator[Any]:
        note = self.stamps.append
        for index in super().__iter__():
            note(clock.now_ns())
            yield index
        note(clock.now_ns())


class _Fetch:
    """Times one of torch's fetches, with fetching and collating taken apart."""

    def __init__(self, fetcher: Any, indices: Any) -> None:
        self._fetcher, self._worker, self._indices = fetcher, fetcher._worker, indices
        self._batched = fetcher.auto_collation
        self._streams = isinstance(fetcher.dataset, IterableDataset)
        self._collate = fetcher.collate_fn
        self._stamps: list[int] = []
        self._facts: list[Any] = []
        self._count: int | None = None
        if self._worker:
            self._worker.sampler.wake()
        self._collections = gc.get_stats()[1:]  # of the older generations
        _, self._queued = system.scheduled(threading.get_native_id())
        self._asked, self._watch = indices, None
        if fetcher._is_first_epoch and not (fetcher._warm or self._streams):
            self._watch = guard.attempt(guard.CALLS, CallWatch, fetcher.dataset, self._facts)
        is_one_by_one = not (self._streams or reads_in_bulk(fetcher.dataset))
        if self._batched and type(indices) is list and is_one_by_one:
            self._asked = _Stamped(indices)
            self._asked.stamps = self._stamps

    def run(self, fetch: Callable[[Any], Any]) -> Any:
        """Fetch and collate the batch. This is the user's code, so its errors are not guarded."""
        self._fetcher.collate_fn = lambda items: items
        try:
            with _in_place(self._fetcher._probes), stage("prefetch"), stage("fetch"):
                self._start = clock.now_ns()
                with self._watch or nullcontext():
                    items = fetch(self._asked)
                self._end = clock.now_ns()
        finally:
            self._fetcher.collate_fn = self._collate
        guard.attempt(guard.STAGES, self._note_items, items)
        with stage("prefetch"), stage("batchify"):
            collating = clock.now_ns()
            batch = self._collate(items)
            del items
            self.working = self._end - self._start + clock.now_ns() - collating  # ns
        return batch

    def _note_items(self, items: Any) -> None:
        """Count the items before they are collated, and digest a stream's first ones."""
        if self._batched or type(self._indices) is list:
            self._count = length_hint(items if self._streams else self._indices)
        if self._worker and self._worker.repeats and self._streams:
            self._facts += self._worker.repeats.of_items(items if self._batched else [items])

    def finish(self, batch: Any) -> "TimedBatch":
        """Wrap the batch with its spans and facts, and tell the sampler how long it took."""
        fetcher, worker, facts = self._fetcher, self._worker, self._facts
        indices, stamps = self._indices, self._stamps
        if not (self._batched or self._streams):
            indices, stamps = [indices], [self._start, self._end]
        # The first item may open files, and any may have to wait for the garbage collector.
        disturbed = not fetcher._warm or self._collections != gc.get_stats()[1:]
        facts.append(evidence.fetched(indices, self._count, stamps, disturbed, self._queued))
        if fetcher._warm and (owner := worker or recorder.current()):
            owner.sampler.fetch_seconds = (self._end - self._start) / 1e9
        fetcher._warm = True
        if worker is None:
            return TimedBatch(batch, SpanLog(), facts)
        if not worker.vitals.batches:
            with suppress(Exception):  # a strange batch has no size
                worker.vitals.batch_bytes = size_of(batch, None)[1] or 0
        worker.vitals.batches += 1
        facts += worker.repeats.of_draws() if worker.repeats else ()
        pid, name, _ = worker.tracer.thread.row
        return TimedBatch(batch, worker.tracer.take(), facts, (pid, name, "sender"))


class TimedBatch:
    """A batch on its way to the consumer, with the spans and faults of its making."""

    def __init__(
        self, batch: Any, log: SpanLog, facts: list[Any], sender: Row | None = None
    ) -> None:
        self.batch, self.log, self._sender = batch, log, sender
        self.failures = dict(guard.failures)  # of the process that made it
        log.facts.extend(facts)

    def __reduce__(self) -> Any:
        # Arguments are pickled and unpickled in order, so the stamps time both for the batch.
        return _arrive, (_Stamp(), self.batch, self.log, self._sender, self.failures, _Stamp())

    def pin_memory(self, *device: Any) -> "TimedBatch":
        """Pin the batch under a timer. torch calls this on types that it does not know."""
        start = clock.now_ns()
        self.batch = _utils.pin_memory.pin_memory(self.batch, *device)
        self.note("pin", start)
        return self

    def note(self, name: str, start: int) -> None:
        """Add a span of the stage `name`, from `start` until now, in the calling thread."""
        ready.since = clock.now_ns()
        if tracer := stages.active:
            path = (*tracer.thread.path, name)
            self.log.add(path, start, ready.since, tracer.thread.row)


class _Stamp:
    """Unpickles as the times at which it was pickled and unpickled."""

    def __reduce__(self) -> Any:
        return _stamped, (clock.now_ns(),)


def _stamped(pickled: int) -> tuple[int, int]:
    return pickled, clock.now_ns()


def _arrive(
    before: tuple[int, int],
    batch: Any,
    log: SpanLog,
    sender: Row | None,
    failures: dict[str, str],
    after: tuple[int, int],
) -> TimedBatch:
    """Rebuild a TimedBatch in the consumer, and add the time that its handover took.

    `before` and `after` are the stamps around the batch, each with its times of pickling and of
    unpickling.
    """
    timed, sent = TimedBatch(batch, log, []), after[0]
    timed.failures = failures
    if sender:
        log.add(("handover",), before[0], sent, sender)
        timed.note("handover", max(sent, getattr(ready, "since", 0)))
    return timed
