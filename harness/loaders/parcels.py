"""A batch on its way from a worker: a pickle, with the bytes of its tensors set apart.

Tensors keep their strides, and those that overlap in the worker overlap in the consumer, as with
torch. Large ones travel in the worker's blocks, and small ones in the message.
"""

import ctypes
import io
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.loaders.blocks import Borrower, Loan, Pool
from harness.loaders.rows import is_plain_tensor

LARGE = 32_768  # bytes. Less is quicker through the pipe
_ALIGNMENT = 64  # bytes, as torch's allocator gives. Some kernels round by it
_SPARSEST = 8  # times the bytes that are wanted. A larger stretch of memory is not sent whole


class Layout(NamedTuple):
    """Where a tensor lies in one of a parcel's regions."""

    region: int
    dtype: torch.dtype
    offset: int  # in elements
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True)
class Parcel:
    worker: int
    pickled: bytes  # with a number in place of each tensor
    layouts: dict[int, Layout]  # by those numbers
    regions: list[Loan | bytes]
    dropped_blocks: list[int]


class _Span(NamedTuple):
    """The bytes of its storage that a tensor's elements lie between."""

    start: int
    end: int
    number: int
    tensor: torch.Tensor


def pack(message: Any, pool: Pool) -> Parcel:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(message)
    by_storage = defaultdict(list)
    for number, tensor in enumerate(pickler.tensors):
        by_storage[tensor.untyped_storage()._cdata].append(_span(number, tensor))

    layouts: dict[int, Layout] = {}
    regions: list[Loan | bytes] = []
    for spans in by_storage.values():
        for region, start, inside in _regions(spans, pool):
            for span in inside:
                tensor = span.tensor
                offset = (span.start - start) // tensor.element_size()
                shape, stride = tuple(tensor.shape), tensor.stride()
                layouts[span.number] = Layout(len(regions), tensor.dtype, offset, shape, stride)
            regions.append(region)
    return Parcel(os.getpid(), stream.getvalue(), layouts, regions, pool.end_batch())


def unpack(parcel: Parcel, borrower: Borrower) -> Any:
    storages = [
        borrower.receive(region) if isinstance(region, Loan) else _from_bytes(region)
        for region in parcel.regions
    ]
    borrower.forget(parcel.dropped_blocks)
    unpickler = _Unpickler(io.BytesIO(parcel.pickled))
    unpickler.tensors = {
        number: torch.empty(0, dtype=dtype, device="cpu").set_(storages[region], *place)
        for number, (region, dtype, *place) in parcel.layouts.items()
    }
    return unpickler.load()


def _span(number: int, tensor: torch.Tensor) -> _Span:
    if tensor.numel() == 0:
        return _Span(0, 0, number, tensor)
    first, size = int(tensor.storage_offset()), tensor.element_size()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = first + sum((length - 1) * stride for length, stride in steps)
    return _Span(first * size, (last + 1) * size, number, tensor)


def _regions(spans: list[_Span], pool: Pool) -> Iterator[tuple[Loan | bytes, int, list[_Span]]]:
    """For the tensors of one storage: each region, where it starts, and the tensors in it."""
    storage = spans[0].tensor.untyped_storage()
    if pool.can_lend(storage):
        yield pool.lend(storage), 0, spans
        return
    for group in _overlapping(spans):
        start = group[0].start - group[0].start % _ALIGNMENT
        end = max(span.end for span in group)
        if not _is_sparse(end - start, sum(_nbytes(span.tensor) for span in group)):
            yield _copied(storage.data_ptr() + start, end - start, pool), start, group
            continue
        for span in group:  # such as a column of a large table
            dense = _span(span.number, span.tensor.clone())
            yield _copied(dense.tensor.data_ptr(), dense.end, pool), 0, [dense]


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    end = 0
    for span in sorted(spans):
        if span.start >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.end)
    return groups


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_sparse(stretch: int, wanted: int) -> bool:
    return stretch > _SPARSEST * wanted + 4096


def _copied(address: int, nbytes: int, pool: Pool) -> Loan | bytes:
    if nbytes < LARGE:
        return ctypes.string_at(address, nbytes)
    storage = pool.take(nbytes)
    ctypes.memmove(storage.data_ptr(), address, nbytes)
    return pool.lend(storage)


def _from_bytes(content: bytes) -> torch.UntypedStorage:
    storage = torch.empty(len(content), dtype=torch.uint8, device="cpu").untyped_storage()
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


class _Pickler(ForkingPickler):
    """Sets tensors aside. What it does not know goes as torch would send it."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[torch.Tensor] = []
        self._left_to_torch: set[int] = set()  # storages

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if type(value) is torch.UntypedStorage:
            return self._reduce_storage(value)
        if type(value) is np.ndarray and value.nbytes >= LARGE:
            return self._reduce_array(value)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if is_plain_tensor(tensor) and not tensor.is_shared():
            self.tensors.append(tensor)
            return _tensor, (len(self.tensors) - 1,)
        # Any other kind is pickled with its whole storage, which may be the whole dataset.
        if tensor.layout == torch.strided and not tensor.is_nested:
            storage = tensor.untyped_storage()
            if _is_sparse(storage.nbytes(), _nbytes(tensor)):
                self._left_to_torch.add(storage._cdata)
        return NotImplemented

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        ours = storage.device.type == "cpu" and storage._cdata not in self._left_to_torch
        if not ours or storage.is_shared():
            return NotImplemented
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage),)

    def _reduce_array(self, array: np.ndarray) -> Any:
        numbers = array.dtype.kind in "biufc"
        if not (numbers and array.flags.c_contiguous and array.flags.writeable):
            return NotImplemented
        content = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return _array_of, (content, array.dtype, array.shape)


class _Unpickler(pickle.Unpickler):
    tensors: dict[int, torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def _tensor(number: int) -> torch.Tensor:
    """Only a name in the pickle, for which the unpickler has its own function."""
    raise pickle.UnpicklingError(f"tensor {number} lies in a parcel, and needs `unpack`")


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array_of(content: torch.Tensor, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return content.numpy().view(dtype).reshape(shape)
