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

from harness import stages
from harness.loaders.epoch import Epoch
from harness.stages import now
from harness.timing import observer, workers
from harness.timing.observer import Observer, Pass, settings_of
from harness.timing.probes import Probes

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
_users: list[Observer] = []


@contextmanager
def patched(user: Observer) -> Iterator[None]:
    with _lock:
        if not _users and not _patch():
            user.notes.add(_OTHER_TORCH)
        _users.append(user)
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                _undo.close()


def _patch() -> bool:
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
        return True
    return False


def _adopting(init: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        began = now()
        init(self, loader, *args, **kwargs)
        if seer := observer.current():
            first = seer.is_new(loader)
            one = _adopt(self, loader, seer, began)
            if not isinstance(self, Epoch) and not one.unseen:
                started = None if loader.num_workers else one.mark_started
                has_init = loader.worker_init_fn is not None
                sampling = seer.sampler.ticks, set(seer.sampler.packages)
                self._collate_fn = workers.Collate(
                    self._collate_fn, *sampling, first, has_init, started
                )

    return __init__


def _adopting_late(advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        if "_pass" in vars(self) or not (seer := observer.current()):
            return advance(self)
        one = _adopt(self, getattr(self, "_loader", self), seer, now())
        if hasattr(self, "_dataset_fetcher") and not one.unseen:
            workers.time_fetcher(self._dataset_fetcher, Probes(self._dataset))
        elif not isinstance(self, Epoch):
            one.unseen = one.unseen or _TOO_LATE
        return next(self)

    return __next__


def _adopt(iterator: Any, loader: Any, seer: Observer, began: int) -> Pass:
    kind: Any = type(iterator)
    one = iterator._pass = Pass(
        weakref.ref(loader), weakref.ref(iterator), settings_of(loader), began
    )
    if isinstance(iterator, Epoch):
        probes = Probes(loader.dataset)
        probes.__enter__()
        seer.on_exit(weakref.finalize(iterator, probes.__exit__))
    elif not kind.__module__.startswith(("torch.", "torchdata.")):
        one.unseen = _OTHER_ITERATOR.format(kind.__name__)  # it might look into a TimedBatch
    elif not hasattr(iterator, "_collate_fn"):
        one.unseen = _OTHER_TORCH
    if hasattr(loader, "uses_threads"):
        seer.notes.add(f"{type(loader).__name__} loaded with {loader.describe_workers()}.")
    seer.add(iterator, getattr(loader, "dataset", getattr(iterator, "_dataset", None)))
    iterator.__class__ = _reporting(kind)
    one.mark_started()
    return one


@cache
def _reporting(kind: Any) -> type:
    class Reporting(kind):
        def __next__(self) -> Any:
            advance, seer = partial(_unwrapped, super().__next__), observer.current()
            return seer.next(self._pass, advance) if seer else advance()

        def _reset(self, loader: Any, first_iter: bool = False, *args: Any, **kwargs: Any) -> None:
            if not first_iter:
                self._pass.began = self._pass.started = now()
                self._pass.position = 0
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
        tracer.merge(timed.log)
    return timed.batch
