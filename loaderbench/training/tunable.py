"""The settings that `--tune` varies, and how a plain DataLoader is rebuilt with them."""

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
    """One choice of the settings that `--tune` varies."""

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
        """The loader class that these settings need, as the user would write it."""
        if self.threads:
            return "harness.ThreadedDataLoader"
        return "harness.DataLoader" if self.reuses_memory else "torch.utils.data.DataLoader"

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that give the loader's class these settings."""
        prefetch = self.prefetch_factor if self.num_workers else None
        arguments = {"num_workers": self.num_workers, "prefetch_factor": prefetch}
        if self.threads:
            arguments["thread_safe"] = True
            if self.num_workers > usable_cores():
                arguments["oversubscribe"] = True
        return arguments


class Tunable(Protocol):
    """A loader that `--tune` can build again under other settings."""

    present: Settings
    loaders: int  # how many DataLoaders it holds. Each has num_workers of its own
    streams: bool  # whether its items and their order depend on its workers
    drops_last: bool

    def build(self, settings: Settings, batches: int | None = None) -> Iterable[Any]:
        """Build a new loader. With `batches`, the first so many always hold the same indices.

        A stream has no indices, and then yields its items one by one.
        """

    def need(self, settings: Settings) -> Need:
        """Estimate the memory that loading would take under these settings."""

    def objection(self, settings: Settings) -> str | None:
        """Say why these settings must not even be tried, or return None."""

    def keep(self, settings: Settings | None) -> None:
        """Free whatever was opened for settings other than these."""

    def lines(self, settings: Settings) -> str:
        """Return the code or configuration that the user must write to get these settings."""

    def remedies(self, settings: Settings) -> list[Remedy]:
        """List each part of the change to these settings, with its condition and its effect."""


def changes_between(old: Settings, new: Settings, streams: bool) -> list[Remedy]:
    """List the remedies that lead from one DataLoader's settings to another's."""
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
    """A DataLoader of torch's or of ours, as a `Tunable`."""

    loaders = 1

    def __init__(self, loader: Any, thread_safe: bool = False) -> None:
        """`thread_safe` declares that threads may share the dataset and its collate_fn."""
        kind = type(loader)
        is_plain = _iterates_like(kind, DataLoader) or _iterates_like(kind, processes.DataLoader)
        if not (is_plain or kind is ThreadedDataLoader):
            raise UserError(
                f"a {type(loader).__name__} cannot be rebuilt with other settings. Give --tune a "
                "plain DataLoader of torch's or of ours, or experanto's sessions with --data."
            )
        self._loader, self.streams = loader, isinstance(loader.dataset, IterableDataset)
        self.drops_last = loader.drop_last
        self._fixed: dict[int, list[Any]] = {}  # the indices for each number of batches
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
        """Copy the loader with these settings. With `batches`, fix its first indices."""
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
        """The size of the first batch, which is loaded once to find out."""
        # With workers if it has any: the dataset may count on them, or open files that they share.
        least = replace(
            self.present, num_workers=min(1, self.present.num_workers), prefetch_factor=1
        )
        return size_of(next(iter(self.build(least)), None), None)[1] or 0

    def need(self, settings: Settings) -> Need:
        """Estimate the memory of the batches that are under way at once."""
        batch, workers = self._batch_bytes, settings.num_workers
        if settings.threads or not workers:
            prefetched = settings.prefetch_factor if workers else 1
            return Need(batch * (prefetched + 2), 0)  # with one being collated, and one in the loop
        # Each worker builds one. Those that are prefetched, and the loop's, lie in /dev/shm.
        need = Need(batch * workers, batch * (workers * settings.prefetch_factor + 1))
        return need.outside_shm() if settings.reuses_memory else need

    def objection(self, settings: Settings) -> str | None:
        """Say why this loader cannot take these settings, or return None."""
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
        """Free nothing, since all settings share the one dataset."""

    def lines(self, settings: Settings) -> str:
        """Write the call that builds the loader, with only the arguments that must change."""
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


def _iterates_like(kind: type, known: type) -> bool:
    """Say whether the class `kind` loads with the methods of `known`, and overrides neither."""
    names = "__iter__", "_get_iterator"
    return all(getattr(kind, name, None) is getattr(known, name) for name in names)


def _was_given(loader: Any, argument: str) -> bool:
    """Say whether the loader was built with a value for this argument."""
    value = getattr(loader, argument, None)
    return bool(getattr(value, "base", value))  # our loaders wrap the multiprocessing context
