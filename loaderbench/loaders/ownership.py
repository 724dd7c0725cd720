"""This tells whether anything else can reach a value. If not, a copy cannot be told from it.

A value's references are counted and compared with those of a new value in the same position, so
nothing here depends on how a release of Python or torch counts. Values are named by their holder
and their key, since a variable would be one more reference.
"""

import sys
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch

# Older builds of torch do not tell. With those, every tensor may have other owners.
_TORCH_COUNTS = (
    hasattr(torch._C, "_storage_Use_Count")
    and hasattr(torch.Tensor, "_use_count")
    and hasattr(torch.UntypedStorage, "resizable")
)


def is_sole_owner(holder: Any, key: Any) -> bool:
    """Whether `holder[key]` is the only way to that value, and to the memory of a tensor or array.

    Of a container it says nothing about the children. A storage's memory may be another object's.
    """
    kind: type = type(holder[key])
    if kind in (torch.Tensor, torch.UntypedStorage) and not _TORCH_COUNTS:
        return False
    if kind is np.ndarray and not holder[key].flags.owndata:
        return False
    # Only memory that torch allocated, and that NumPy has never seen, can be resized.
    if kind is torch.Tensor and not holder[key].untyped_storage().resizable():
        return False
    return _references(holder, key) in _references_of_new(kind)


@cache
def _references_of_new(kind: type) -> set[tuple[int, ...]]:
    """Return the counts that `_references` gives for a value that has only one owner."""
    new: list[Any]
    if kind is torch.Tensor:
        new = [torch.empty(1, device="cpu"), torch.empty(1, device="cpu")[:]]
    elif kind is torch.UntypedStorage:
        new = [torch.UntypedStorage()]
    else:
        new = [np.empty(1)]  # every other object is counted alike
    return {_references(new, position) for position in range(len(new))}


def _references(holder: Any, key: Any) -> tuple[int, ...]:
    """Count the references in Python and in C++: to a value, and to what holds its memory."""
    counts = [sys.getrefcount(holder[key])]
    value = holder[key]
    if type(value) is torch.UntypedStorage:
        return *counts, torch._C._storage_Use_Count(value._cdata)
    counts.append(weakref.getweakrefcount(value))
    if type(value) is torch.Tensor:
        counts.append(value._use_count())  # type: ignore[attr-defined]
        for part in value.untyped_storage(), value._base:
            counts += () if part is None else _references([part], 0)
    return tuple(counts)
