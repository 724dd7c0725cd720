"""Any value that a case gives, as arrays that another process can compare.

Of an object, only what it shows is taken: its repr, its items and its public attributes. Its
private state may differ between two revisions that behave alike, so that gets a hash of its own.
"""

import dataclasses
import io
import re
import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from loaderbench.batches import digest, is_tensor, leaves
from loaderbench.output import views
from loaderbench.output.differences import labelled

MOST_LEAVES = 200_000  # that are read of one value, so that an endless iterator ends
UNKNOWN = "unknown"  # in place of the hash of a private state that cannot be read
_NUMBERS = bool, int, float, complex, np.number, np.bool_
_SCALARS = (*_NUMBERS, str, bytes, bytearray, range, type(None), np.generic)  # repr shows all
# An address ends an object's default repr, or is as long as only one in a 64-bit process is.
_ADDRESS = re.compile(r" at 0x(?:[0-9a-fA-F]{10,16}\b|[0-9a-fA-F]+(?=>))")
_NAMED = type, FunctionType, ModuleType, Enum, PurePath, io.IOBase


class Attribute(str):
    """The key of an object's attribute. One that only one side has is no change of output."""

    def __repr__(self) -> str:
        return f"attribute {self!s}"


def as_arrays(
    value: Any, folders: Collection[str], name: str = "output"
) -> tuple[dict[str, np.ndarray], str]:
    """Return a value's arrays by their place, and a hash of what they leave out, if anything."""
    reader = _Reader(folders)
    found = leaves(value, children=reader.parts)
    arrays = {
        name + "".join(f"[{reader.text(key)}]" for key in keys): reader.array(leaf)
        for keys, leaf in islice(found, MOST_LEAVES)
    }
    if reader.is_cut or next(found, None) is not None:
        return arrays, UNKNOWN
    try:
        return arrays, digest(reader.objects) if reader.objects else ""
    except Exception:
        return arrays, UNKNOWN


def in_other_attributes(places: Collection[str], others: Collection[str]) -> set[str]:
    """Return the `places` that lie in an attribute which the same object lacks in `others`."""
    ordered = sorted(others)

    def has(start: str) -> bool:
        """Say whether any of the other side's places begins with `start`."""
        index = bisect_left(ordered, start)
        return index < len(ordered) and ordered[index].startswith(start)

    return {
        place
        for place in places
        if place not in others
        for key in re.finditer(r"\[attribute \w+\]", place)
        if has(place[: key.start()]) and not has(place[: key.end()])
    }


