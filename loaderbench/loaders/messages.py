"""A batch travels from its worker as torch's own pickle, with the storages set apart.

torch describes each tensor, so its type, offset and strides are torch's. Only the way in which
memory travels is ours, and each value gets the owner that it has under torch:

- A tensor is in shared memory, so a process that is forked later shares it with the consumer.
- A tensor that the worker still has is shared with the worker too.
- A NumPy array is the consumer's private copy, in memory that is used again once it is dropped.
"""

import ctypes
import io
import mmap
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import numpy as np
import torch
from torch.multiprocessing.reductions import SharedCache, StorageWeakRef

from loaderbench.loaders.blocks import LARGE, BlockPool, Lease, MappedBlocks, storage_over
from loaderbench.loaders.ownership import is_sole_owner
from loaderbench.loaders.recycling import Recycler
from loaderbench.loaders.stacking import ArrayInBlock

Storages = Mapping[int, torch.UntypedStorage]  # by `_cdata`, which a fork does not change

_RECYCLED = 1 << 20  # bytes of an array. malloc itself reuses the memory of smaller ones
_received = SharedCache()  # weak references, as torch keeps to the storages that it has brought


@dataclass(frozen=True)
class SharedByTorch:
    """A storage that torch has put into its own shared memory."""

    pickled: bytes


@dataclass(frozen=True)
class Inherited:
    """A storage that the consumer has already, and that the worker got from it by the fork."""

    key: int


Memory = Lease | bytes | SharedByTorch | Inherited


@dataclass(frozen=True)
class WorkerMessage:
    """One batch as it passes through the queue from a worker to the consumer."""

    worker: int  # its process id
    pickled: bytes  # with a position in `storages` in place of each storage
    storages: list[Memory]
    dropped_blocks: list[int]


class PickledBatch:
    """A batch that is pickled, but whose storages have not been sent yet."""

    def __init__(self, value: Any, pool: BlockPool) -> None:
        stream = io.BytesIO()
        pickler = _StoragePickler(stream, pool)
        pickler.dump(value)
        self._pool, self._pickled, self._storages = pool, stream.getvalue(), pickler.storages

    def message(self, inherited: Storages) -> WorkerMessage:
        """Choose how each storage travels, and return the message.

        Call this once the batch is dropped: only then does it show what the worker keeps.
        """
        pool, memories = self._pool, []
        for position in range(len(self._storages)):
            is_kept = not is_sole_owner(self._storages, position)
            memories.append(_memory(self._storages[position], is_kept, pool, inherited))
        self._storages.clear()
        return WorkerMessage(pool.pid, self._pickled, memories, pool.end_batch())


def _memory(
    storage: torch.UntypedStorage, is_kept: bool, pool: BlockPool, inherited: Storages
) -> Memory:
    """Return the form in which a storage travels. `is_kept` says that the worker still has it."""
    if pool.holds(storage):
        return pool.lease(storage)
    if storage._cdata in inherited and not storage.is_shared():
        return Inherited(storage._cdata)
    if is_kept or storage.is_shared():
        return SharedByTorch(bytes(ForkingPickler.dumps(storage)))
    if storage.nbytes() < LARGE:
        return ctypes.string_at(storage.data_ptr(), storage.nbytes())
    copy = pool.take(storage.nbytes())
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
    return pool.lease(copy)


def unpack(
    message: WorkerMessage, blocks: MappedBlocks, inherited: Storages, recycler: Recycler
) -> Any:
    """Rebuild what a worker sent, in the consumer. `recycler` gives the memory of its arrays."""
    unpickler = _StorageUnpickler(io.BytesIO(message.pickled))
    unpickler.recycler = recycler
    unpickler.storages = [_storage(memory, blocks, inherited) for memory in message.storages]
    blocks.forget(message.dropped_blocks)
    return unpickler.load()


