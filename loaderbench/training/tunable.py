"""The settings that `--tune` varies, and how a DataLoader is rebuilt with them."""

import copy
import multiprocessing
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset, default_convert

from loaderbench.batches import size_of
from loaderbench.errors import UserError
from loaderbench.loaders import processes
from loaderbench.loaders.cache import store
from loaderbench.loaders.context import ReusingContext, is_standard
from loaderbench.loaders.generators import seed_globally
from loaderbench.loaders.introspection import (
    arguments_of,
    overwrite,
    running_iterators,
    started_anew,
)
from loaderbench.loaders.threaded import ThreadedDataLoader, objection_to_threads
from loaderbench.memory import Need
from loaderbench.system import usable_cores
from loaderbench.timing import remedies
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.consumer import length_of
from loaderbench.timing.remedies import Remedy, importable
from loaderbench.timing.render import printable, short
from loaderbench.timing.result import Result
from loaderbench.training.forks import in_a_fork
from loaderbench.training.trial_cache import cache_for_good
from loaderbench.units import plural

MOST_FIXED = 200  # batches whose indices can be fixed, and so compared. Each of them is hashed
_CACHED_BATCHES = 4  # that fill the cache for a trial, which has no time for a whole first epoch
_ENDLESS_EPOCH = 1000  # batches that stand for an epoch of a sampler with no length
_PROCESS_OPTIONS = ["persistent_workers", "multiprocessing_context"]
NEED_WORKERS = [*_PROCESS_OPTIONS, "timeout"]  # torch refuses these without workers
UNDECLARED = "If it is, pass --thread-safe"
UNPINNED = "The trials ran in forks, which cannot use CUDA. So they left out pin_memory."


@dataclass(frozen=True)
class Settings(Result):
    """One choice of the settings that `--tune` varies."""

    num_workers: int
    prefetch_factor: int = 2
    threads: bool = False
    cache_data: bool | None = None  # None where the dataset has no such option
    reuses_memory: bool = False  # harness.DataLoader in place of torch's, unless there are threads
    persistent_workers: bool = False
    cached: Cacheable | None = None

    def __str__(self) -> str:
        words = [plural(self.num_workers, "thread" if self.threads else "worker")]
        if self.num_workers:
            words.append(f"prefetch {self.prefetch_factor}")
        if self.persistent_workers:
            words.append("persistent_workers")
        if self.cache_data:
            words.append("cache_data")
        if self.reuses_memory and not self.threads:
            words.append(self.class_name)
        if self.cached:
            words.append(f"{printable(self.cached.name)} cached")
        return ", ".join(words)

    @property
    def class_name(self) -> str:
        """The loader class that these settings need, as the user would write it."""
        if self.threads:
            return importable("harness.ThreadedDataLoader")
        if self.reuses_memory:
            return importable("harness.DataLoader")
        return "torch.utils.data.DataLoader"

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
    can_cache: bool  # whether `Settings.cached` may be tried
    cautions: list[str]  # on how the trials differ from the training

    def prepare(self, settings: Settings) -> None:
        """Open what the forks that build a loader with these settings are to share."""

    def build(self, settings: Settings, batches: int | None = None) -> Iterable[Any]:
        """Build a new loader. With `batches`, the first so many always hold the same indices.

        A stream has no indices, and then yields its items one by one. This is called in a fork.
        """

    def warmed(self, settings: Settings) -> Iterable[Any]:
        """Build a new loader whose cache, if it has one, is as full as after a first epoch."""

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
    if new.persistent_workers and not old.persistent_workers:
        parts.append(remedies.KEEP_WORKERS)
    if new.cached:
        parts.append(remedies.CACHE)
    if new.cache_data != old.cache_data:
        parts.append(remedies.CACHE_DATA)
    if new.reuses_memory != old.reuses_memory:
        parts.append(remedies.REUSE_MEMORY)
    return parts


class _FixedBatches(list[Any]):
    """The indices of some batches. A loader that repeats its batch sampler looks inside that."""

    @property
    def sampler(self) -> "_FixedBatches":
        return self