class _Reader:
    """Takes one value apart, and keeps the objects whose private state must be hashed."""

    def __init__(self, folders: Collection[str]) -> None:
        self._folders = folders
        self.objects: list[Any] = []  # that may hold more than they show
        self.is_cut = False  # whether a container had more than MOST_LEAVES items

    def parts(self, value: Any) -> Mapping[Any, Any] | None:
        """Return what a value holds, by key, or None for a leaf."""
        if (parts := views.parts_of(value)) is not None:
            return parts
        if isinstance(value, (*_SCALARS, np.ndarray, *_NAMED)) or is_tensor(value):
            return None
        if isinstance(value, Mapping):
            return {**value, **_public_attributes(value)} or None
        if isinstance(value, set | frozenset):
            return {"items": sorted(value, key=self.text)}
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return {**self._items(value), **{Attribute(n): at for at, n in enumerate(fields)}}
        if isinstance(value, list | tuple | deque | Iterator):
            return self._items(value) or None
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            public = {Attribute(n): getattr(value, n, None) for n in names if n[0] != "_"}
            if len(public) < len(names):
                self.objects.append(value)
            return public or None
        self.objects.append(value)
        return self._shown_by(value)

    def _items(self, items: Any) -> dict[int, Any]:
        """Number the items of an iterable, up to MOST_LEAVES of them."""
        found = dict(enumerate(islice(items, MOST_LEAVES)))
        self.is_cut |= len(found) == MOST_LEAVES
        return found

    def _shown_by(self, value: Any) -> dict[str, Any]:
        """Return an object's public face: its array, or its text, items and public attributes."""
        kind: Any = type(value)
        if isinstance(value, views.Lazy) or hasattr(kind, "__dask_graph__"):
            return {"type": "not computed"}
        if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
            with suppress(Exception):
                return {"values": np.asarray(value)}
        shown: dict[str, Any] = {}
        with suppress(Exception):
            if kind.__repr__ is not object.__repr__:
                shown["repr"] = with_rounded_decimals(repr(value))
            elif kind.__str__ is not object.__str__:
                shown["str"] = with_rounded_decimals(str(value))
        with suppress(Exception):
            if isinstance(value, Collection):
                shown["items"] = list(self._items(value).values())
        return shown | _public_attributes(value) or {"type": kind.__name__}

    def array(self, leaf: Any) -> np.ndarray:
        """Copy a leaf into an array. A leaf that is neither numbers nor bytes becomes its text."""
        if is_tensor(leaf):
            return array_of_tensor(leaf)
        if isinstance(leaf, str):
            return np.array(self._cleaned(leaf).replace("\0", "\\0"))  # NumPy drops a last one
        if isinstance(leaf, bytes | bytearray):
            return np.frombuffer(bytes(leaf), np.uint8)
        is_list = isinstance(leaf, list | tuple)
        if is_list and all(isinstance(item, _NUMBERS) for item in leaf):
            leaf = np.array(leaf)
        if isinstance(leaf, (*_NUMBERS, np.ndarray, np.generic)):
            array = np.array(leaf)  # a copy, as the case may use the memory again
            if array.dtype.kind == "U":
                return np.array([*map(self._cleaned, array.ravel().tolist())]).reshape(array.shape)
            if not array.dtype.hasobject:
                return array
            leaf = array.tolist()  # the worker cannot import the library's classes
        if isinstance(leaf, list | tuple) and not all(isinstance(x, _SCALARS) for x in leaf):
            self.objects.append(leaf)
        return np.array(self.text(leaf))

    def text(self, value: Any) -> str:
        """Return a value's cleaned repr, in which NumPy 1 and 2 write their scalars alike."""
        return self._cleaned(repr(value.item() if isinstance(value, np.generic) else value))

    def _cleaned(self, text: str) -> str:
        return without_run_details(text, self._folders)


def without_run_details(text: str, folders: Collection[str]) -> str:
    """Remove what differs between any two runs: these folders, and the addresses of objects.

    The numbers of lines in those folders go too, since any edit moves them.
    """
    for folder in folders:
        if folder in text:
            text = re.sub(rf'({re.escape(folder)}[^\n"]*?\.py)(:|", line )\d+', r"\1", text)
            text = text.replace(folder, "")
    return _ADDRESS.sub("", text) if " at 0x" in text else text


def _public_attributes(value: Any) -> dict[Any, Any]:
    """Return the public attributes that an object holds itself."""
    # What the class knows too may be a cache, such as that of a cached_property.
    return {
        Attribute(name): held
        for name, held in getattr(value, "__dict__", {}).items()
        if str(name)[:1] != "_" and not hasattr(getattr(type(value), str(name), None), "__get__")
    }


def array_of_tensor(tensor: Any) -> np.ndarray:
    """Copy any kind of tensor into a dense array that is labelled with the tensor's type."""
    torch = sys.modules["torch"]
    if tensor.is_nested:
        tensor = torch.cat([part.ravel() for part in tensor.unbind()])
    dense, epsilon = tensor.detach().to_dense().cpu().resolve_conj(), None
    if dense.is_floating_point() and dense.element_size() < 4:  # NumPy lacks most of these types
        dense, epsilon = dense.float(), torch.finfo(dense.dtype).eps
    return labelled(np.array(dense.numpy()), str(tensor.dtype), epsilon)


def with_rounded_decimals(text: str) -> str:
    """Round each long decimal to six digits, so that the order of a sum makes no difference."""
    return re.sub(r"\d+\.\d{7,}", lambda number: f"{float(number[0]):.6g}", text)
