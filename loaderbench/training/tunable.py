"""What can be tuned, and how a DataLoader of torch's or of ours is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from loaderbench.batches import size_of
from loaderbench.errors import UserError
from loaderbench.loaders import processes
from loaderbench.loaders.introspection import arguments_of
from loaderbench.loaders.threaded import ThreadedDataLoader, objection_to_threads
from loaderbench.memory import Need
from loaderbench.system import usable_cores
from loaderbench.timing import remedies
from loaderbench.timing.remedies import Remedy
from loaderbench.timing.result import Result
from loaderbench.units import plural

_PROCESS_OPTIONS = ["persistent_workers", "multiprocessing_context"]
NEED_WORKERS = [*_PROCESS_OPTIONS, "timeout"]  # torch refuses these without workers
UNDECLARED = "If it is, pass --thread-safe"


@dataclass(frozen=True)
class Settings(Result):
    num_workers: int
    prefetch_factor: int = 2
    threads: bool = False
    cache_data: bool | None = None  # None where the dataset has no such option
    reuses_memory: bool = False  # harness.DataLoader in place of torch's, unless there are threads

    def __str__(self) -> str:
        words = [plural(self.num_workers, "thread" if self.threads else "worker")]
        if self.num_workers:
            words.append(f"prefetch {self.prefetch_factor}")
        if self.cache_data:
            words.append("cache_data")
        if self.reuses_memory and not self.threads:
            words.append("harness.DataLoader")
        return ", ".join(words)

    @property
    def class_name(self) -> str:
        if self.threads:
            return "harness.ThreadedDataLoader"
        return "harness.DataLoader" if self.reuses_memory else "torch.utils.data.DataLoader"

    def arguments(self) -> dict[str, Any]:
        """For the loader's class."""
        prefetch = self.prefetch_factor if self.num_workers else None
        arguments = {"num_workers": self.num_workers, "prefetch_factor": prefetch}
        if self.threads:
            arguments["thread_safe"] = True
            if self.num_workers > usable_cores():
                arguments["oversubscribe"] = True
        return arguments


class Tunable(Protocol):
    present: Settings
    loaders: int  # each has num_workers of its own
    streams: bool  # what it yields, and in which order, depends on its workers
    drops_last: bool

    def build(self, settings: Settings, batches: int | None = None) -> Iterable[Any]:
        """A new loader. With `batches`, its first so many always hold the same indices.

        A stream then yields its items one by one.
        """

    def need(self, settings: Settings) -> Need: ...

    def objection(self, settings: Settings) -> str | None:
        """Why these settings must not even be tried."""

    def keep(self, settings: Settings | None) -> None:
        """Let go of what only other settings use."""

    def lines(self, settings: Settings) -> str:
        """What the user has to change."""

    def remedies(self, settings: Settings) -> list[Remedy]:
        """Each part of that change, with its condition and its effect."""


def changes_between(old: Settings, new: Settings, streams: bool) -> list[Remedy]:
    """The remedies that lead from one DataLoader's settings to another's."""
    parts = []
    if new.threads:
        parts.append(remedies.USE_THREADS)
    if (new.num_workers, new.threads) != (old.num_workers, old.threads):
        parts.append(remedies.MORE_STREAM_WORKERS if streams else remedies.MORE_WORKERS)
    if new.num_workers and new.prefetch_factor != old.prefetch_factor:
        parts.append(remedies.OTHER_PREFETCH)
    if new.cache_data != old.cache_data:
        parts.append(remedies.CACHE_DATA)
    if new.reuses_memory != old.reuses_memory:
        parts.append(remedies.REUSE_MEMORY)
    return parts


