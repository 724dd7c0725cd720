"""Reaching the tensors of a batch, however they are nested."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_PLAIN = (torch.Tensor, np.ndarray, str, bytes, int, float, type, type(None))


def map_leaves(change: Callable[[Any], Any], value: Any, method: str = "") -> Any:
    """`value` with each leaf changed, in containers of the same types. The original is kept.

    An object that has `method` is a leaf: it knows best how to move or pin itself.
    """
    if isinstance(value, _PLAIN) or hasattr(type(value), method):
        return change(value)

    def visit(child: Any) -> Any:
        return map_leaves(change, child, method)

    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, child in value.items():
            mapping[key] = visit(child)
        return mapping
    if isinstance(value, Mapping):
        return _like(value, {key: visit(child) for key, child in value.items()})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(visit, value))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return _like(value, [visit(child) for child in value])
    if fields := _fields(value):
        record = copy.copy(value)
        for name, child in fields.items():
            object.__setattr__(record, name, visit(child))  # frozen dataclasses too
        return record
    return change(value)


def _like(original: Any, content: Any) -> Any:
    try:
        return type(original)(content)
    except TypeError:
        return content


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of an object that is a record of tensors; nothing for any other."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    fields = getattr(value, "__dict__", {})
    holds_tensors = any(isinstance(child, torch.Tensor) for child in fields.values())
    return fields if holds_tensors or isinstance(value, SimpleNamespace) else {}


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory. What is there already is not copied."""

    def pin(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device.type != "cpu":
            return leaf
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

    return map_leaves(pin, batch, "pin_memory")
