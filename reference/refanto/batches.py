"""Making batches in the calling process, with few page faults."""

import weakref
from collections import deque
from functools import partial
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

    def __iter__(self) -> Any:
        plain = self.collate_fn is default_collate and isinstance(self.dataset, ChunkDataset)
        if self.num_workers or self.pin_memory or self.batch_sampler is None or not plain:
            return super().__iter__()
        return map(partial(_read_batch, self.dataset), self.batch_sampler)


def _read_batch(dataset: Dataset, indices: list[int]) -> dict[str, Any]:
    screens, rest = None, []
    for row, index in enumerate(indices):
        item = dataset[index]
        if "screen" in item and item["screen"].dtype == torch.float32:
            if screens is None:
                screens = _allocate((len(indices), *item["screen"].shape))
            # Dropping the chunk now lets the next one have its memory.
            screens[row], item["screen"] = item["screen"].numpy(), 0
        rest.append(item)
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
