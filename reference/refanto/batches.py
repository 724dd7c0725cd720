"""Making batches in the calling process, with few page faults."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .datasets import ChunkDataset

_spare: deque[np.ndarray] = deque(maxlen=1)  # the memory of the last batch that was dropped


class ChunkLoader(DataLoader):
    """A DataLoader that, with no workers, copies each chunk into its batch as it is read."""

    def __init__(self, dataset: Dataset, **kwargs: Any) -> None:
        if not kwargs.get("num_workers"):  # torch refuses these two without workers
            kwargs |= {"prefetch_factor": None, "persistent_workers": False}
        super().__init__(dataset, **kwargs)

    def _get_iterator(self) -> Any:
        iterator: Any = super()._get_iterator()
        plain = self.collate_fn is default_collate and isinstance(self.dataset, ChunkDataset)
        if plain and not self.num_workers and self.batch_sampler is not None:
            # Only the fetcher is told: other loaders must find a dataset of ordinary items.
            fetcher = iterator._dataset_fetcher
            fetcher.dataset, fetcher.collate_fn = _Stacker(self.dataset), _collate
        return iterator


class _Stacker:
    """Reads a batch as its stacked screens and the rest of its items."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitems__(self, indices: list[int]) -> tuple[np.ndarray | None, list[Any]]:
        screens, rest = None, []
        for row, index in enumerate(indices):
            item = self.dataset[index]
            if "screen" in item and item["screen"].dtype == torch.float32:
                if screens is None:
                    screens = _allocate((len(indices), *item["screen"].shape))
                # Dropping the chunk now lets the next one have its memory.
                screens[row], item["screen"] = item["screen"].numpy(), 0
            rest.append(item)
        return screens, rest


def _collate(read: tuple[np.ndarray | None, list[Any]]) -> dict[str, Any]:
    screens, rest = read
    batch = default_collate(rest)
    return batch if screens is None else batch | {"screen": torch.from_numpy(screens)}


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    try:
        memory = _spare.pop()
    except IndexError:
        memory = None
    if memory is None or memory.shape != shape:
        memory = np.empty(shape, np.float32)
    lent = memory.view()  # a tensor made from this, and every view of that tensor, keeps it alive
    weakref.finalize(lent, _spare.append, memory)
    return lent
