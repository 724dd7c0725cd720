"""This is the one walker of nested batches, with what is built on it. It works without torch."""

import copy
import dataclasses
import hashlib
import io
import pickle
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

_PLAIN = np.ndarray, str, bytes, int, float, type, type(None)
_COLLECTIONS = list, tuple, deque, set, frozenset
_DEEPEST = 64  # levels. What lies deeper is one leaf
# A batch may hold one object many times, or refer to itself. It is walked again as if it held
# copies, but only for so many steps in all, so that the time is linear in its size.
_MOST_REPEATS = 2000
_LONG_LIST = 16  # members. A longer list of numbers or words takes longer to walk than to load


class SameAs(str):
    """The leaf that stands for a container which was walked before, and says where."""


def is_tensor(value: Any) -> bool:
    """Whether it is a torch tensor. This does not import torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _children(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container or a record of tensors holds, by key, or None for a leaf."""
    if isinstance(value, _PLAIN) or is_tensor(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _COLLECTIONS):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    fields = getattr(value, "__dict__", {})
    is_record = isinstance(value, SimpleNamespace) or any(map(is_tensor, fields.values()))
    return fields if is_record else None


def _is_mutable(container: Any) -> bool:
    """Whether its copy can be made first, and be given other children afterwards."""
    if isinstance(container, dict | UserDict | list | deque):
        return True
    return not isinstance(container, (Mapping, *_COLLECTIONS))


def _refill(container: Any, children: dict[Any, Any]) -> None:
    """Set these children in a mutable container, or these attributes on an object."""
    for key, child in children.items():
        if isinstance(container, dict | UserDict | list | deque):
            container[key] = child
        else:
            object.__setattr__(container, key, child)  # frozen dataclasses too


def _rebuilt(container: Any, children: dict[Any, Any]) -> Any:
    """Return an immutable container with other children, of the same type if that can be built."""
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return type(container)(*children.values())
    content = children if isinstance(container, Mapping) else list(children.values())
    try:
        return type(container)(content)
    except TypeError:
        return content


def map_leaves(change: Callable[[Any], Any], value: Any, method: str = "") -> Any:
    """Return a copy of `value` with `change` applied to each leaf, in containers of the same types.

    A container that it holds twice is copied once, so a graph keeps its shape. An object that has
    `method` is a leaf: it knows best how to move or pin itself.
    """
    copies: dict[int, tuple[Any, Any]] = {}  # each with its original, whose id must stay taken
    unfilled: deque[tuple[Any, Mapping[Any, Any]]] = deque()

    def mapped(part: Any) -> Any:
        if id(part) in copies:
            return copies[id(part)][1]
        if hasattr(type(part), method) or (children := _children(part)) is None:
            return change(part)
        if _is_mutable(part):
            twin = copy.copy(part)
            unfilled.append((twin, children))
        else:
            copies[id(part)] = part, part  # in case that it is found inside itself
            twin = _rebuilt(part, {key: mapped(child) for key, child in children.items()})
        copies[id(part)] = part, twin
        return twin

    result = mapped(value)
    while unfilled:  # and not by recursion, as a chain of objects may be long
        twin, children = unfilled.popleft()
        _refill(twin, {key: mapped(child) for key, child in children.items()})
    return result


