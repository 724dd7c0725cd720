"""`default_collate` and `np.stack` in a worker: they stack into a block, not into new memory.

torch keeps a batch's items until the last is loaded, so a worker needs the batch's memory twice.
Here a large value goes to its row of the block as soon as it is loaded, unless the dataset could
still change it. Its memory then serves the next item.
"""

import os
from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn

from loaderbench.loaders.blocks import LARGE, BlockPool, storage_over
from loaderbench.loaders.ownership import is_sole_owner
from loaderbench.stages import stage


def is_plain_tensor(value: Any) -> bool:
    """Whether it is nothing but its values, dtype, shape and strides, in main memory."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    special = value.requires_grad or value.is_nested or value.is_quantized
    return not (special or value.is_conj() or value.is_neg())


class BlockStacker:
    """Takes the place of torch's `collate_tensor_fn`, and gives the same tensor."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        # The stacks of the batch that is being loaded, by the keys that lead to them in an item.
        self.begun: dict[tuple[Any, ...], torch.Tensor] = {}

    def __call__(self, items: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
        """Return the stack that these items are the rows of, or else stack them anew."""
        for stack in self.begun.values():
            if len(items) == len(stack) and all(map(_is_row, items, stack)):
                return stack
        first = items[0]
        is_dense = first.layout == torch.strided and not (first.is_nested or first.is_quantized)
        if not (is_dense and first.is_cpu and first.numel()) or os.getpid() != self._pool.pid:
            return collate_tensor_fn(items, collate_fn_map=collate_fn_map)
        out = self.empty(first, len(items), sum(item.numel() for item in items))
        return torch.stack(list(items), 0, out=out)

    def empty(self, first: torch.Tensor, rows: int, elements: int) -> torch.Tensor:
        """Return an unfilled stack of `rows` tensors like `first`, in a block if it is large."""
        nbytes = elements * first.element_size()
        if nbytes >= LARGE:
            storage = self._pool.take(nbytes)
        else:
            storage = storage_over(np.empty(nbytes, np.uint8))
        return first.new(storage).resize_(rows, *first.size())


def _is_row(item: Any, row: torch.Tensor) -> bool:
    return is_plain_tensor(item) and item.data_ptr() == row.data_ptr()


class StackingReader:
    """Reads items for one of torch's fetchers, and returns each with rows for its large values.

    Only `default_collate` sees those items.
    """

    def __init__(self, dataset: Any, stacker: BlockStacker) -> None:
        self._dataset, self._stacker = dataset, stacker
        self._rows = self._row = 0

    def fetch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Run the fetcher's own `fetch` for one batch, with new stacks."""
        self._rows, self._row = len(indices) if isinstance(indices, Sized) else 0, 0
        try:
            return fetch(indices)
        finally:
            self._stacker.begun.clear()

    def __getitem__(self, index: Any) -> Any:
        holder = [self._dataset[index]]
        if self._row < self._rows and (self._row == 0 or self._stacker.begun):
            self._place(holder, 0, ())
        self._row += 1
        return holder[0]

    def _place(self, holder: Any, key: Any, path: tuple[Any, ...]) -> None:
        """Replace each large value in `holder[key]` by a row that holds a copy of it.

        Values that anything else can reach stay. `path` is the keys from the item to this place.
        """
        kind = type(holder[key])
        if kind in (dict, list, tuple) and is_sole_owner(holder, key):
            # In place of a tuple, so that its children still have one owner.
            children = holder[key] = list(holder[key]) if kind is tuple else holder[key]
            for child in list(children) if kind is dict else range(len(children)):
                self._place(children, child, (*path, child))
            holder[key] = tuple(children) if kind is tuple else children
        elif _is_large(holder[key]) and is_sole_owner(holder, key):
            tensor = torch.from_numpy(holder[key]) if kind is np.ndarray else holder[key]
            with stage("batchify"):
                if (row := self._row_for(tensor, path)) is not None:
                    row.copy_(tensor)
                    holder[key] = row.numpy() if kind is np.ndarray else row

    def _row_for(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor | None:
        """Return this item's row in the stack at `path`, or None if the tensor does not fit."""
        begun = self._stacker.begun
        if self._row == 0:
            begun[path] = self._stacker.empty(tensor, self._rows, self._rows * tensor.numel())
        stack = begun.get(path)
        if stack is None or (stack.dtype, stack.shape[1:]) != (tensor.dtype, tensor.shape):
            return None  # torch casts it, or says what is wrong
        return stack[self._row]


class ArrayInBlock(np.ndarray):
    """A stacked array that lies in a block already. The consumer gets it as a plain array."""

    storage: torch.UntypedStorage


class ArrayStackingReader:
    """Reads items for one of torch's fetchers, and takes the place of its `np.stack`.

    Each item is copied to its row as soon as it is loaded, if it is a large array like the first
    and the dataset cannot change it. A batch with any other item is left to `np.stack`.
    """

    def __init__(self, dataset: Any, pool: BlockPool) -> None:
        self._dataset, self._pool = dataset, pool
        self._stack: ArrayInBlock | None = None
        self._rows = self._read = self._placed = 0  # items of this batch

    def fetch(self, fetch: Callable[[Any], Any], indices: Any) -> Any:
        """Run the fetcher's own `fetch` for one batch, with a new stack."""
        self._rows = len(indices) if isinstance(indices, Sized) else 0
        self._read = self._placed = 0
        try:
            return fetch(indices)
        finally:
            self._stack = None

    def __getitem__(self, index: Any) -> Any:
        holder = [self._dataset[index]]
        all_are_placed = self._placed == self._read < self._rows
        self._read += 1
        if all_are_placed and _is_large_c_array(holder[0]) and is_sole_owner(holder, 0):
            with stage("batchify"):
                return self._place(holder[0])
        return holder[0]

    def _place(self, item: np.ndarray) -> np.ndarray:
        """Copy an item to the next row and return that, or return an item that does not fit."""
        if self._stack is None:
            storage = self._pool.take(self._rows * item.nbytes)
            shape = self._rows, *item.shape
            self._stack = ArrayInBlock(shape, item.dtype, vars(storage)["_content"])
            self._stack.storage = storage
        row = np.asarray(self._stack)[self._placed]
        if (row.dtype.char, row.shape) != (item.dtype.char, item.shape):
            return item
        row[...] = item
        self._placed += 1
        return row

    def collate(self, items: list[Any]) -> np.ndarray:
        """Return the stack that holds all of the items, or else call `np.stack`."""
        if self._stack is not None and self._placed == len(items) == self._rows:
            return self._stack
        return np.stack(items)


def _is_large_c_array(value: Any) -> bool:
    """Whether it is a large array of plain numbers, whose stack NumPy lays out in C order."""
    if type(value) is not np.ndarray or not _is_large(value):
        return False
    return value.flags.c_contiguous and value.dtype.metadata is None


def _is_large(value: Any) -> bool:
    """Whether it is an array or tensor of plain numbers, and large enough for a block."""
    if type(value) is np.ndarray:
        return value.nbytes >= LARGE and value.dtype.kind in "biufc" and value.dtype.isnative
    return is_plain_tensor(value) and value.numel() * value.element_size() >= LARGE