class PlainLoader:
    loaders = 1

    def __init__(self, loader: Any, thread_safe: bool = False) -> None:
        """`thread_safe` is the user's word for the dataset and its collate_fn."""
        if not any(
            _loops_as(type(loader), kind) for kind in (DataLoader, processes.DataLoader)
        ) and (type(loader) is not ThreadedDataLoader):
            raise UserError(
                f"a {type(loader).__name__} cannot be rebuilt with other settings. Give --tune a "
                "plain DataLoader of torch's or of ours, or experanto's sessions with --data."
            )
        self._loader, self.streams = loader, isinstance(loader.dataset, IterableDataset)
        self.drops_last = loader.drop_last
        self._fixed: dict[int, list[Any]] = {}
        self._pads = getattr(loader, "pad_last", False)
        self._has_factory = getattr(loader, "dataset_factory", None) is not None
        self._thread_safe = (
            thread_safe or self._has_factory or getattr(loader, "thread_safe", False)
        )
        self.present = Settings(
            loader.num_workers,
            loader.prefetch_factor or 2,
            threads=getattr(loader, "uses_threads", False),
            reuses_memory=isinstance(loader, processes.DataLoader),
        )

    def build(self, settings: Settings, batches: int | None = None) -> Any:
        loader, more = self._loader, []
        make: Any = processes.DataLoader if settings.reuses_memory else DataLoader
        if settings.threads or self._pads:
            make, more = ThreadedDataLoader, ["pad_last", "dataset_factory"]
        if settings.num_workers and not settings.threads:
            more += ["worker_init_fn", "in_order", *_PROCESS_OPTIONS]
        arguments = arguments_of(loader, *more) | settings.arguments()
        if batches:
            arguments["generator"] = None  # so that the global seed decides
            if self.streams:
                arguments |= {"batch_size": None, "drop_last": False, "collate_fn": None}
            for order in arguments.keys() & {"sampler", "batch_sampler"}:
                indices = islice(arguments[order], batches * (loader.batch_size or 1))
                arguments[order] = self._fixed.setdefault(batches, list(indices))
        return make(loader.dataset, **arguments)

    @cached_property
    def _batch_bytes(self) -> int:
        # With workers if it has any: the dataset may count on them, or open files that they share.
        least = replace(
            self.present, num_workers=min(1, self.present.num_workers), prefetch_factor=1
        )
        return size_of(next(iter(self.build(least)), None), None)[1] or 0

    def need(self, settings: Settings) -> Need:
        batch, workers = self._batch_bytes, settings.num_workers
        if settings.threads or not workers:
            return Need(batch * (2 + (settings.prefetch_factor if workers else 1)), 0)
        need = Need(batch * workers, batch * (workers * settings.prefetch_factor + 1))
        return need.outside_shm() if settings.reuses_memory else need

    def objection(self, settings: Settings) -> str | None:
        loader, present = self._loader, self.present
        if settings.threads:
            if reason := objection_to_threads(loader, declared_safe=True):
                return reason
            if reason := objection_to_threads(loader, self._thread_safe):
                return f"{reason}. {UNDECLARED}"
        if loader.worker_init_fn and bool(present.num_workers) != bool(settings.num_workers):
            return "worker_init_fn would not be called as it is now"
        leaves_its_class = not settings.threads and settings.class_name != present.class_name
        if leaves_its_class and (self._pads or self._has_factory):
            return f"{settings.class_name} has no pad_last or dataset_factory"
        return None

    def keep(self, settings: Settings | None) -> None:
        """All settings share the one dataset."""

    def lines(self, settings: Settings) -> str:
        loader, name = self._loader, settings.class_name
        stays_threaded = type(loader) is ThreadedDataLoader and name == self.present.class_name
        unusable = [] if settings.num_workers else list(NEED_WORKERS)
        if settings.threads:
            unusable = list(_PROCESS_OPTIONS)
        if stays_threaded:
            name = "harness.ThreadedDataLoader"
        elif not settings.threads:
            unusable += ["thread_safe", "oversubscribe"]
        # The defaults of the classes differ.
        old = self.present.arguments() if settings.threads == self.present.threads else {}
        new = settings.arguments()
        changed = [f"    {key}={value}," for key, value in new.items() if value != old.get(key)]
        removed = [f"    # remove {key}" for key in unusable if _was_given(loader, key)]
        return "\n".join([f"{name}(", "    ...,", *changed, *removed, ")"])

    def remedies(self, settings: Settings) -> list[Remedy]:
        return changes_between(self.present, settings, self.streams)


def _loops_as(kind: type, known: type) -> bool:
    names = "__iter__", "_get_iterator"
    return all(getattr(kind, name, None) is getattr(known, name) for name in names)


def _was_given(loader: Any, argument: str) -> bool:
    value = getattr(loader, argument, None)
    return bool(getattr(value, "base", value))  # our loaders wrap the multiprocessing context
