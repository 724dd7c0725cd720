"""This recognises datasets that only read arrays in memory, and takes their rows in one call.

A subclass may do anything in `__getitem__`, so it is never taken for its base. Nor is a class
whose methods were patched.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from operator import length_hint
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torch.utils.data._utils import collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from loaderbench.loaders.stacking import BlockStacker, is_plain_tensor

_LARGE_ROW = 65_536  # bytes. For a larger one, the cost of asking for it alone does not count
FEWEST_ROWS = 16  # in a batch. Fewer are quicker to ask for one by one than to check and gather
_INDICES = list, tuple, range, np.ndarray, torch.Tensor
_READING = "__getitem__", "__getitems__", "__getattr__"  # the methods by which a batch is read


def _is_plain_array(value: Any) -> bool:
    """Whether it is a NumPy array or memory map of numbers in this machine's byte order."""
    numbers = type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc"
    return numbers and value.dtype.isnative


def _is_from(module: ModuleType, function: Any) -> bool:
    """Whether the module defines the function. A wrapper can copy names, but not the globals."""
    return type(function) is FunctionType and function.__globals__ is vars(module)


def _is_unpatched(dataset: Any) -> bool:
    """Whether a dataset of one of torch's classes is still read by torch's own methods."""
    methods = (getattr(type(dataset), name, None) for name in _READING)
    are_torchs = all(method is None or _is_from(data.dataset, method) for method in methods)
    return are_torchs and "__getitems__" not in getattr(dataset, "__dict__", ())


def only_reads(dataset: Any) -> bool:
    """Whether an item is known to change nothing, and to draw no random number."""
    kind = type(dataset)
    if kind is range or _is_plain_array(dataset):
        return True
    if is_plain_tensor(dataset):
        return vars(torch.Tensor).keys().isdisjoint(_READING)  # it inherits them from C++
    if kind.__module__ != data.dataset.__name__ or not _is_unpatched(dataset):
        return False
    if kind is TensorDataset:
        return all(is_plain_tensor(each) and only_reads(each) for each in dataset.tensors)
    if kind is Subset:
        return type(dataset.indices) in _INDICES and only_reads(dataset.dataset)
    if kind is ConcatDataset or kind is getattr(data, "StackDataset", None):
        parts = dataset.datasets
        return all(map(only_reads, parts.values() if type(parts) is dict else parts))
    return False


def stacks_as_torch_does() -> bool:
    """Whether `default_collate` still stacks tensors by torch's own function."""
    stack = collate.default_collate_fn_map.get(torch.Tensor)
    return stack is collate.collate_tensor_fn and _is_from(collate, stack)


def is_default_collate(function: Any) -> bool:
    """Whether it is torch's `default_collate`, and none of the user's code takes part in it."""
    parts = function, collate.collate, *collate.default_collate_fn_map.values()
    are_torchs = all(_is_from(collate, part) or type(part) is BlockStacker for part in parts)
    return are_torchs and function is collate.default_collate


def collates_by_default(loader: Any) -> bool:
    """Whether the loader makes batches, and by an unchanged `default_collate`."""
    return loader.batch_sampler is not None and is_default_collate(loader.collate_fn)


def is_numpys_stack(function: Any) -> bool:
    """Whether it is `np.stack` itself, and no wrapper that was patched in under that name."""
    return function is np.stack and type(function).__module__.startswith("numpy")


def reads_single_items(fetcher: Any) -> bool:
    """Whether one of torch's fetchers just collates `dataset[index]` for each index of a batch."""
    dataset = fetcher.dataset
    while type(dataset) is Subset and _is_unpatched(dataset):  # which only passes the indices on
        dataset = dataset.dataset
    one_by_one = isinstance(fetcher, _MapDatasetFetcher) and not hasattr(dataset, "__getitems__")
    return one_by_one and fetcher.auto_collation


