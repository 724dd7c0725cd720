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

HEADER = mmap.PAGESIZE  # bytes before a block's content, which so begins on a page
# A block's first byte says that it is unused, on its way, with the consumer, or never to be reused.
FREE, SENT, HELD, RETIRED = range(4)
# Batches. A worker lets go of a block that it has not used for so long, as when the consumer keeps
# it. Its memory goes with the last process that has it.
OLDEST = 8
LARGE = 32_768  # bytes. Less is quicker through the pipe than in a block
_TRIMMED_SIZE = 1 << 22  # bytes of a block. The items of a smaller one leave little in the heap
_TRIMMED_BLOCKS = 4  # a worker's first. Later its heap is in steady use, and a trim only costs time


@dataclass(frozen=True)
class Lease:
    """Tells the consumer which block to read, and how much of it."""

    number: int
    capacity: int
    nbytes: int
    descriptor: Any  # only with a block's first lease


class _Block:
    """A worker's own mapping of a block, and its record of the block's use."""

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
        """Return a storage over the block's first `nbytes`, and begin a new record of use."""
        content = self.memory[HEADER : HEADER + nbytes]
        self.in_use = weakref.ref(content)  # every tensor and array in the block holds `content`
        self.age, self.leases, self._forks = 0, 0, _forks
        storage = storage_over(content)
        vars(storage)["_block"] = self
        return storage

    @property
    def is_retired(self) -> bool:
        """Whether it must not be reused: after a fork or a second lease, others may hold it."""
        return self.memory[0] == RETIRED or self.leases > 1 or self._forks != _forks


class BlockPool:
    """Owns one worker's blocks, and finds those that can be filled again."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._lock, self._numbers = threading.Lock(), count()
        self._trims_left = _TRIMMED_BLOCKS
        self._free: dict[int, list[_Block]] = defaultdict(list)  # by capacity
        self._taken: dict[int, _Block] = {}  # by number

    def take(self, nbytes: int) -> torch.UntypedStorage:
        """Return memory that nothing refers to, in this process or in the consumer's."""
        capacity = 1 << (nbytes - 1).bit_length()
        with self._lock:
            block = self._free_block(capacity)
            if block is None:
                self._collect()
                block = self._free_block(capacity) or self._new_block(capacity, nbytes)
            self._taken[block.number] = block
            return block.start_use(nbytes)

    def holds(self, storage: torch.UntypedStorage) -> bool:
        """Whether the storage is from `take`, and torch has not moved it elsewhere since."""
        return "_block" in vars(storage) and not storage.is_shared()

    def lease(self, storage: torch.UntypedStorage) -> Lease:
        """Mark the storage's block as sent, and return what the consumer needs to map it."""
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

    def _new_block(self, capacity: int, nbytes: int) -> _Block:
        """Make a block, after giving back the heap that the first batches left unused.

        glibc cannot fit torch's aligned tensor into the hole that an equal one left. So the heap
        grows by about ten items before it reuses any, though only one is alive at a time.
        """
        if nbytes >= _TRIMMED_SIZE and self._trims_left:
            self._trims_left -= 1
            memfd.trim_heap()
        return _Block(next(self._numbers), capacity, nbytes)

    def _free_block(self, capacity: int) -> _Block | None:
        """Remove and return a free block of this capacity or up to four times as much."""
        for size in capacity, 2 * capacity, 4 * capacity:  # batches may be ragged
            if self._free[size]:
                return self._free[size].pop()
        return None

    def _collect(self) -> None:
        """Move the blocks that neither the worker nor the consumer holds to the free ones."""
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
        """Drop the mappings of blocks that the worker has let go. A kept batch stays whole."""
        for number in numbers:
            self.by_number.pop(number, None)


def _end_lease(memory: np.ndarray, forks_before: int) -> None:
    """Free a block that the consumer has dropped, or retire it if the process has forked.

    After a fork two processes have the batch, and neither knows when the other drops it.
    """
    memory[0] = FREE if _forks == forks_before else RETIRED


def storage_over(content: Any) -> torch.UntypedStorage:
    """Return a storage that uses the memory of a buffer, and keeps the buffer alive."""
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
    """Drop a new child's mappings, or another loader's worker would keep them in memory."""
    _count_fork()
    for mapped in _all_mapped:
        mapped.by_number.clear()


if hasattr(os, "register_at_fork"):  # counted on both ends, as other threads run in between
    os.register_at_fork(
        before=_count_fork, after_in_parent=_count_fork, after_in_child=_forget_mappings
    )
