"""What can be tuned, and how a torch DataLoader or a ThreadedDataLoader is."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from harness.batches import size_of
from harness.errors import UserError
from harness.loaders.introspection import arguments_of
from harness.loaders.threaded import ThreadedDataLoader
from harness.system import Need, usable_cores
from harness.timing.result import Result
from harness.units import plural

_PROCESS_OPTIONS = ["persistent_workers", "multiprocessing_context"]
NEED_WORKERS = [*_PROCESS_OPTIONS, "timeout"]  # torch refuses these without workers


@dataclass(frozen=True)
class Settings(Result):
    num_workers: int
    prefetch_factor: int = 2
    threads: bool = False
    cache_data: bool | None = None  # None where the dataset has no such option

    def __str__(self) -> str:
        words = [plural(self.num_workers, "thread" if self.threads else "worker")]
        if self.num_workers:
            words.append(f"prefetch {self.prefetch_factor}")
        return ", ".join([*words, "cache_data"] if self.cache_data else words)

    def arguments(self) -> dict[str, Any]:
        """For a DataLoader or a ThreadedDataLoader."""
        prefetch = self.prefetch_factor if self.num_workers else None
        arguments = {"num_workers": self.num_workers, "prefetch_factor": prefetch}
        if self.threads and self.num_workers > usable_cores():
            arguments["oversubscribe"] = True
        return arguments


class Tunable(Protocol):
    present: Settings
    loaders: int  # each has num_workers of its own
    streams: bool  # what it yields, and in which order, depends on its workers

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


class PlainLoader:
    loaders = 1

    def __init__(self, loader: Any) -> None:
        kind, threads = type(loader), type(loader) is ThreadedDataLoader
        looping = "__iter__", "_get_iterator"
        if not threads and any(
            getattr(kind, n, None) is not getattr(DataLoader, n) for n in looping
        ):
            raise UserError(
                f"a {kind.__name__} cannot be rebuilt with other settings. Give --tune a plain "
                "torch DataLoader or a ThreadedDataLoader, or experanto's sessions with --data."
            )
        self._loader, self.streams = loader, isinstance(loader.dataset, IterableDataset)
        self._fixed: dict[int, list[Any]] = {}
        self.present = Settings(loader.num_workers, loader.prefetch_factor or 2, threads)

    def build(self, settings: Settings, batches: int | None = None) -> Any:
        loader, more = self._loader, []
        if settings.threads:
            more = ["pad_last", "dataset_factory"]
            more += ["worker_init_fn"] if self.present.threads else []
        elif settings.num_workers:
            more = ["worker_init_fn", "in_order", *_PROCESS_OPTIONS]
        arguments = arguments_of(loader, *more) | settings.arguments()
        if batches:
            arguments["generator"] = None  # so that the global seed decides
            if self.streams:
                arguments |= {"batch_size": None, "drop_last": False, "collate_fn": None}
            for order in arguments.keys() & {"sampler", "batch_sampler"}:
                indices = islice(arguments[order], batches * (loader.batch_size or 1))
                arguments[order] = self._fixed.setdefault(batches, list(indices))
        make = ThreadedDataLoader if settings.threads else DataLoader
        return make(loader.dataset, **arguments)

    @cached_property
    def _batch_bytes(self) -> int:
        # With workers if it has any: the dataset may count on them, or open files that they share.
        least = Settings(min(1, self.present.num_workers), 1, self.present.threads)
        return size_of(next(iter(self.build(least)), None), None)[1] or 0

    def need(self, settings: Settings) -> Need:
        batch, workers = self._batch_bytes, settings.num_workers
        if settings.threads or not workers:
            return Need(batch * (2 + (settings.prefetch_factor if workers else 1)), 0)
        return Need(batch * workers, batch * (workers * settings.prefetch_factor + 1))

    def objection(self, settings: Settings) -> str | None:
        loader, present = self._loader, self.present
        if self.streams and settings.threads and not present.threads:
            return "threads read a stream no faster"
        alike = settings.num_workers and settings.threads == present.threads
        if loader.worker_init_fn and present.num_workers and not alike:
            return "worker_init_fn would not be called as it is now"
        if present.threads and not settings.threads and (loader.pad_last or loader.dataset_factory):
            return "torch's DataLoader has no pad_last or dataset_factory"
        return None

    def keep(self, settings: Settings | None) -> None:
        """All settings share the one dataset."""

    def lines(self, settings: Settings) -> str:
        # The defaults of the two classes differ.
        old = self.present.arguments() if settings.threads == self.present.threads else {}
        new = settings.arguments()
        changed = [f"    {key}={value}," for key, value in new.items() if value != old.get(key)]
        name, unusable = "torch.utils.data.DataLoader", [] if settings.num_workers else NEED_WORKERS
        if settings.threads:
            name, unusable = "harness.ThreadedDataLoader", _PROCESS_OPTIONS
        removed = [f"    # remove {key}" for key in unusable if getattr(self._loader, key, None)]
        return "\n".join([f"{name}(", "    ...,", *changed, *removed, ")"])
