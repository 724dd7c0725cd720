"""What `diagnose` and `watch` share: the tracer, the sampler, and the loaders that were seen."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from loaderbench.loaders.introspection import datasets_in, samplers_of, setting
from loaderbench.stages import Tracer, now, tracing
from loaderbench.timing import guard
from loaderbench.timing.lines import Sampler
from loaderbench.timing.load import Load
from loaderbench.timing.result import Result

MOST_LOADERS = 500


@dataclass(frozen=True)
class LoaderSettings(Result):
    type: str
    dataset: str
    length: int | None  # of the dataset; None for a stream
    batches: int | None  # in an epoch
    batch_size: int | None
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    stream: bool
    default_collate: bool
    in_memory: bool  # the dataset holds an array or a table with a row for each item
    threads: bool = False  # whether its workers are threads, and not processes
    needs_set_epoch: bool = False  # its sampler shuffles by the epoch that it is told


def settings_of(source: Any) -> LoaderSettings:
    """Of a DataLoader, or of torch's iterator, which has the same under private names."""

    def get(name: str) -> Any:
        return getattr(source, name, getattr(source, f"_{name}", None))

    dataset, order = get("dataset"), get("index_sampler")
    stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    items = batches = None
    if not stream:  # a stream may have to be read to learn its length
        with suppress(Exception):
            items, batches = len(dataset), len(order)
    *_, innermost = dataset, *datasets_in(dataset)
    held = [innermost, *getattr(innermost, "__dict__", {}).values()]
    held += [one for several in held if type(several) is tuple for one in several[:9]]
    return LoaderSettings(
        "DataLoader" if hasattr(source, "__next__") else type(source).__name__,
        type(innermost).__name__,
        items,
        batches,
        get("batch_size") or setting(order, "batch_size") or None,
        get("num_workers") or 0,
        get("prefetch_factor"),
        bool(get("persistent_workers")),
        bool(get("pin_memory")),
        stream,
        getattr(get("collate_fn"), "__name__", "") == "default_collate",
        items is not None and any(_rows(one) >= items for one in held),
        bool(get("uses_threads")),
        any(map(_needs_set_epoch, samplers_of(source))),
    )


def _needs_set_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and vars(sampler).get("shuffle") is True


def _rows(value: Any) -> int:
    with suppress(Exception):
        if hasattr(type(value), "shape") and len(value.shape) > 1:
            return int(value.shape[0])
    return 0


@dataclass
class Pass:
    """One iterator's way through an epoch."""

    loader: "weakref.ref[Any]"
    iterator: "weakref.ref[Any]"
    settings: LoaderSettings
    began: int  # ns, at `iter(loader)`
    started: int = 0  # and at its end
    position: int = 0
    unseen: str = ""  # why nothing inside it is timed
    order: list[str] = field(default_factory=list)  # the first indices, if it needs set_epoch

    def mark_started(self) -> None:
        self.started = now()


class Observer:
    """While it is the current one, iterators report to it. `watch` extends `next`."""

    tracer: Tracer
    sampler: Sampler
    on_tick: Callable[[float], None] | None = None

    def __init__(self, job: int | None = None) -> None:
        self.notes: set[str] = set()
        self.passes: list[Pass] = []  # the latest of each loader
        self._numbers: dict[int, int] = {}
        self.load = Load(job)
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._endings: list[weakref.finalize[Any, Any]] = []

    @contextmanager
    def observing(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._note_failures)
            self.tracer = undo.enter_context(tracing())
            self.sampler = Sampler(self.tracer, on_tick=self.on_tick)
            undo.callback(self.sampler.stop)
            undo.callback(lambda: [end() for end in self._endings])
            _observers.append(self)
            try:
                yield
            finally:
                _observers[:] = [other for other in _observers if other is not self]

    def _note_failures(self) -> None:
        self.notes.update(guard.notes())
        if not _observers:
            guard.failures.clear()  # the next measurement tries again

    def is_new(self, loader: Any) -> bool:
        new = id(loader) not in self._loaders
        self._loaders[id(loader)] = loader
        return new

    def add(self, iterator: Any, dataset: Any) -> None:
        self.load.iterators.add(iterator)
        packages = {type(part).__module__.partition(".")[0] for part in datasets_in(dataset)}
        self.sampler.packages |= packages - {"torch"}

    def on_exit(self, end: "weakref.finalize[Any, Any]") -> None:
        self._endings = [*(earlier for earlier in self._endings if earlier.alive), end]

    def number_of(self, one: Pass) -> int | None:
        """Its loader's place in `passes`. One that is built anew for every epoch keeps it."""
        key = id(one.loader)  # Python has one such reference for an object
        if key not in self._numbers:
            gone = (
                number
                for number, old in enumerate(self.passes)
                if old.settings == one.settings and old.loader() is None and old.iterator() is None
            )
            if (number := next(gone, None)) is not None:
                del self._numbers[id(self.passes[number].loader)]
            elif (number := len(self.passes)) == MOST_LOADERS:
                self.notes.add(f"Only the first {MOST_LOADERS} loaders were looked at.")
                return None
            self._numbers[key] = number
        number = self._numbers[key]
        self.passes[number : number + 1] = [one]
        return number

    def next(self, one: Pass, advance: Callable[[], Any]) -> Any:
        guard.attempt(guard.BATCHES, self.number_of, one)
        if one.unseen:
            self.notes.add(one.unseen)
        return advance()


_observers: list[Observer] = []
on_demand: Callable[[], object] | None = None  # may start one, in a process that begins to train
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_observers.clear)


def current() -> Observer | None:
    if not _observers and on_demand:
        on_demand()
    return begun()


def begun() -> Observer | None:
    """The current one, without starting one on demand."""
    return _observers[-1] if _observers else None
