"""Stage timers where a torch DataLoader makes its batches: in a worker, or else in its consumer.

A batch travels in a TimedBatch, which carries the worker's spans to the consumer's process and
times its own way there. The iterator unwraps it, so no code of the user's ever sees one.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from operator import length_hint
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset, _utils

from harness import stages, system
from harness.loaders.introspection import reads_in_bulk
from harness.stages import Row, SpanLog, now, stage
from harness.timing import evidence, observer
from harness.timing.lines import Sampler
from harness.timing.probes import Probes

# `since`: when this thread was last ready to receive a batch. One that lies in the queue
# until then is not being handed over.
ready = threading.local()


@dataclass
class Collate:
    """Stands in for an iterator's collate_fn, which is how we get into its workers."""

    inner: Callable[[Any], Any]
    ticks: int  # of the consumer's sampler, whose pace the workers take up
    packages: set[str]
    compare: bool  # whether the workers' first items and draws are wanted
    has_init: bool
    started: Callable[[], None] | None = None  # with no workers: called once there is a fetcher
    pid: int = field(default_factory=os.getpid)

    def __call__(self, items: Any) -> Any:
        return self.inner(items)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker has none of the consumer's patches."""
        vars(self).update(state)
        kind: Any = torch.utils.data.dataloader._DatasetKind
        kind.create_fetcher = staticmethod(timed_creation(kind.create_fetcher))


def timed_creation(create: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `create_fetcher`, which a worker calls after worker_init_fn and at every epoch."""

    def create_fetcher(kind: Any, dataset: Any, batched: Any, collate: Any, *more: Any) -> Any:
        if type(collate) is not Collate:
            return create(kind, dataset, batched, collate, *more)
        worker = _this_worker(collate) if collate.pid != os.getpid() else None
        with (probes := Probes(dataset)):  # a stream may take hold of its transform now
            fetcher = create(kind, dataset, batched, collate.inner, *more)
        time_fetcher(fetcher, probes, worker)
        if collate.started:
            collate.started()
        return fetcher

    return create_fetcher


class _Worker:
    """Nothing here is undone: it ends with its process."""

    def __init__(self, collate: Collate) -> None:
        info: Any = torch.utils.data.get_worker_info()
        self.tracer, self.vitals = stages.Tracer(f"worker {info.id}"), evidence.VitalsCheck()
        self.repeats = None
        if collate.compare and info.num_workers > 1:
            with suppress(Exception):  # a strange dataset must not end the training
                self.repeats = evidence.RepeatCheck(info, collate.inner, collate.has_init)
        self._threads = torch.get_num_threads()
        stages.activate(self.tracer)
        self.sampler = Sampler(self.tracer, collate.ticks, self._note_vitals)
        self.sampler.packages = collate.packages

    def _note_vitals(self) -> None:
        for vitals in self.vitals.read():
            with self.tracer.lock:
                threads = max(vitals.threads, self._threads)
                self.tracer.log(None).facts.append(vitals._replace(threads=threads))


_workers: dict[int, _Worker] = {}


def _this_worker(collate: Collate) -> _Worker:
    if os.getpid() not in _workers:
        _workers[os.getpid()] = _Worker(collate)
    return _workers[os.getpid()]


def time_fetcher(fetcher: Any, probes: Probes, worker: _Worker | None = None) -> None:
    fetcher.__class__ = _timed(fetcher.__class__)
    fetcher._probes, fetcher._worker, fetcher._warm = probes, worker, False
    if worker:
        probes.__enter__()  # for good, as nobody else looks at this copy of the dataset


@cache
def _timed(kind: Any) -> type:
    class Fetcher(kind):
        def fetch(self, indices: Any) -> Any:
            return _fetch(self, super().fetch, indices) if stages.active else super().fetch(indices)

    return Fetcher


class _Stamped(list[Any]):
    """Indices that note the time whenever the next is asked for."""

    stamps: list[int]

    def __iter__(self) -> Iterator[Any]:
        note = self.stamps.append
        for index in super().__iter__():
            note(now())
            yield index
        note(now())


def _fetch(fetcher: Any, fetch: Callable[[Any], Any], indices: Any) -> "TimedBatch":
    """torch's fetch, with fetching and collating taken apart."""
    worker, batched = fetcher._worker, fetcher.auto_collation
    streams, stamps = isinstance(fetcher.dataset, IterableDataset), list[int]()
    facts: list[Any] = []
    if worker:
        worker.sampler.wake()
    asked, collected = indices, gc.get_stats()[1:]  # of the older generations
    _, queued = system.scheduled(threading.get_native_id())
    if batched and type(indices) is list and not (streams or reads_in_bulk(fetcher.dataset)):
        asked = _Stamped(indices)
        asked.stamps = stamps
    collate, fetcher.collate_fn = fetcher.collate_fn, lambda items: items
    try:
        with fetcher._probes, stage("prefetch"), stage("fetch"):
            start = now()
            items = fetch(asked)
            end = now()
    finally:
        fetcher.collate_fn = collate
    count = length_hint(items if streams else indices) if batched or type(indices) is list else None
    if worker and worker.repeats and streams:
        facts += worker.repeats.of_items(items if batched else [items])
    with stage("prefetch"), stage("batchify"):
        batch = collate(items)
        del items
    if not (batched or streams):
        indices, stamps = [indices], [start, end]
    # The first item may open files, and any may have to wait for the garbage collector.
    disturbed = not fetcher._warm or collected != gc.get_stats()[1:]
    facts.append(evidence.fetched(indices, count, stamps, disturbed, queued))
    if fetcher._warm and (watcher := worker or observer.current()):
        watcher.sampler.fetch_seconds = (end - start) / 1e9
    fetcher._warm = True
    if worker is None:
        return TimedBatch(batch, SpanLog(), facts)
    worker.vitals.batches += 1
    facts += worker.repeats.of_draws() if worker.repeats else ()
    pid, name, _ = worker.tracer.thread.row
    return TimedBatch(batch, worker.tracer.take(), facts, (pid, name, "sender"))


class TimedBatch:
    def __init__(
        self, batch: Any, log: SpanLog, facts: list[Any], sender: Row | None = None
    ) -> None:
        self.batch, self.log, self._sender = batch, log, sender
        log.facts.extend(facts)

    def __reduce__(self) -> Any:
        # Arguments are pickled and unpickled in order, so the stamps time both for the batch.
        return _arrive, (_Stamp(), self.batch, self.log, self._sender, _Stamp())

    def pin_memory(self, *device: Any) -> "TimedBatch":
        """torch calls this on what it does not know how to pin."""
        start = now()
        self.batch = _utils.pin_memory.pin_memory(self.batch, *device)
        self.note("pin", start)
        return self

    def note(self, name: str, start: int) -> None:
        ready.since = now()
        if tracer := stages.active:
            path = (*tracer.thread.open[-1][1], name)
            self.log.add(path, start, ready.since, tracer.thread.row)


class _Stamp:
    """Unpickles as the times at which it was pickled and unpickled."""

    def __reduce__(self) -> Any:
        return _stamped, (now(),)


def _stamped(pickled: int) -> tuple[int, int]:
    return pickled, now()


def _arrive(
    before: tuple[int, int], batch: Any, log: SpanLog, sender: Row, after: tuple[int, int]
) -> TimedBatch:
    sent = after[0]
    log.add(("handover",), before[0], sent, sender)
    timed = TimedBatch(batch, log, [])
    timed.note("handover", max(sent, getattr(ready, "since", 0)))
    return timed