def can_gather(dataset: Any, collate_fn: Any) -> bool:
    """Whether one call for each array gives just the batch that `collate_fn` makes of its rows."""
    if not (only_reads(dataset) and is_default_collate(collate_fn)):
        return False
    _, source = _unwrapped(dataset)
    return all(map(_has_small_rows, _arrays(source)))


def gather_rows(fetcher: Any) -> bool:
    """Make one of torch's fetchers gather rows, and return whether it can.

    A fetcher is private to its iterator. The loader and `get_worker_info` keep the dataset itself.
    """
    if not (fetcher.auto_collation and can_gather(fetcher.dataset, fetcher.collate_fn)):
        return False
    fetcher.dataset, fetcher.collate_fn = Rows(fetcher.dataset), finished
    return True


class Rows:
    """Reads a dataset of small rows for a fetcher, and takes a batch from each array in one call.

    What `__getitems__` returns is the finished batch, so its collate function is `finished`.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._collate_fn = dataset, collate.default_collate

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        # It is checked for each batch, as the loop may have changed the dataset.
        if length_hint(indices) >= FEWEST_ROWS and can_gather(self.dataset, self._collate_fn):
            with suppress(IndexError, TypeError, ValueError):
                return self._gathered(indices)
        # Odd indices give torch's result, and bad ones its error.
        return _MapDatasetFetcher(self.dataset, True, self._collate_fn, False).fetch(indices)

    def _gathered(self, indices: Any) -> Any:
        """Map the indices through any Subsets, and take those rows from each array."""
        subsets, source = _unwrapped(self.dataset)
        for subset in subsets:
            chosen = subset.indices
            if isinstance(chosen, np.ndarray | torch.Tensor):
                indices = np.asarray(chosen)[_whole_numbers(indices)]
            else:
                indices = [chosen[index] for index in indices]
        rows = _whole_numbers(indices)
        found = [_take(array, rows) for array in _arrays(source)]
        return found if type(source) is TensorDataset else found[0]


def finished(batch: Any) -> Any:
    """Return the batch as it is. This is the collate function for `Rows`."""
    return batch


def _unwrapped(dataset: Any) -> tuple[list[Subset], Any]:
    """Return the Subsets around a dataset, the outermost first, and the dataset inside them."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def _arrays(source: Any) -> Sequence[Any]:
    """Return the tensors of a TensorDataset, or else the source as the only array."""
    return source.tensors if type(source) is TensorDataset else [source]


def _has_small_rows(array: Any) -> bool:
    """Whether gathering this array's rows pays, and gives the strides that torch would."""
    if is_plain_tensor(array):
        size, strides = array.element_size(), array.stride()
    elif _is_plain_array(array):
        size, strides = array.itemsize, tuple(step / array.itemsize for step in array.strides)
    else:
        return False
    if array.ndim == 0 or not 0 < size * math.prod(array.shape[1:]) < _LARGE_ROW:
        return False
    if array.ndim <= 2:
        return all(step >= 0 and step == int(step) for step in strides[1:])  # as torch requires
    return strides == contiguous_strides(array.shape)  # or torch may stack them channels last


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a new tensor. `is_contiguous` allows others on axes of length 1."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _whole_numbers(indices: Any) -> np.ndarray:
    """Return the indices as an array of integers, or raise TypeError."""
    rows = np.asarray(indices)
    # To torch, a bool and a tensor of uint8 are masks.
    has_bools = isinstance(indices, list | tuple) and bool in set(map(type, indices))
    if rows.ndim != 1 or rows.dtype.kind != "i" or has_bools:
        raise TypeError("the indices are not whole numbers")
    return rows


def _take(array: Any, rows: np.ndarray) -> torch.Tensor:
    """Copy these rows of an array or tensor into a new, contiguous tensor."""
    if isinstance(array, np.ndarray):
        taken = torch.from_numpy(array[rows])
    else:
        index = torch.from_numpy(rows.astype(np.int64))
        if rows.min() >= 0:
            return array.index_select(0, index)
        taken = array[index]
    return taken.clone(memory_format=torch.contiguous_format)
