"""The one walker of nested batches, and what is built on it. It works without torch."""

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
_DEEPEST = 8  # an object may refer to itself


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _children(value: Any) -> Mapping[Any, Any] | None:
    """What a container or a record of tensors holds, by key, position or name. None for a leaf."""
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


def _with_children(value: Any, children: dict[Any, Any]) -> Any:
    """A copy of `value`, of the same type where that can be built, that holds other children."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*children.values())
    if isinstance(value, dict | UserDict):
        mapping = copy.copy(value)
        for key, child in children.items():
            mapping[key] = child
        return mapping
    if isinstance(value, (Mapping, *_COLLECTIONS)):
        content = children if isinstance(value, Mapping) else list(children.values())
        try:
            return type(value)(content)  # type: ignore[call-arg]
        except TypeError:
            return content
    record = copy.copy(value)
    for name, child in children.items():
        object.__setattr__(record, name, child)  # frozen dataclasses too
    return record


def map_leaves(change: Callable[[Any], Any], value: Any, method: str = "") -> Any:
    """`value` with each leaf changed, in containers of the same types. The original is kept.

    An object that has `method` is a leaf: it knows best how to move or pin itself.
    """
    if hasattr(type(value), method) or (children := _children(value)) is None:
        return change(value)
    changed = {key: map_leaves(change, child, method) for key, child in children.items()}
    return _with_children(value, changed)


def leaves(value: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf, after the keys that lead to it."""
    # Walking a long list of numbers or words would take longer than loading it.
    long = isinstance(value, list | tuple) and len(value) > 16
    whole = len(keys) == _DEEPEST or (long and isinstance(value[0], int | float | str))
    if whole or (children := _children(value)) is None:
        yield keys, value
    else:
        for key, child in children.items():
            yield from leaves(child, (*keys, key))


def arrays(output: Any) -> dict[str, np.ndarray]:
    """Every leaf as an array, by its place, such as output['screen'][0]."""
    return {
        "output" + "".join(f"[{key!r}]" for key in keys): np.asarray(leaf)
        for keys, leaf in leaves(output)
    }


def size_of(
    batch: Any, batch_size: int | None, stacked: bool = False
) -> tuple[int | None, int | None]:
    """Items and bytes, each None where it is in doubt.

    The first axis may be time, or hold the parts of many items. It counts items if the batch is
    known to be `stacked`, if it is `batch_size` long, or if it has a label for each row.
    """
    found = [(keys, leaf, _bytes(leaf)) for keys, leaf in leaves(batch)]
    sizes = [nbytes for _, _, nbytes in found if nbytes is not None]
    shapes = {keys: shape for keys, leaf, nbytes in found if nbytes and (shape := _shape(leaf))}
    lengths = {int(shape[0]) for shape in shapes.values()}
    items = lengths.pop() if len(lengths) == 1 else None
    if batch_size is not None:
        if type(batch) is list and len(batch) == batch_size != items and not stacked:
            items = batch_size  # left as a list of items
        elif stacked and not sizes:  # words, in a list or in one for each field
            texts = [part for part in (_children(batch) or {}).values() if _children(part)]
            items = len(texts[0] if texts else batch) if _children(batch) else None
        known = items == batch_size or (stacked and (items or 0) <= batch_size)
    else:
        ranks = {len(shape) for shape in shapes.values()}
        zipped = len({keys[0] for keys, shape in shapes.items() if keys[1:] and len(shape) > 1}) > 1
        known = stacked or (1 in ranks and len(ranks) > 1 and not zipped)
    return items if known else None, sum(sizes) if sizes else None


def _shape(leaf: Any) -> tuple[int, ...]:
    return () if getattr(leaf, "is_nested", False) else tuple(getattr(leaf, "shape", ()))


def _bytes(leaf: Any) -> int | None:
    if isinstance(leaf, bytes | bytearray):
        return len(leaf)
    if is_tensor(leaf):  # old and sparse tensors have no nbytes
        return int(leaf.element_size() * leaf.numel())
    is_array = isinstance(getattr(leaf, "shape", None), tuple)
    return int(getattr(leaf, "nbytes", 0)) if is_array else None


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory. What is there already is not copied."""

    def pin(leaf: Any) -> Any:
        if is_tensor(leaf) and leaf.device.type != "cpu":
            return leaf
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf

    return map_leaves(pin, batch, "pin_memory")


def digest(batch: Any) -> str:
    """Of a batch's structure, types and values, whatever its layout in memory."""

    # pickle also reaches the tensors inside a leaf, which `leaves` leaves whole.
    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            if is_tensor(value):
                flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
                content = flat.view(sys.modules["torch"].uint8).numpy()
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            else:
                return digest(dict(value)) if isinstance(value, MappingProxyType) else None
            return f"{value.dtype} {tuple(value.shape)} {hashlib.sha1(content.data).hexdigest()}"

    pickler = Pickler(stream := io.BytesIO())
    pickler.fast = True  # or equal values differ by which of them are the same object
    pickler.dump(batch)
    return hashlib.sha1(stream.getvalue()).hexdigest()


def leaf_digests(item: Any) -> list[str]:
    """One for each leaf. It is empty for a leaf that cannot be pickled, and so not compared."""

    def of(leaf: Any) -> str:
        with suppress(Exception):
            return digest(leaf)
        return ""

    with suppress(Exception):
        return [of(leaf) for _, leaf in leaves(item)]
    return []