class PlainLoader:
    """A DataLoader of torch's, of ours or of a subclass, as a `Tunable`."""

    loaders = 1

    def __init__(self, loader: Any, thread_safe: bool = False, site: str = "") -> None:
        """`thread_safe` declares that threads may share the dataset and its collate_fn.

        `site` goes before the call that the user is to write, and says where.
        """
        kind = type(loader)
        self._is_subclass = kind not in (DataLoader, processes.DataLoader, ThreadedDataLoader)
        is_loader = issubclass(kind, DataLoader) and "num_workers" in vars(loader)
        if self._is_subclass and (not is_loader or issubclass(kind, ThreadedDataLoader)):
            raise UserError(
                f"a {kind.__name__} cannot be rebuilt with other settings. Give --tune a "
                "DataLoader, or experanto's sessions with --data."
            )
        self._loader, self.streams = loader, isinstance(loader.dataset, IterableDataset)
        self.drops_last, self.can_cache, self._site = loader.drop_last, not self.streams, site
        self.cautions = [UNPINNED] if loader.pin_memory and torch.cuda.is_available() else []
        self._order: list[Any] | None = None  # the indices of the first batches
        self._cached: Cacheable | None = None  # in this process
        self._pads = getattr(loader, "pad_last", False)
        self._has_factory = getattr(loader, "dataset_factory", None) is not None
        self._thread_safe = (
            thread_safe or self._has_factory or getattr(loader, "thread_safe", False)
        )
        threads = getattr(loader, "uses_threads", False)
        self.present = Settings(
            loader.num_workers,
            loader.prefetch_factor or 2,
            threads=threads,
            reuses_memory=isinstance(loader, processes.DataLoader),
            persistent_workers=loader.persistent_workers and not threads,
        )

    def prepare(self, settings: Settings) -> None:
        """Draw the indices of the first batches once, so that every fork has the same."""

        def draw() -> list[Any]:
            seed_globally(0)
            return list(islice(self._loader._index_sampler, MOST_FIXED))

        if self._order is None:
            self._order = [] if self.streams else in_a_fork(draw)

    def build(self, settings: Settings, batches: int | None = None) -> Any:
        """Copy the loader with these settings. With `batches`, fix its first indices."""
        self._cache(settings.cached, None)
        return self._rebuilt(settings, (self._order or [])[:batches] if batches else None)

    def warmed(self, settings: Settings) -> Any:
        """Where there is a cache, fill it with a few batches, and repeat them for a whole epoch."""
        if self.streams or not (settings.cached or store.is_open()):
            return self.build(settings)
        few = (self._order or [])[:_CACHED_BATCHES]
        length, limit = length_of(self._loader) or _ENDLESS_EPOCH, None
        if settings.cached and settings.cached.share_kept < 1:  # so much of these must fit too
            limit = int(settings.cached.size * settings.cached.share_kept * len(few) / length)
        self._cache(settings.cached, limit)
        for _ in islice(self._rebuilt(settings, few), len(few)):
            pass
        return self._rebuilt(settings, list(islice(cycle(few), length)))

    def _cache(self, found: Cacheable | None, limit: int | None) -> None:
        if found and not self._cached:
            self._cached = found
            cache_for_good(found, self._loader.dataset, limit)

    def _rebuilt(self, settings: Settings, order: list[Any] | None) -> Any:
        """Copy the loader with these settings, and with the batches' indices in `order`, if any."""
        if self._is_subclass:
            return self._copied(settings, order)
        loader, more = self._loader, []
        make: Any = processes.DataLoader if settings.reuses_memory else DataLoader
        if settings.threads or self._pads:
            make, more = ThreadedDataLoader, ["pad_last", "dataset_factory"]
        if settings.num_workers and not settings.threads:
            more += ["worker_init_fn", "in_order", "multiprocessing_context"]
        arguments = arguments_of(loader, *more) | settings.arguments()
        arguments |= {"persistent_workers": settings.persistent_workers, "pin_memory": False}
        if order is not None:
            arguments["generator"] = None  # so that the global seed decides
            if self.streams:
                arguments |= {"batch_size": None, "drop_last": False, "collate_fn": None}
            elif "batch_sampler" in arguments:
                arguments["batch_sampler"] = order
            else:
                arguments["sampler"] = list(chain(*order)) if loader.batch_size else order
        return make(loader.dataset, **arguments)

    def _copied(self, settings: Settings, order: list[Any] | None) -> Any:
        """Do as `_rebuilt` for a subclass, whose `__init__` may take any arguments."""
        twin, changes = copy.copy(self._loader), settings.arguments()
        changes |= {"persistent_workers": settings.persistent_workers, "pin_memory": False}
        if not settings.num_workers:
            changes |= {"multiprocessing_context": None, "timeout": 0}
        elif settings.reuses_memory and not self.present.reuses_memory:
            changes["multiprocessing_context"] = ReusingContext(twin.multiprocessing_context)
        if order is not None:
            changes["generator"] = None
            if self.streams:
                changes |= {"batch_sampler": None, "collate_fn": default_convert}
            else:
                name = "sampler" if twin.batch_sampler is None else "batch_sampler"
                changes[name] = _FixedBatches(order)
        overwrite(twin, **changes)
        return started_anew(twin)

    @cached_property
    def _batch_bytes(self) -> int:
        """The size of the first batch, which is loaded once to find out."""
        # With workers if it has any: the dataset may count on them, or open files that they share.
        least = replace(
            self.present, num_workers=min(1, self.present.num_workers), prefetch_factor=1
        )
        return in_a_fork(lambda: size_of(next(iter(self.build(least)), None), None)[1] or 0)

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
        if self._is_subclass and (reason := self._objection_of_a_subclass(settings)):
            return reason
        if settings.cached and settings.num_workers and not (settings.threads or self._forks):
            return "a cache cannot be tried in spawned workers. Measure it with `run --cache`"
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

    def _objection_of_a_subclass(self, settings: Settings) -> str | None:
        loader, name = self._loader, type(self._loader).__name__
        if settings.threads:
            return f"threads would replace your {name}"
        starts_once = set(running_iterators(loader)) - {"_iterator"}
        if starts_once and settings.persistent_workers and not self.present.persistent_workers:
            return f"{name} starts its workers only once as it is"
        if settings.reuses_memory and not self.present.reuses_memory:
            can_reuse = is_standard(loader.multiprocessing_context) and processes.can_reuse_memory()
            return None if can_reuse and settings.num_workers else "it cannot reuse memory here"
        return None

    @property
    def _forks(self) -> bool:
        """Say whether the loader's workers are forks."""
        context = self._loader.multiprocessing_context or multiprocessing
        return bool(context.get_start_method() == "fork")

    def keep(self, settings: Settings | None) -> None:
        """Free nothing, since all settings share the one dataset."""

    def lines(self, settings: Settings) -> str:
        """Write the call that builds the loader and the command, as far as they must change."""
        flags, in_the_call = [], replace(settings, cached=None)
        if self._is_subclass and settings.reuses_memory and not self.present.reuses_memory:
            flags.append("--fast")
            in_the_call = replace(in_the_call, reuses_memory=False)
        parts = [self._site + self._call(in_the_call)] if in_the_call != self.present else []
        if found := settings.cached:
            flags.append(f"--cache {found.name}")
        if flags:
            parts.append(f"Start the script with\n    loaderbench run {' '.join(flags)} ...")
        if found:
            where = f"the class {found.name}"
            if not found.is_dataset:
                where = f"the definition of {found.name} in {short(found.file)}"
            decorator = importable("@harness.cached")
            parts[-1] += f"\nIn place of --cache, you can put {decorator} on {printable(where)}."
        return "\n\n".join(parts)

    def _call(self, settings: Settings) -> str:
        """Write the call that builds the loader, with only the arguments that must change."""
        loader, name = self._loader, settings.class_name
        stays_threaded = type(loader) is ThreadedDataLoader and name == self.present.class_name
        unusable = [] if settings.num_workers else list(NEED_WORKERS)
        if settings.threads:
            unusable = list(_PROCESS_OPTIONS)
        if stays_threaded:
            name = importable("harness.ThreadedDataLoader")
        elif self._is_subclass:
            name = type(loader).__name__
        elif not settings.threads:
            unusable += ["thread_safe", "oversubscribe"]
        # The defaults of the classes differ.
        old = self.present.arguments() if settings.threads == self.present.threads else {}
        new = settings.arguments()
        if settings.persistent_workers and not self.present.persistent_workers:
            new["persistent_workers"] = True
        changed = [f"    {key}={value}," for key, value in new.items() if value != old.get(key)]
        removed = [f"    # remove {key}" for key in unusable if _was_given(loader, key)]
        end = ")  # after `import loaderbench.loaders`" if name.startswith("loaderbench") else ")"
        return "\n".join([f"{name}(", "    ...,", *changed, *removed, end])

    def remedies(self, settings: Settings) -> list[Remedy]:
        if self._is_subclass:  # which --fast lets reuse memory, on no condition
            settings = replace(settings, reuses_memory=self.present.reuses_memory)
        return changes_between(self.present, settings, self.streams)


def _was_given(loader: Any, argument: str) -> bool:
    """Say whether the loader was built with a value for this argument."""
    value = getattr(loader, argument, None)
    return bool(getattr(value, "base", value))  # our loaders wrap the multiprocessing context
