"""How many items and bytes a batch holds, where that can be known."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

_DEEPEST = 8


def size_of(batch: Any, batch_size: int | None) -> tuple[int | None, int | None]:
    """Items and bytes. Arrays that agree on their first axis give the number of items."""
    leaves = list(_leaves(batch, _DEEPEST))
    sizes = [_bytes(leaf) for leaf in leaves]
    lengths = {int(leaf.shape[0]) for leaf in leaves if len(getattr(leaf, "shape", ()))}
    items = lengths.pop() if len(lengths) == 1 else None
    if batch_size is not None:
        if type(batch) is list and (len(batch) == batch_size != items or not leaves):
            items = len(batch)  # left as a list of items
        if items is not None and items > batch_size:
            items = None
    return items, sum(sizes) if sizes else None


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, bytes | bytearray) or isinstance(getattr(value, "shape", None), tuple):
        yield value
    elif depth:
        for part in _parts(value):
            yield from _leaves(part, depth - 1)


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        # Walking a long list of numbers or words would take longer than loading it.
        return () if len(value) > 16 and isinstance(value[0], int | float | str) else value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _bytes(leaf: Any) -> int:
    if isinstance(leaf, bytes | bytearray):
        return len(leaf)
    if hasattr(leaf, "element_size"):  # old and sparse torch tensors have no nbytes
        return int(leaf.element_size() * leaf.numel())
    return int(getattr(leaf, "nbytes", 0))
