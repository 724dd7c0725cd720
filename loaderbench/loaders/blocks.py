"""Blocks of shared memory that a worker fills, leases to the consumer, and fills again.

A block is a memfd, so it takes no room in /dev/shm. Both processes map it once. Its first byte
says who has it, so ending a lease takes no message.
"""

import mmap
import os
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from loaderbench.loaders import memfd

HEADER = mmap.PAGESIZE
FREE, SENT, HELD, RETIRED = range(4)  # the values of a block's first byte
# Batches. A worker lets go of a block that it has not used for so long, as when the consumer keeps
# it. Its memory goes with the last process that has it.
OLDEST = 8
LARGE = 32_768  # bytes. Less is quicker through the pipe than in a block


@dataclass(frozen=True)
class Lease:
    """What the consumer needs to read a block."""

    number: int
    capacity: int
    nbytes: int
    descriptor: Any  # only with a block's first lease


class _Block:
    """A block, as its worker sees it."""

    def __init__(self, number: int, capacity: int, nbytes: int) -> None:
        self.number, self.capacity = number, capacity
        # Open until the consumer has it. Pages that are never written take no memory.
        self.file = os.fdopen(memfd.create(), "r+b", buffering=0)
        self.file.truncate(HEADER + capacity)
        self.memory = memfd.mapped(self.file.fileno(), HEADER + capacity)
        memfd.use_huge_pages(self.memory[: HEADER + nbytes])

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def start_use(self, nbytes: int) -> torch.UntypedStorage:
        content = self.memory[HEADER : HEADER + nbytes]
        self.in_use = weakref.ref(content)  # every tensor and array in the block holds `content`
        self.age, self.leases, self._forks = 0, 0, _forks
        storage = storage_over(content)
        vars(storage)["_block"] = self
        return storage

    @property
    def is_retired(self) -> bool:
        """Whether it may have more users than its first byte can tell of."""
        return self.memory[0] == RETIRED or self.leases > 1 or self._forks != _forks


class BlockPool:
    """One worker's blocks."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._lock, self._numbers = threading.Lock(), count()
        self._free: dict[int, list[_Block]] = defaultdict(list)  # by capacity
        self._taken: dict[int, _Block] = {}  # by number

    def take(self, nbytes: int) -> torch.UntypedStorage:
        """Return memory that nothing refers to, in this process or in the consumer's."""
        capacity = 1 << (nbytes - 1).bit_length()
        with self._lock:
            block = self._free_block(capacity)
            if block is None:
                self._collect()
                block = self._free_block(capacity) or _Block(next(self._numbers), capacity, nbytes)
            self._taken[block.number] = block
            return block.start_use(nbytes)

    def holds(self, storage: torch.UntypedStorage) -> bool:
        """Whether the storage is from `take`, and torch has not moved it elsewhere since."""
        return "_block" in vars(storage) and not storage.is_shared()

    def lease(self, storage: torch.UntypedStorage) -> Lease:
        with self._lock:
            block = vars(storage)["_block"]
            block.memory[0] = SENT
            block.leases += 1
            descriptor = None
            if not block.file.closed:
                descriptor = DupFd(block.file.fileno())
                block.file.close()
        return Lease(block.number, block.capacity, storage.nbytes(), descriptor)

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
                if block.in_use() is None and (block.is_retired or block.age > OLDEST):
                    del self._taken[block.number]
                    gone.append(block.number)
            for block in free:
                if block.age > OLDEST:
                    self._free[block.capacity].remove(block)
                    gone.append(block.number)
        return gone

    def _free_block(self, capacity: int) -> _Block | None:
        for size in capacity, 2 * capacity, 4 * capacity:  # batches may be ragged
            if self._free[size]:
                return self._free[size].pop()
        return None

    def _collect(self) -> None:
        for block in list(self._taken.values()):
            if block.in_use() is None and block.memory[0] == FREE and not block.is_retired:
                del self._taken[block.number]
                self._free[block.capacity].append(block)


class MappedBlocks:
    """The consumer's mappings of one worker's blocks."""

    def __init__(self) -> None:
        self.by_number: dict[int, np.ndarray] = {}
        _all_mapped.add(self)

    def receive(self, lease: Lease) -> torch.UntypedStorage:
        """Return the block as a storage. The lease ends when its last view is dropped."""
        if lease.descriptor is not None:
            with os.fdopen(lease.descriptor.detach(), "r+b", buffering=0) as file:
                self.by_number[lease.number] = memfd.mapped(file.fileno(), HEADER + lease.capacity)
        memory = self.by_number[lease.number]
        memory[0] = HELD
        content = memory[HEADER : HEADER + lease.nbytes]
        weakref.finalize(content, _end_lease, memory, _forks).atexit = False
        return storage_over(content)

    def forget(self, numbers: list[int]) -> None:
        for number in numbers:
            self.by_number.pop(number, None)


def _end_lease(memory: np.ndarray, forks_before: int) -> None:
    """After a fork two processes have the batch, and neither knows when the other drops it."""
    memory[0] = FREE if _forks == forks_before else RETIRED


def storage_over(content: Any) -> torch.UntypedStorage:
    storage = torch.frombuffer(content, dtype=torch.uint8).untyped_storage()
    # `share_memory_` moves a storage elsewhere, while NumPy's views of it still point here.
    vars(storage)["_content"] = content
    return storage


_forks = 0
_all_mapped: weakref.WeakSet[MappedBlocks] = weakref.WeakSet()


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_mappings() -> None:
    """A child, such as another loader's worker, must not keep these blocks in memory."""
    _count_fork()
    for mapped in _all_mapped:
        mapped.by_number.clear()


if hasattr(os, "register_at_fork"):  # counted on both ends, as other threads run in between
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_mappings
    )
