"""The patches by which every iterator of a DataLoader reports, however deeply it is wrapped.

An iterator gets a subclass of its own class. No loader is changed, and no random number is drawn.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch.utils.data import dataloader

from loaderbench import stages
from loaderbench.loaders.epoch import Epoch
from loaderbench.stages import now, stage
from loaderbench.timing import guard, observer, workers
from loaderbench.timing.observer import Observer, Pass, settings_of
from loaderbench.timing.probes import Probes

_OTHER_TORCH = (
    "The internals of this torch differ from those that the timers know, so only the consumer's "
    "side was measured."
)
_OTHER_ITERATOR = "{} makes its batches in its own way, so only the consumer's side was measured."
_TOO_LATE = (
    "The loader's workers had started before, so only the consumer's side was measured. Begin "
    "before the loader does, and give the DataLoader itself, not an iterator over it."
)
_lock, _undo = threading.Lock(), ExitStack()
_users = 0
_ORDER = 16  # draws from an epoch's sampler that are remembered


@contextmanager
def patched() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            guard.attempt(guard.BATCHES, _patch)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _patch() -> None:
    def replace(owner: Any, name: str, new: Any) -> None:
        _undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, new)

    base, kind = (
        getattr(dataloader, name, None) for name in ("_BaseDataLoaderIter", "_DatasetKind")
    )
    known = {"__init__", "__next__"} <= getattr(base, "__dict__", {}).keys()
    for each in (Epoch, base) if known else (Epoch,):
        replace(each, "__init__", _adopting(vars(each)["__init__"]))
        replace(each, "__next__", _adopting_late(vars(each)["__next__"]))
    if kind and known and "create_fetcher" in vars(kind):
        replace(kind, "create_fetcher", staticmethod(workers.timed_creation(kind.create_fetcher)))
    else:
        guard.turn_off(guard.STAGES, "finding that this torch's internals differ from those known")


def _adopting(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        began = now()
        init(self, loader, *args, **kwargs)
        guard.attempt(guard.BATCHES, _adopt_new, self, loader, began)

    return __init__


def _adopting_late(advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        if "_pass" in vars(self) or not guard.attempt(guard.BATCHES, _adopt_running, self):
            return advance(self)
        return next(self)

    return __next__


def _adopt_new(iterator: Any, loader: Any, began: int) -> None:
    asked = now()
    if not (watcher := observer.current()):
        return
    began += now() - asked  # it may only just have started
    is_first = watcher.is_new(loader)
    one = _adopt(iterator, loader, watcher, began)
    if not (isinstance(iterator, Epoch) or one.unseen or guard.STAGES in guard.failures):
        iterator._collate_fn = workers.Collate(
            inner=iterator._collate_fn,
            ticks=watcher.sampler.ticks,
            packages=set(watcher.sampler.packages),
            compare=is_first,
            has_init=loader.worker_init_fn is not None,
            started=None if loader.num_workers else one.mark_started,
        )


def _adopt_running(iterator: Any) -> bool:
    if not (watcher := observer.current()):
        return False
    one = _adopt(iterator, getattr(iterator, "_loader", iterator), watcher, now())
    if hasattr(iterator, "_dataset_fetcher") and not one.unseen:
        workers.time_fetcher(iterator._dataset_fetcher, Probes(iterator._dataset))
    elif not isinstance(iterator, Epoch):
        one.unseen = one.unseen or _TOO_LATE
    return True


def _adopt(iterator: Any, loader: Any, watcher: Observer, began: int) -> Pass:
    kind: Any = type(iterator)
    one = iterator._pass = Pass(
        weakref.ref(loader), weakref.ref(iterator), settings_of(loader), began
    )
    if isinstance(iterator, Epoch):
        probes = Probes(loader.dataset)
        probes.__enter__()
        watcher.on_exit(weakref.finalize(iterator, probes.__exit__))
    elif not kind.__module__.startswith(("torch.", "torchdata.")):
        one.unseen = _OTHER_ITERATOR.format(kind.__name__)  # it might look into a TimedBatch
    elif not hasattr(iterator, "_collate_fn"):
        one.unseen = _OTHER_TORCH
    if hasattr(loader, "uses_threads"):
        watcher.notes.add(f"{type(loader).__name__} loaded with {loader.describe_workers()}.")
    watcher.add(iterator, getattr(loader, "dataset", getattr(iterator, "_dataset", None)))
    iterator.__class__ = _reporting(kind)
    one.mark_started()
    return one


@cache
def _reporting(kind: Any) -> type:
    class Reporting(kind):
        def __next__(self) -> Any:
            advance = partial(_unwrapped, super().__next__)
            watcher = guard.attempt(guard.BATCHES, observer.current)
            return watcher.next(self._pass, advance) if watcher else advance()

        def _next_index(self) -> Any:
            tracer = stages.active
            if tracer and tracer.thread.open[-1][1] == ("wait",):
                with stage("sampler"):
                    indices = super()._next_index()
            else:
                indices = super()._next_index()
            if self._pass.settings.needs_set_epoch and len(self._pass.order) < _ORDER:
                self._pass.order.append(guard.attempt(guard.STAGES, repr, indices))
            return indices

        def _reset(self, loader: Any, first_iter: bool = False, *args: Any, **kwargs: Any) -> None:
            if not first_iter:
                self._pass.began = self._pass.started = now()
                self._pass.position, self._pass.order = 0, []
            super()._reset(loader, first_iter, *args, **kwargs)

        def _try_put_index(self) -> None:
            """Filling the queues is the last thing that `iter(loader)` does with workers."""
            super()._try_put_index()
            self._pass.mark_started()

    Reporting.__name__, Reporting.__qualname__ = kind.__name__, kind.__qualname__
    return Reporting


def _unwrapped(advance: Callable[[], Any]) -> Any:
    workers.ready.since = now()
    timed = advance()
    if type(timed) is not workers.TimedBatch:
        return timed
    if tracer := stages.active:
        for part, reason in timed.failures.items():
            guard.turn_off(part, reason)
        guard.attempt(guard.STAGES, tracer.merge, timed.log)
    return timed.batch