def leaves(
    value: Any,
    repeats: int = _MOST_REPEATS,
    children: Callable[[Any], Mapping[Any, Any] | None] = _children,
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each leaf, after the keys that lead to it, level by level.

    Containers that come again are walked again for `repeats` steps, and are then a `SameAs`.
    `children` says what a container holds.
    """
    walked: dict[int, tuple[Any, tuple[Any, ...]]] = {}  # with the keys to their first place
    waiting: deque[tuple[tuple[Any, ...], Any]] = deque([((), value)])
    while waiting:
        keys, part = waiting.popleft()
        if id(part) in walked:
            first = walked[id(part)][1]
            is_inside_itself = keys[: len(first)] == first
            if is_inside_itself or repeats <= 0:
                yield keys, SameAs(f"the same object as at {first}")
                continue
        long = isinstance(part, list | tuple) and len(part) > _LONG_LIST
        whole = len(keys) == _DEEPEST or (long and isinstance(part[0], int | float | str))
        if whole or (held := children(part)) is None:
            yield keys, part
            continue
        if id(part) in walked:
            repeats -= len(held)
        walked.setdefault(id(part), (part, keys))
        waiting.extend(((*keys, key), child) for key, child in held.items())


def arrays(output: Any) -> dict[str, np.ndarray]:
    """Return every leaf as an array, by its place, such as output['screen'][0]."""
    return {
        "output" + "".join(f"[{key!r}]" for key in keys): np.asarray(leaf)
        for keys, leaf in leaves(output)
    }


def size_of(
    batch: Any, batch_size: int | None, stacked: bool = False
) -> tuple[int | None, int | None]:
    """Return a batch's number of items and of bytes, each None where it is in doubt.

    The first axis may be time, or hold the parts of many items. It counts items if the batch is
    known to be `stacked`, if it is `batch_size` long, or if it has a label for each row.
    """
    found = [(keys, leaf, _bytes(leaf)) for keys, leaf in leaves(batch, repeats=0)]
    sizes = [nbytes for _, _, nbytes in found if nbytes is not None]
    shapes = {keys: shape for keys, leaf, nbytes in found if nbytes and (shape := _shape(leaf))}
    lengths = {int(shape[0]) for shape in shapes.values()}
    items = lengths.pop() if len(lengths) == 1 else None
    if batch_size is not None:
        if type(batch) is list and len(batch) == batch_size and not stacked:
            items = batch_size  # left as a list of items
        elif stacked and not sizes:
            items = _count_texts(batch)
        known = items == batch_size or (stacked and (items or 0) <= batch_size)
    else:
        known = stacked or _has_a_label_for_each_row(shapes)
    return items if known else None, sum(sizes) if sizes else None


def _count_texts(batch: Any) -> int | None:
    """Count the items of a batch without arrays: a list of words, or one list for each field."""
    parts = _children(batch)
    if not parts:
        return None
    fields = [part for part in parts.values() if _children(part)]
    return len(fields[0] if fields else batch)


def _has_a_label_for_each_row(shapes: Mapping[tuple[Any, ...], tuple[int, ...]]) -> bool:
    """Whether arrays of these shapes, by their keys, are a vector beside arrays with more axes.

    Several nested groups of such arrays are batches of several loaders, and do not count.
    """
    axes = {len(shape) for shape in shapes.values()}
    groups = {keys[0] for keys, shape in shapes.items() if len(keys) > 1 and len(shape) > 1}
    return 1 in axes and len(axes) > 1 and len(groups) <= 1


def _shape(leaf: Any) -> tuple[int, ...]:
    """Return a leaf's shape, which is empty if it has none or is a nested tensor."""
    return () if getattr(leaf, "is_nested", False) else tuple(getattr(leaf, "shape", ()))


def _bytes(leaf: Any) -> int | None:
    """Return the size of a tensor, an array or bytes, and None for any other leaf."""
    if isinstance(leaf, bytes | bytearray):
        return len(leaf)
    if is_tensor(leaf):  # old and sparse tensors have no nbytes
        return int(leaf.element_size() * leaf.numel())
    is_array = isinstance(getattr(leaf, "shape", None), tuple)
    return int(getattr(leaf, "nbytes", 0)) if is_array else None


def pinned(batch: Any) -> Any:
    """Return the batch in page-locked memory. What is there already is not copied."""

    def pin(leaf: Any) -> Any:
        if is_tensor(leaf) and leaf.device.type != "cpu":
            return leaf
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

    return map_leaves(pin, batch, "pin_memory")


def digest(batch: Any) -> str:
    """Return a hash of a batch's structure, types and values, whatever its layout in memory."""
    with suppress(_Tangled, RecursionError, ValueError):  # the last two are pickle's, at a cycle
        return _Hasher(as_a_tree=True).hash(batch)
    return _Hasher(as_a_tree=False).hash(batch)


class _Tangled(Exception):
    """A batch holds its objects too many times over to be read as a tree."""


class _Hasher(pickle.Pickler):
    """Hashes a batch's pickle, which also reaches tensors inside what `leaves` leaves whole."""

    def __init__(self, as_a_tree: bool) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.fast = as_a_tree  # so that it does not matter which equal values are one object
        self._seen: dict[int, Any] = {}
        self._repeats = 0

    def hash(self, batch: Any) -> str:
        self.dump(batch)
        return hashlib.sha1(self._stream.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> str | None:
        """Give pickle a hash in place of a tensor or an array, and None for other values."""
        if is_tensor(value):
            dense = value.detach().to_dense().cpu().resolve_conj().contiguous()
            flat = dense.as_strided([dense.numel()], [1])  # one element may have any stride
            content = flat.view(sys.modules["torch"].uint8).numpy()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        elif isinstance(value, MappingProxyType):
            return digest(dict(value))
        else:
            if self.fast and not isinstance(value, _PLAIN):
                self._count(value)
            return None
        return f"{value.dtype} {tuple(value.shape)} {hashlib.sha1(content.data).hexdigest()}"

    def _count(self, value: Any) -> None:
        """Count an object that pickle meets again, and raise `_Tangled` after too many."""
        self._repeats += id(value) in self._seen
        self._seen[id(value)] = value
        if self._repeats > _MOST_REPEATS:
            raise _Tangled


def leaf_digests(item: Any) -> list[str]:
    """Return a digest for each leaf. It is empty for a leaf that cannot be pickled."""

    def of(leaf: Any) -> str:
        with suppress(Exception):
            return digest(leaf)
        return ""

    with suppress(Exception):
        return [of(leaf) for _, leaf in leaves(item)]
    return []
