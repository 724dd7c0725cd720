"""Blocks of shared memory that a worker fills, lends to the consumer, and fills again.

A block is a memfd, so it takes no room in /dev/shm. Both processes map it once. Its first byte
says who has it, so giving it back takes no message.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import count
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

HEADER = mmap.PAGESIZE
FREE, SENT, HELD, RETIRED = range(4)  # the values of a block's first byte
# A worker lets go of a block that it has not used for so many batches, as when the consumer keeps
# it. Its memory goes with the last process that has it.
OLDEST = 8


@dataclass(frozen=True)
class Loan:
    """What the consumer needs to read a block."""

    number: int
    capacity: int
    nbytes: int
    descriptor: Any  # only with a block's first loan


class _Block:
    """A block, as its worker sees it."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number, self.capacity, self.age = number, capacity, 0
        # Open until the consumer has it. Pages that are never written take no memory.
        self.file = os.fdopen(os.memfd_create("batch"), "r+b", buffering=0)
        self.file.truncate(HEADER + capacity)
        self.memory = _mapped(self.file.fileno(), HEADER + capacity)
        self.address: int = self.memory.ctypes.data + HEADER
        self.in_use: Any = None  # a weak reference to what the worker's own tensors hold

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


class Pool:
    """One worker's blocks."""

    def __init__(self) -> None:
        self._lock, self._numbers = threading.Lock(), count()
        self._batch_capacity = 0  # of the blocks that this batch has taken
        self._free: dict[int, list[_Block]] = defaultdict(list)  # by capacity
        self._taken: dict[int, _Block] = {}  # by address
        self._unsent: set[int] = set()  # the addresses of those taken that may still be lent

    def take(self, nbytes: int) -> torch.UntypedStorage:
        """Memory that nothing refers to, in this process or in the consumer's."""
        capacity = 1 << (nbytes - 1).bit_length()
        with self._lock:
            block = self._free_block(capacity)
            if block is None:
                self._collect()
                block = self._free_block(capacity) or _Block(next(self._numbers), capacity)
            content = block.memory[HEADER : HEADER + nbytes]
            block.in_use, block.age = weakref.ref(content), 0
            self._taken[block.address] = block
            self._unsent.add(block.address)
            self._batch_capacity += block.capacity
        return _storage(content)

    def can_lend(self, storage: torch.UntypedStorage) -> bool:
        """Whether it is from `take`, and was not lent since."""
        return storage.data_ptr() in self._unsent

    def lend(self, storage: torch.UntypedStorage) -> Loan:
        with self._lock:
            block = self._taken[storage.data_ptr()]
            self._unsent.remove(block.address)
            block.memory[0] = SENT
            descriptor = None
            if not block.file.closed:
                descriptor = DupFd(block.file.fileno())
                block.file.close()
        return Loan(block.number, block.capacity, storage.nbytes(), descriptor)

    def end_batch(self) -> list[int]:
        """Let go of the blocks that will not be used again, and return their numbers."""
        with self._lock:
            self._collect()
            free = [block for blocks in self._free.values() for block in blocks]
            for block in [*free, *self._taken.values()]:
                if block.memory[0] != SENT:
                    block.age += 1
            gone = []
            for block in list(self._taken.values()):
                if block.memory[0] == RETIRED or block.age > OLDEST:
                    del self._taken[block.address]
                    self._unsent.discard(block.address)
                    gone.append(block.number)
            # Enough stays free for another such batch. More would raise the peak above torch's.
            spare = sum(block.capacity for block in free)
            for block in sorted(free, key=lambda block: block.age, reverse=True):
                if block.age > OLDEST or spare - block.capacity >= self._batch_capacity > 0:
                    spare -= block.capacity
                    self._free[block.capacity].remove(block)
                    gone.append(block.number)
            self._batch_capacity = 0
        return gone

    def _free_block(self, capacity: int) -> _Block | None:
        for size in capacity, 2 * capacity, 4 * capacity:  # batches may be ragged
            if self._free[size]:
                return self._free[size].pop()
        return None

    def _collect(self) -> None:
        for block in list(self._taken.values()):
            if block.in_use() is None and block.memory[0] == FREE:
                del self._taken[block.address]
                self._unsent.discard(block.address)
                self._free[block.capacity].append(block)


class Borrower:
    """The consumer's mappings of one worker's blocks."""

    def __init__(self) -> None:
        self.mappings: dict[int, np.ndarray] = {}
        _borrowers.add(self)

    def receive(self, loan: Loan) -> torch.UntypedStorage:
        """The block goes back to its worker when the last view of this storage is dropped."""
        if loan.descriptor is not None:
            with os.fdopen(loan.descriptor.detach(), "r+b", buffering=0) as file:
                self.mappings[loan.number] = _mapped(file.fileno(), HEADER + loan.capacity)
        memory = self.mappings[loan.number]
        memory[0] = HELD
        content = memory[HEADER : HEADER + loan.nbytes]
        weakref.finalize(content, _give_back, memory, _forks).atexit = False
        return _storage(content)

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self.mappings.pop(number, None)


def _give_back(memory: np.ndarray, forks_before: int) -> None:
    """After a fork two processes have the batch, and neither knows when the other drops it."""
    memory[0] = FREE if _forks == forks_before else RETIRED


def _storage(content: np.ndarray) -> torch.UntypedStorage:
    storage = torch.frombuffer(content, dtype=torch.uint8).untyped_storage()
    # `share_memory_` moves a storage elsewhere, while NumPy's views of it still point here.
    vars(storage)["_content"] = content
    return storage


def _mapped(descriptor: int, size: int) -> np.ndarray:
    """Python's mmap would keep a file open for each block, and so limit the batches kept."""
    libc = _libc()
    address = libc.mmap(
        None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
    )
    if address == ctypes.c_void_p(-1).value:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map {size:,} bytes for a batch: {os.strerror(number)}")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
    libc.mmap.restype = pointer
    libc.munmap.argtypes = pointer, size
    return libc


_forks = 0
_borrowers: weakref.WeakSet[Borrower] = weakref.WeakSet()


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_mappings() -> None:
    """A child, such as another loader's worker, must not keep these blocks in memory."""
    for borrower in _borrowers:
        borrower.mappings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_forget_mappings)
