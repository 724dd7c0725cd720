"""A result becomes bytes, from which any number of copies are made with its types and strides.

Pickle does the work, except for arrays and tensors. NumPy's own pickle drops the strides of a
view, and torch's is slow and holds all of the storage that a view is taken from.
"""

import io
import pickle
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

# A copy leaves the same gaps between its values as the original. Those of a view into a much larger
# array, such as one column of a table, would make each copy as large as that array. They are
# closed, and the order of the axes is kept, if the view spans more than both of these.
_WIDEST_SPAN = 4  # times its own bytes
_SLIGHT_SPAN = 1_000_000  # bytes
_SMALL = 32_768  # bytes of a tensor, up to which making it takes longer than copying its values


def as_bytes(value: Any) -> bytes:
    stream = io.BytesIO()
    LayoutPickler(stream).dump(value)
    return stream.getvalue()


copy_from = pickle.loads


class LayoutPickler(pickle.Pickler):
    """Pickles only the values that an array or a tensor shows, along with its strides."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            is_simple = value.dtype.isbuiltin == 1  # then its name says all, and is quicker to read
            dtype = value.dtype.char if is_simple else value.dtype
            return _array, (kind is np.memmap, dtype, *_taken_apart(value))
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and _is_only_values(value, torch):
            dense = (
                torch.Tensor.as_subclass(value, torch.Tensor) if kind is not torch.Tensor else value
            )
            array = _as_array(dense, torch)
            is_bare = kind is torch.Tensor and not vars(value)
            is_quick = array.nbytes <= _SMALL and array.flags.c_contiguous
            if is_bare and is_quick and dense.dtype in _numpys_types(torch):
                return _small_tensor, (
                    array.shape,
                    array.dtype.char,
                    bytearray(array.data),
                    0,
                    array.strides,
                )
            layout = _taken_apart(array)
            arguments = str(dense.dtype).removeprefix("torch."), *layout
            if is_bare:
                return _tensor, arguments
            return _tensor_of_class, (kind, vars(value), *arguments)
        return NotImplemented


def _is_only_values(tensor: Any, torch: Any) -> bool:
    """Say whether a tensor is no more than its class, its attributes and its values in memory."""
    kind = type(tensor)
    own = "__reduce_ex__", "__torch_dispatch__", "__setstate__"
    if kind is not torch.Tensor and any(
        getattr(kind, name, None) != getattr(torch.Tensor, name, None) for name in own
    ):
        return False
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and tensor.numel()
    return bool(is_dense) and not (
        tensor.requires_grad
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
    )


def _as_array(tensor: Any, torch: Any) -> np.ndarray:
    """View a tensor as an array. A type that NumPy lacks is viewed as integers of its size."""
    try:
        return tensor.numpy()
    except TypeError:
        return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()


def _taken_apart(array: np.ndarray) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """Return an array's values in the order of its memory, its shape, and the strides of a copy."""
    strides = array.strides
    if array.flags.c_contiguous:
        in_order = array
    else:
        axes = _outermost_first(strides)
        in_order = array.transpose(axes)
        if _span(array.shape, strides, array.itemsize) > max(
            _WIDEST_SPAN * array.nbytes, _SLIGHT_SPAN
        ):
            closed = np.empty(in_order.shape, array.dtype).strides
            strides = tuple(closed[axes.index(axis)] for axis in range(array.ndim))
    values = np.ascontiguousarray(in_order).reshape(-1).view(np.uint8)
    return pickle.PickleBuffer(values.data), array.shape, strides


def _outermost_first(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """Count the bytes from an array's first value in memory to the end of its last."""
    return itemsize + sum(
        abs(step) * (length - 1) for length, step in zip(shape, strides, strict=True)
    )


def _fill(array: np.ndarray, values: bytes) -> None:
    """Write the values from `_taken_apart` into a new array that has the strides from it."""
    if not array.flags.c_contiguous:
        array = array.transpose(_outermost_first(array.strides))
    array[...] = np.ndarray(array.shape, array.dtype, values)


def _array(
    is_memmap: bool, dtype: Any, values: bytes, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    array = np.empty(shape, dtype)
    if array.strides != strides:
        memory = np.empty(_span(shape, strides, array.itemsize), np.uint8)
        backwards = (
            step * (1 - length) for length, step in zip(shape, strides, strict=True) if step < 0
        )
        array = np.ndarray(shape, dtype, memory, sum(backwards), strides)
    _fill(array, values)
    return array.view(np.memmap) if is_memmap else array


@cache
def _numpys_types(torch: Any) -> set[Any]:
    """Return the usual ones of torch's types that NumPy has too."""
    names = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
    return {getattr(torch, name) for name in names}


def _small_tensor(*layout: Any) -> Any:
    """Make a tensor on the bytes that pickle has just made, in a third of the time of `_tensor`."""
    return _torch().from_numpy(np.ndarray(*layout))


@cache
def _torch() -> Any:
    return import_module("torch")


def _tensor(dtype: str, values: bytes, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Make a tensor in torch's own memory, which is aligned as the original's was."""
    torch = _torch()
    kind = getattr(torch, dtype)
    steps = [step // kind.itemsize for step in strides]
    tensor = torch.empty_strided(shape, steps, dtype=kind, device="cpu")
    _fill(_as_array(tensor, torch), values)
    return tensor


def _tensor_of_class(kind: type, attributes: dict[str, Any], *arguments: Any) -> Any:
    tensor = _tensor(*arguments).as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
