"""A DataLoader whose workers are threads, so that one copy of the dataset serves them all."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from harness.loaders import LoaderError
from harness.loaders.epoch import Epoch
from harness.system import usable_cores


class ThreadedDataLoader:
    """Yields what torch's DataLoader yields for the same arguments, in the same order.

    Args:
        num_workers: threads, clamped to between 1 and the usable cores.
        prefetch_factor: batches to keep ready or in the making (default 2), and proportionally
            more when there are more threads than items in a batch.
        pad_last: fill a short last batch with its first item. `padded`, on the loader and on its
            iterator, is the number of such items at the end of the latest batch.
        oversubscribe: allow more threads than cores, for reads that wait on a network.
        dataset_factory: for a dataset that is not thread-safe. Each thread calls it once an
            epoch for an instance of its own; `dataset` then gives only the length.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 8,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        *,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        pad_last: bool = False,
        oversubscribe: bool = False,
        dataset_factory: Callable[[], Any] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise LoaderError(
                f"threads share out indices, and {type(dataset).__name__} cannot be indexed. "
                "Give a map-style dataset, or use torch's DataLoader for an iterable one."
            )
        if prefetch_factor is not None and prefetch_factor < 1:
            raise LoaderError(f"prefetch_factor must be at least 1, not {prefetch_factor}.")
        if pad_last and (drop_last or batch_size is None or batch_sampler is not None):
            raise LoaderError(
                "pad_last fills the last batch up to batch_size. Give a batch_size, and leave out "
                "drop_last and batch_sampler."
            )
        if dataset_factory is not None and not callable(dataset_factory):
            raise LoaderError("dataset_factory must be a function that returns a new dataset.")
        if pin_memory and not torch.cuda.is_available():
            warnings.warn("pin_memory has no effect, as there is no CUDA device.", stacklevel=2)

        # torch checks the arguments and builds the samplers, so that the order is its own.
        plan = DataLoader(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            collate_fn=collate_fn,
            drop_last=drop_last,
            timeout=timeout,
            generator=generator,
        )
        self.dataset, self.dataset_factory = dataset, dataset_factory
        self.sampler: Any = plan.sampler
        self.batch_sampler: Any = plan.batch_sampler
        self.batch_size, self.drop_last, self.pad_last = plan.batch_size, drop_last, pad_last
        self.collate_fn, self.pin_memory = plan.collate_fn, pin_memory
        self.generator, self.timeout = generator, timeout
        self.num_workers = max(
            1, num_workers if oversubscribe else min(num_workers, usable_cores())
        )
        self.prefetch_factor = prefetch_factor or 2
        self.padded = 0

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Epoch:
        return Epoch(self)
