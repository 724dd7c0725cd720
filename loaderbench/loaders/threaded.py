"""A DataLoader whose workers are threads where that is known to be safe, and else processes."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from loaderbench.loaders import LoaderError
from loaderbench.loaders.epoch import Epoch
from loaderbench.loaders.padding import CountingPadding, PaddedBatches
from loaderbench.loaders.processes import DataLoader
from loaderbench.loaders.rows import collates_by_default, only_reads
from loaderbench.system import usable_cores
from loaderbench.units import plural

WORKERS = 8  # by default, or fewer with fewer cores. It bounds the batches in memory
Item = TypeVar("Item", covariant=True)


class ThreadedDataLoader(DataLoader[Item]):
    """Loads on threads, from one copy of the dataset, where that is known to be safe.

    It is known of arrays in memory, such as a TensorDataset. For any other dataset, declare it
    with `thread_safe` or `dataset_factory`. Otherwise this is a `harness.DataLoader`, with worker
    processes. Its `repr` says which, and why.

    Args:
        num_workers: by default 8, or the usable cores if they are fewer, and 0 for a stream.
            There are no more threads than cores.
        prefetch_factor: with threads, batches to keep ready or in the making (default 2), and
            proportionally more when there are more threads than items in a batch.
        pad_last: fill a short last batch with its first item. `padded`, on the loader and on its
            iterator, is the number of such items at the end of the latest batch.
        oversubscribe: allow more threads than cores, for reads that wait on a network.
        thread_safe: declares that several threads may use the dataset and `collate_fn` at once.
            They share the global random generators, so what they draw is not repeatable.
        dataset_factory: declares the same, given that each thread has a dataset of its own. Each
            calls it once an epoch; `dataset` then gives only the length.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        pad_last: bool = False,
        oversubscribe: bool = False,
        dataset_factory: Callable[[], Any] | None = None,
        thread_safe: bool = False,
    ) -> None:
        streams = isinstance(dataset, IterableDataset)
        if not hasattr(dataset, "__getitem__"):
            raise LoaderError(
                f"a {type(dataset).__name__} cannot be indexed. Give a map-style dataset, or one "
                "that derives from IterableDataset."
            )
        if prefetch_factor is not None and prefetch_factor < 1:
            raise LoaderError(f"prefetch_factor must be at least 1, not {prefetch_factor}.")
        if math.isnan(timeout):
            raise LoaderError("timeout is nan. Give seconds, or 0 to wait for ever.")
        if pad_last and (drop_last or batch_size is None or batch_sampler is not None or streams):
            raise LoaderError(
                "pad_last fills the last batch of a map-style dataset up to batch_size. Give a "
                "batch_size, and leave out drop_last and batch_sampler."
            )
        if dataset_factory is not None and (streams or not callable(dataset_factory)):
            raise LoaderError("dataset_factory must be a function that gives a map-style dataset.")
        if not isinstance(thread_safe, bool):  # "false", from a configuration, would be true
            raise LoaderError(f"thread_safe must be True or False, not {thread_safe!r}.")
        if num_workers is None and streams:  # several workers would each repeat most streams
            num_workers = 1 if timeout else 0
        elif num_workers is None:
            num_workers = min(WORKERS, usable_cores())
        if dataset_factory and getattr(dataset, "_factory", None) is not dataset_factory:
            dataset = PerThread(dataset, dataset_factory)  # also if we are rebuilt as a DataLoader
        super().__init__(  # by name, as Lightning records the arguments to replace some
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if num_workers else None,
            generator=generator,
            prefetch_factor=prefetch_factor if num_workers else None,
            persistent_workers=persistent_workers and num_workers > 0,
        )
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order or pad_last  # the padded batch is known by its place
        self.pad_last, self.padded = pad_last, 0
        self.oversubscribe = oversubscribe
        self.dataset_factory, self.thread_safe = dataset_factory, thread_safe
        self._told_of_gil = False
        self._has_started = False
        if self.uses_threads:
            self.num_workers = num_workers if oversubscribe else min(num_workers, usable_cores())
            if pin_memory and not torch.cuda.is_available():
                warnings.warn("pin_memory has no effect, as there is no CUDA device.", stacklevel=2)

    @property
    def uses_threads(self) -> bool:
        """Whether the next epoch will load on threads, and not in processes or the loop."""
        declared = self.thread_safe or self.dataset_factory is not None
        return self.num_workers > 0 and not objection_to_threads(self, declared)

    def describe_workers(self) -> str:
        """Say how it loads, and if that is by processes, why not by threads."""
        if self.uses_threads:
            return plural(self.num_workers, "thread")
        if not self.num_workers:
            return super().describe_workers()
        declared = self.thread_safe or self.dataset_factory is not None
        return f"{super().describe_workers()}, as {objection_to_threads(self, declared)}"

    @property
    def _index_sampler(self) -> Any:
        """Return what torch draws each batch's indices from, padded if `pad_last` is set."""
        indices = super()._index_sampler
        return PaddedBatches(indices, self.batch_size or 1) if self.pad_last else indices

    def check_worker_number_rationality(self) -> None:
        """Let torch warn of more workers than cores, but only as processes start."""
        if hasattr(self, "thread_safe") and not self.oversubscribe:
            super().check_worker_number_rationality()

    def __iter__(self) -> Any:
        batches: Any = Epoch(self) if self.uses_threads else super().__iter__()
        if self.pad_last:
            return CountingPadding(self, batches)
        batches.padded = 0
        return batches


def objection_to_threads(loader: Any, declared_safe: bool) -> str | None:
    """Say why threads cannot do the work of this DataLoader's workers, or return None."""
    if isinstance(loader.dataset, IterableDataset):
        return "only processes can share out a stream"
    if loader.worker_init_fn is not None:
        return "worker_init_fn sets up a process"
    if declared_safe:
        return None
    if not only_reads(loader.dataset):
        return f"{type(loader.dataset).__name__} is not known to be thread-safe"
    if not collates_by_default(loader):
        return "only default_collate is known to be thread-safe"
    return None


class PerThread(Dataset):
    """A dataset of which each thread, in each process, makes an instance of its own."""

    def __init__(self, template: Any, factory: Callable[[], Any]) -> None:
        self._template, self._factory, self._own = template, factory, threading.local()

    def instance(self) -> Any:
        """Return the calling thread's own dataset, which is made on first use."""
        made = vars(self._own)
        if os.getpid() not in made:
            made[os.getpid()] = self._factory()  # type: ignore[index]
        return made[os.getpid()]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._template)

    def __getitem__(self, index: Any) -> Any:
        return self.instance()[index]

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and getattr(self._template, name, None):
            return lambda indices: self.instance().__getitems__(indices)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._template, name)

    def __reduce__(self) -> Any:
        return PerThread, (self._template, self._factory)