def _storage(memory: Memory, blocks: MappedBlocks, inherited: Storages) -> torch.UntypedStorage:
    """Turn what `_memory` returned into a storage again, in the consumer."""
    if isinstance(memory, SharedByTorch):
        return pickle.loads(memory.pickled)
    if isinstance(memory, Inherited):
        return inherited[memory.key]
    if isinstance(memory, Lease):
        storage = blocks.receive(memory)
    else:
        shared = mmap.mmap(-1, len(memory), mmap.MAP_SHARED)
        shared.write(memory)
        storage = storage_over(shared)
    _received[storage._cdata] = StorageWeakRef(storage)
    return storage


def received_storages() -> Storages:
    """Return the storages that messages have brought. torch does not know that they are shared."""
    references = list(_received.values())  # at once, as other threads may add some
    storages = (torch.UntypedStorage._new_with_weak_ptr(each.cdata) for each in references)
    return {storage._cdata: storage for storage in storages if storage is not None}


class _StoragePickler(ForkingPickler):
    """Sets storages aside, and copies large arrays into blocks. The rest goes as with torch."""

    def __init__(self, stream: io.BytesIO, pool: BlockPool) -> None:
        super().__init__(stream)
        self.storages: list[torch.UntypedStorage] = []
        self._pool = pool

    def reducer_override(self, value: Any) -> Any:
        """Tell pickle how to rebuild a storage or a large array, and leave it all else."""
        if type(value) is torch.UntypedStorage and value.device.type == "cpu" and value.nbytes():
            self.storages.append(value)
            return _storage_at, (len(self.storages) - 1,)
        if type(value) is ArrayInBlock:
            return _private_array, (value.storage, value.dtype, value.shape, "C")
        if type(value) is np.ndarray and value.nbytes >= LARGE and _unpickles_plainly(value):
            order: Literal["C", "F"] = "F" if value.flags.fnc else "C"
            storage = self._pool.take(value.nbytes)
            np.copyto(_array_in(storage, value.dtype, value.shape, order), value)
            return _private_array, (storage, value.dtype, value.shape, order)
        return NotImplemented


def _unpickles_plainly(array: np.ndarray) -> bool:
    """Whether pickle would give a writeable array of the same dtype, in C or Fortran order."""
    if array.dtype.kind not in "biufc" or not array.dtype.isnative:
        return False
    # Protocol 5, the default from Python 3.14, keeps other orders and the read-only flag.
    return pickle.DEFAULT_PROTOCOL < 5 or (array.flags.writeable and array.flags.forc)


class _StorageUnpickler(pickle.Unpickler):
    """Gives the two functions that our pickles name what only the consumer has."""

    storages: list[torch.UntypedStorage]
    recycler: Recycler

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _storage_at.__name__):
            return self.storages.__getitem__
        if (module, name) == (__name__, _private_array.__name__):
            return partial(_private_array, recycler=self.recycler)
        return super().find_class(module, name)


def _storage_at(position: int) -> torch.UntypedStorage:
    """This is only a name in the pickle, for which the unpickler has its own function."""
    raise pickle.UnpicklingError(f"storage {position} lies in a message, and needs `unpack`")


def _array_in(
    storage: torch.UntypedStorage, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]
) -> np.ndarray:
    """Return an array over a block's storage. It is valid only while the storage is held."""
    return np.ndarray(shape, dtype, vars(storage)["_content"], order=order)


def _private_array(
    storage: torch.UntypedStorage,
    dtype: np.dtype,
    shape: tuple[int, ...],
    order: Literal["C", "F"],
    recycler: Recycler,
) -> np.ndarray:
    """Copy an array out of its block, into memory that a later fork does not share."""
    shared = _array_in(storage, dtype, shape, order)
    if shared.nbytes < _RECYCLED:
        return shared.copy(order)
    size_class = shared.nbytes.bit_length()  # so that an array holds at most twice its size
    private = np.ndarray(shape, dtype, recycler.take(size_class, shared.nbytes), order=order)
    np.copyto(private, shared)
    return private
