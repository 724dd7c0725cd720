"""Building a batch in place: each thread copies its item straight into recycled memory.

`default_collate` keeps every item until the last arrives, then stacks them on one thread into
fresh pages. For large items, those page faults cost more than the copy.
"""

import math
import threading
import weakref
from collections import defaultdict, deque
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from loaderbench.batches import map_leaves
from loaderbench.loaders.rows import contiguous_strides
from loaderbench.loaders.stacking import is_plain_tensor

_LARGE = 16_384  # elements; stacking anything smaller is cheaper than placing it
_ALIGNMENT = 64  # bytes, as torch's own allocator gives
_SPARES = 2


class Buffers:
    """Memory for batches. A block is used again only once no tensor or array refers to it."""

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._free: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=_SPARES))

    def take(self, field: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._pin:
            # torch recycles pinned memory itself, and only it knows of transfers in flight.
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        size, free = math.prod(shape) * dtype.itemsize, self._free[field]
        try:
            block = free.pop()
        except IndexError:
            block = None
        if block is None or len(block) < size + _ALIGNMENT:
            block = np.empty(size + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        # The tensor's storage owns the lease, and every view of the tensor owns the storage.
        lease = block[start : start + size]
        weakref.finalize(lease, free.append, block).atexit = False
        return torch.frombuffer(lease, dtype=dtype).view(shape).detach()

    def clear(self) -> None:
        self._free.clear()


class Assembly:
    """One batch, equal to `default_collate`'s, filled by several threads."""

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
        with self._lock:
            if field not in self._fields:
                whole = self._buffers.take(field, (self._size, *like.shape), like.dtype)
                self._fields[field] = whole, whole.unbind()
            return self._fields[field][1]

    def finish(self, items: list[Any]) -> Any:
        stackers = {**default_collate_fn_map, torch.Tensor: self._stack}
        return collate(items, collate_fn_map=stackers)

    def _stack(self, column: Any, *, collate_fn_map: Any) -> torch.Tensor:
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
    stacked = default_collate_fn_map[torch.Tensor](column, collate_fn_map=collate_fn_map)
    if stacked.stride() == contiguous_strides(stacked.shape):
        return stacked
    return stacked.clone(memory_format=torch.contiguous_format)


def _large_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, np.ndarray) and leaf.size >= _LARGE and leaf.dtype.kind in "biufc":
        return torch.as_tensor(leaf)
    return leaf if is_plain_tensor(leaf) and leaf.numel() >= _LARGE else None
