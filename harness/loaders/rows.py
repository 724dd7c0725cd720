"""Datasets whose exact types we know: they only read arrays in memory.

A subclass may do anything in `__getitem__`, so it is never taken for its base.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate
from torch.utils.data._utils import collate

_LARGE_ROW = 65_536  # bytes. For a larger one, the cost of asking for it alone does not count
_INDICES = list, tuple, range, np.ndarray, torch.Tensor


def is_plain_tensor(value: Any) -> bool:
    """Whether it is nothing but its values, dtype, shape and strides, in main memory."""
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    special = value.requires_grad or value.is_nested or value.is_quantized
    return not (special or value.is_conj() or value.is_neg())


def _is_plain_array(value: Any) -> bool:
    numbers = type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biufc"
    return numbers and value.dtype.isnative


def only_reads(dataset: Any) -> bool:
    """Whether an item is known to change nothing, and to draw no random number."""
    kind = type(dataset)
    if kind is range or is_plain_tensor(dataset) or _is_plain_array(dataset):
        return True
    if "__getitems__" in getattr(dataset, "__dict__", ()):
        return False
    if kind is TensorDataset:
        return all(map(is_plain_tensor, dataset.tensors))
    if kind is Subset:
        return type(dataset.indices) in _INDICES and only_reads(dataset.dataset)
    if kind is ConcatDataset or kind is getattr(data, "StackDataset", None):
        parts = dataset.datasets
        return all(map(only_reads, parts.values() if type(parts) is dict else parts))
    return False


def collates_by_default(loader: Any) -> bool:
    """Whether it makes batches, and none of the user's code takes part."""
    table = collate.default_collate_fn_map
    unchanged = all(getattr(each, "__module__", "") == collate.__name__ for each in table.values())
    batched = loader.batch_sampler is not None
    return batched and unchanged and loader.collate_fn is default_collate


class Rows:
    """Stands in for a dataset of small rows, and takes a batch from each array in one call.

    What `__getitems__` returns is the finished batch, so its collate function is `finished`.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @staticmethod
    def can_serve(loader: Any) -> bool:
        if loader.worker_init_fn or not (
            collates_by_default(loader) and only_reads(loader.dataset)
        ):
            return False
        _, source = _unwrapped(loader.dataset)
        return all(map(_has_small_rows, _arrays(source)))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        with suppress(IndexError, TypeError, ValueError):
            return self._gathered(indices)
        # Odd indices give torch's result, and bad ones its error.
        return default_collate([self.dataset[index] for index in indices])

    def _gathered(self, indices: Any) -> Any:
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
    return batch


def _unwrapped(dataset: Any) -> tuple[list[Subset], Any]:
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def _arrays(source: Any) -> Sequence[Any]:
    return source.tensors if type(source) is TensorDataset else [source]


def _has_small_rows(array: Any) -> bool:
    if is_plain_tensor(array):
        nbytes, contiguous = array.numel() * array.element_size(), array.is_contiguous()
    elif _is_plain_array(array):
        nbytes, contiguous = array.nbytes, array.flags.c_contiguous
    else:
        return False
    # With more axes, torch may stack the rows channels last.
    usual_layout = contiguous or array.ndim <= 2
    return usual_layout and array.ndim > 0 and nbytes < _LARGE_ROW * len(array)


def _whole_numbers(indices: Any) -> np.ndarray:
    rows = np.asarray(indices)
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise TypeError("the indices are not whole numbers")
    return rows


def _take(array: Any, rows: np.ndarray) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(array[rows]))
    index = torch.from_numpy(rows.astype(np.int64))
    return (array.index_select(0, index) if rows.min() >= 0 else array[index]).contiguous()
