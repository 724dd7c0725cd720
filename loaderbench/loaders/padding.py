"""These classes fill a short last batch with its first item, and count what was added."""

from collections.abc import Iterator
from typing import Any


class PaddedBatches:
    """Yields a batch sampler's indices, with each batch filled up to the full size."""

    def __init__(self, batches: Any, size: int) -> None:
        self._batches, self.batch_size = batches, size
        self.drawn = 0  # batches, in this pass
        self.padding: dict[int, int] = {}  # items that were added, by the number of their batch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        self.drawn, self.padding = 0, {}
        return map(self._filled, self._batches)

    def _filled(self, indices: list[Any]) -> list[Any]:
        """Repeat the first index until the batch is full, and note how many were added."""
        missing = self.batch_size - len(indices)
        if missing:
            self.padding[self.drawn] = missing
        self.drawn += 1
        return indices + indices[:1] * missing


class CountingPadding(Iterator[Any]):
    """Passes on an iterator's batches, and counts the items that were added to the latest.

    The count is `padded`, here and on the loader.
    """

    def __init__(self, loader: Any, batches: Any) -> None:
        self._loader, self._batches, self.padded = loader, batches, 0

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        batch = next(self._batches)
        sampler = self._batches._index_sampler
        # Workers draw indices ahead, so their iterator counts the batches that it has received.
        received = getattr(self._batches, "_rcvd_idx", sampler.drawn)
        self.padded = self._loader.padded = sampler.padding.get(received - 1, 0)
        return batch
