"""Stage timers inside a torch DataLoader.

Each batch is wrapped in a _TimedBatch, which carries the worker's spans to the consumer's process
and times its own way there. The iterator unwraps it, so no code of the user's ever sees one.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch.utils.data
from torch.utils.data import DataLoader, _utils
from torch.utils.data.dataloader import _DatasetKind

from harness import stages
from harness.loaders.introspection import running_iterators
from harness.stages import Row, SpanLog, now, stage
from harness.timing import probes

# `since`: when this thread was last ready to receive a batch. One that lies in the queue
# until then is not being handed over.
_ready = threading.local()


def instrument(twin: DataLoader, undo: ExitStack) -> bool:
    """Make our own copy of a loader report its stages. Says whether the original was running."""
    own = vars(twin)
    running = running_iterators(twin)
    with_workers = any(hasattr(own[name], "_workers") for name in running)
    own["_get_iterator"] = partial(_start, twin, undo)
    undo.callback(own.clear)  # which breaks that cycle
    for name in running:
        # torch starts persistent workers when it needs them; a subclass expects its own running.
        own[name] = None if name == "_iterator" else twin._get_iterator()
    return with_workers


def _start(twin: DataLoader, undo: ExitStack) -> "_Unwrapper":
    init = twin.worker_init_fn
    twin.worker_init_fn = partial(_start_worker, init)
    try:
        iterator: Any = type(twin)._get_iterator(twin)
    finally:
        twin.worker_init_fn = init
    if hasattr(iterator, "_dataset_fetcher"):  # it has no workers
        iterator._dataset_fetcher = _Fetcher(iterator._dataset_fetcher, None)
    else:
        undo.callback(_stop, weakref.ref(iterator))
    return _Unwrapper(iterator)


def _stop(reference: Callable[[], Any]) -> None:
    if hasattr(iterator := reference(), "_shutdown_workers"):
        iterator._shutdown_workers()


def _start_worker(init: Callable[[int], None] | None, number: int) -> None:
    """Nothing here is undone: the process is our copy's, and ends with it."""
    if init is not None:
        init(number)
    info: Any = torch.utils.data.get_worker_info()
    tracer = stages.Tracer(f"worker {number}")
    stages.activate(tracer)
    probes.attach(info.dataset, ExitStack())
    create = _DatasetKind.create_fetcher

    def create_fetcher(kind: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        fetcher = create(kind, dataset, *args, **kwargs)
        return _Fetcher(fetcher, tracer) if dataset is info.dataset else fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]


class _Fetcher:
    """torch's fetcher, with fetching and collating taken apart."""

    def __init__(self, inner: Any, in_worker: stages.Tracer | None) -> None:
        self._inner, self._in_worker = inner, in_worker
        self._collate, inner.collate_fn = inner.collate_fn, lambda items: items

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def fetch(self, indices: Any) -> "_TimedBatch":
        with stage("prefetch"):
            with stage("fetch"):
                items = self._inner.fetch(indices)
            with stage("batchify"):
                batch = self._collate(items)
                del items
        if self._in_worker is None:
            return _TimedBatch(batch, SpanLog())
        pid, name, _ = self._in_worker.thread.row
        return _TimedBatch(batch, self._in_worker.take(), (pid, name, "sender"))


class _TimedBatch:
    def __init__(self, batch: Any, log: SpanLog, sender: Row | None = None) -> None:
        self.batch, self.log, self._sender = batch, log, sender

    def __reduce__(self) -> Any:
        # Arguments are pickled and unpickled in order, so the stamps time both for the batch.
        return _arrive, (_Stamp(), self.batch, self.log, self._sender, _Stamp())

    def pin_memory(self, *device: Any) -> Self:
        """torch calls this on what it does not know how to pin."""
        start = now()
        self.batch = _utils.pin_memory.pin_memory(self.batch, *device)
        self.note("pin", start)
        return self

    def note(self, name: str, start: int) -> None:
        _ready.since = now()
        if tracer := stages.active:
            path = (*tracer.thread.open[-1][1], name)
            self.log.add(path, start, _ready.since, tracer.thread.row)


class _Stamp:
    """Unpickles as the times at which it was pickled and unpickled."""

    def __reduce__(self) -> Any:
        return _stamped, (now(),)


def _stamped(pickled: int) -> tuple[int, int]:
    return pickled, now()


def _arrive(
    before: tuple[int, int], batch: Any, log: SpanLog, sender: Row, after: tuple[int, int]
) -> _TimedBatch:
    sent = after[0]
    log.add(("handover",), before[0], sent, sender)
    timed = _TimedBatch(batch, log)
    timed.note("handover", max(sent, getattr(_ready, "since", 0)))
    return timed


class _Unwrapper(Iterator[Any]):
    """torch's iterator, with the batches unwrapped."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        _ready.since = now()
        timed = next(self._inner)
        if type(timed) is not _TimedBatch:  # a subclass with a worker loop of its own
            return timed
        if tracer := stages.active:
            tracer.merge(timed.log)
        return timed.batch
