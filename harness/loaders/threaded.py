"""A DataLoader whose workers are threads, so that one copy of the dataset serves them all."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from harness.loaders import LoaderError
from harness.loaders.epoch import Epoch
from harness.loaders.workers import PerThread, Worker
from harness.system import usable_cores

THREADS = 8
Item = TypeVar("Item", covariant=True)


class ThreadedDataLoader(DataLoader[Item]):
    """Yields what torch's DataLoader yields for the same arguments, in the same order.

    Each epoch begins with a check that threads can share the dataset. If they cannot, it warns, and
    loads one batch at a time.

    Args:
        num_workers: threads (default 8), clamped to between 1 and the usable cores. An iterable
            dataset is read as so many workers would read it (default 0), by one thread.
        prefetch_factor: batches to keep ready or in the making (default 2), and proportionally
            more when there are more threads than items in a batch.
        pad_last: fill a short last batch with its first item. `padded`, on the loader and on its
            iterator, is the number of such items at the end of the latest batch.
        oversubscribe: allow more threads than cores, for reads that wait on a network.
        dataset_factory: for a dataset that is not thread-safe. Each thread calls it once an
            epoch for an instance of its own; `dataset` then gives only the length.
    """

    uses_threads = True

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
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory has no effect, as there is no CUDA device.", stacklevel=2)
        if streams:  # its workers decide what it yields, so they are neither assumed nor clamped
            workers = num_workers or 0
        else:
            workers = THREADS if num_workers is None else num_workers
            workers = max(1, workers if oversubscribe else min(workers, usable_cores()))
        if dataset_factory and getattr(dataset, "_factory", None) is not dataset_factory:
            dataset = PerThread(dataset, dataset_factory)  # also if we are rebuilt as a DataLoader
        super().__init__(  # by name, as Lightning records the arguments to replace some
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if workers else None,
            generator=generator,
            prefetch_factor=prefetch_factor if workers else None,
            persistent_workers=persistent_workers and workers > 0,
        )
        self.pin_memory_device, self.in_order = pin_memory_device, in_order
        self.pad_last, self.padded = pad_last, 0
        self.oversubscribe, self.dataset_factory = oversubscribe, dataset_factory
        self._hazard, self._told_of_gil, self._check_due = "", False, 0.0
        self._kept: Sequence[Worker] = ()  # with persistent_workers

    def check_worker_number_rationality(self) -> None:
        """More threads than cores are there only on request."""

    def __iter__(self) -> Any:
        if isinstance(self.dataset, IterDataPipe):  # only torch's workers can shard and seed one
            return super().__iter__()
        return Epoch(self)
