"""Loaders over one session and over several."""

import random
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Dataset

from .batches import ChunkLoader


class _Repeat:
    """A sampler's passes, one after another for ever."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        while len(self.sampler):
            yield from self.sampler


class MultiEpochsDataLoader(ChunkLoader):
    """Workers start at construction and prefetch across epochs. Each loop gives `len` batches."""

    def __init__(self, dataset: Dataset, shuffle_each_epoch: bool = False, **kwargs: Any) -> None:
        if shuffle_each_epoch:
            kwargs["shuffle"] = True
        super().__init__(dataset, **kwargs)
        name = "sampler" if self.batch_sampler is None else "batch_sampler"
        object.__setattr__(self, name, _Repeat(getattr(self, name)))  # DataLoader forbids setattr
        self.iterator = super().__iter__()

    def __iter__(self) -> Any:
        return islice(self.iterator, len(self))


class LongCycler:
    """Sessions in strict rotation until the longest is through. Shorter ones start again."""

    def __init__(self, loaders: Mapping[str, Any]) -> None:
        self.loaders = loaders
        if empty := [key for key, loader in loaders.items() if not len(loader)]:
            raise ValueError(f"sessions {empty} have no batch. Lower batch_size or drop them.")
        self.max_batches = max(map(len, loaders.values()), default=0)

    def __len__(self) -> int:
        return len(self.loaders) * self.max_batches

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        passes = {key: iter(_Repeat(loader)) for key, loader in self.loaders.items()}
        for _ in range(self.max_batches):
            for key, batches in passes.items():
                yield key, next(batches)


class FastSessionDataLoader:
    """Every batch of every session once, in rounds. Each loop is a new epoch with new workers."""

    def __init__(self, datasets: Mapping[str, Dataset], seed: int | None, **kwargs: Any) -> None:
        self.dataset: ConcatDataset = ConcatDataset(datasets.values())
        self.shuffle = kwargs.get("shuffle", False)
        self._random = random.Random(seed)
        self.session_dataloaders = {}
        for key, dataset in datasets.items():
            generator = torch.Generator().manual_seed(self._random.getrandbits(63))
            options = {"generator": generator, **kwargs}
            self.session_dataloaders[key] = ChunkLoader(dataset, **options)

    def __len__(self) -> int:
        return sum(map(len, self.session_dataloaders.values()))

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        active = {key: iter(loader) for key, loader in self.session_dataloaders.items()}
        while keys := list(active):
            if self.shuffle:
                self._random.shuffle(keys)
            for key in keys:
                try:
                    yield key, next(active[key])
                except StopIteration:
                    del active[key]
