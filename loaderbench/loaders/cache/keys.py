"""The arguments of a call become a key, by their types and values."""

from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from loaderbench.batches import digest, is_tensor

_SIMPLE = frozenset({int, str, bool, float, complex, bytes, type(None), range})  # repr shows all
KINDS = "numbers, strings, paths, arrays, and tuples, lists and dicts of these"


class NoKey(Exception):
    """An argument cannot be a key. The message is the name of its type."""


def key_of(value: Any) -> str:
    """Return a text that is the same for two arguments only if their types and values are."""
    kind = type(value)
    if kind in _SIMPLE:
        return repr(value)
    if (parts := _parts_of(value)) is not None:
        return f"{kind.__qualname__}({','.join(map(key_of, parts))})"
    if not _is_a_value(value):
        raise NoKey(kind.__qualname__)
    if isinstance(value, np.generic):
        return f"{value.dtype} {value.tobytes()!r}"
    shown = repr(value) if isinstance(value, PurePath | Enum) else digest(value)
    return f"{kind.__qualname__} {shown}"


def are_simple(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Say whether these are only such arguments as no call can change."""
    return not kwargs and _SIMPLE.issuperset(map(type, args))


def can_be_key(value: Any) -> bool:
    """Say whether `key_of` would take this value, without reading any array in it."""
    if (parts := _parts_of(value)) is not None:
        return all(map(can_be_key, parts))
    return type(value) in _SIMPLE or _is_a_value(value)


def _parts_of(value: Any) -> Any:
    """Return the members of a plain container, or None for anything else."""
    kind = type(value)
    if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return value
    if kind is slice:
        return value.start, value.stop, value.step
    return value.items() if kind is dict else None


def _is_a_value(value: Any) -> bool:
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return not value.dtype.hasobject
    return isinstance(value, PurePath | Enum) or is_tensor(value)
