"""Keeping the luck of a process's memory layout out of a comparison.

glibc returns the top of the heap to the kernel, so a temporary array faults its pages in on every
call, unless it finds a hole or a small block happens to lie above it. That luck alone makes one
call take 3 ms in one process and 12 ms in the next. Timing leaves the allocator's settings alone.
"""

import ctypes
import random

CHUNK = 2**16  # below glibc's mmap threshold, so it comes from the heap
HUGE_PAGE = 2**21
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
_libc.free.argtypes = [ctypes.c_size_t]


def pad() -> object:
    """Move what is allocated from now on by a random amount. Keep the result."""
    chance = random.Random()
    for _ in range(chance.randrange(256)):
        _libc.malloc(int(CHUNK ** chance.uniform(0.25, 1)))
    return [bytes(chance.randrange(480)) for _ in range(chance.randrange(2048))]


def keep_freed_memory() -> None:
    """For a look in which neither time nor memory is judged: it spares most page faults."""
    _libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    _libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def level(offset: int) -> None:
    """Leave room for small blocks, no hole for a large one, and the top at `offset` in a huge page.

    The blocks are never written to, so they take up next to no memory.
    """
    end = _libc.sbrk(0)
    for _ in range(2**30 // CHUNK):
        top = _libc.malloc(CHUNK)
        if not 0 < top + CHUNK < end:
            break
    else:
        return  # another allocator, or another thread's arena
    blocks = [_libc.malloc(CHUNK) for _ in range(64)]
    gap = (offset - blocks[-1]) % HUGE_PAGE + HUGE_PAGE
    count, rest = divmod(gap, CHUNK)
    for index in range(count):  # each with its header of 16 bytes, and sharing out the rest
        _libc.malloc(CHUNK - 16 + 16 * ((rest // 16 + index) // count))
    for block in blocks[::2]:
        _libc.free(block)
