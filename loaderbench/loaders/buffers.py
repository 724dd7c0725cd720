"""Threads build a batch in place: each copies its item straight into recycled memory.

`default_collate` keeps every item until the last arrives, then stacks them on one thread into
fresh pages. For large items, those page faults cost more than the copy.
"""

import math
import threading
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from loaderbench.batches import map_leaves
from loaderbench.loaders.recycling import Recycler
from loaderbench.loaders.rows import contiguous_strides
from loaderbench.loaders.stacking import is_plain_tensor

_LARGE = 16_384  # elements; stacking anything smaller is cheaper than placing it


class Buffers(Recycler):
    """Memory for the tensors of batches, page-locked if `pin` is set."""

    def __init__(self, pin: bool) -> None:
        super().__init__()
        self._pin = pin

    def tensor(self, field: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Return an unfilled tensor for the large value with this number in an item."""
        if self._pin:
            # torch recycles pinned memory itself, and only it knows of transfers in flight.
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        lease = self.take(field, math.prod(shape) * dtype.itemsize)
        # The tensor's storage owns the lease, and every view of the tensor owns the storage.
        return torch.frombuffer(lease, dtype=dtype).view(shape).detach()


class Assembly:
    """Builds one batch, equal to `default_collate`'s, from items that several threads place."""

    def __init__(self, buffers: Buffers, size: int) -> None:
        self._buffers, self._size = buffers, size
        self._lock = threading.Lock()
        self._fields: dict[int, tuple[torch.Tensor, tuple[torch.Tensor, ...]]] = {}

    def place(self, position: int, item: Any) -> Any:
        """Copy the large arrays to their rows, and return the item with the rows instead."""
        fields = count()

        def move(leaf: Any) -> Any:
            if (tensor := _large_tensor(leaf)) is None:
                return leaf
            row = self._rows(next(fields), tensor)[position]
            if row.shape != tensor.shape or row.dtype != tensor.dtype:
                return leaf  # torch promotes it, or says what is wrong
            return row.copy_(tensor)

        return map_leaves(move, item)

    def _rows(self, field: int, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the rows of the batch's tensor for this field, which is made on first use."""
        with self._lock:
            if field not in self._fields:
                whole = self._buffers.tensor(field, (self._size, *like.shape), like.dtype)
                self._fields[field] = whole, whole.unbind()
            return self._fields[field][1]

    def finish(self, items: list[Any]) -> Any:
        """Collate the items that `place` returned, without copying their large values again."""
        stackers = {**default_collate_fn_map, torch.Tensor: self._stack}
        return collate(items, collate_fn_map=stackers)

    def _stack(self, column: Any, *, collate_fn_map: Any) -> torch.Tensor:
        """Return the tensor whose rows these values are, or else stack them as torch does."""
        for field, (whole, rows) in self._fields.items():
            if all(leaf is row for leaf, row in zip(column, rows, strict=True)):
                del self._fields[field]  # a part that an item holds twice gets a second tensor
                return whole
        column = [torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in column]
        return _stack_contiguous(column, collate_fn_map=collate_fn_map)


def collate_contiguous(items: Any) -> Any:
    """Collate with the strides of torch's workers. Elsewhere torch may stack channels last."""
    stackers = {**default_collate_fn_map, torch.Tensor: _stack_contiguous}
    return collate(items, collate_fn_map=stackers)


def _stack_contiguous(column: Any, *, collate_fn_map: Any) -> torch.Tensor:
    """Stack tensors by torch's own function, and give the result contiguous strides."""
    stacked = default_collate_fn_map[torch.Tensor](column, collate_fn_map=collate_fn_map)
    if stacked.stride() == contiguous_strides(stacked.shape):
        return stacked
    return stacked.clone(memory_format=torch.contiguous_format)


def _large_tensor(leaf: Any) -> torch.Tensor | None:
    """Return the value as a tensor if it is worth placing in a row, and else None."""
    if isinstance(leaf, np.ndarray) and leaf.size >= _LARGE and leaf.dtype.kind in "biufc":
        return torch.as_tensor(leaf)
    return leaf if is_plain_tensor(leaf) and leaf.numel() >= _LARGE else None
