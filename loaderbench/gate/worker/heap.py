"""Keeping the bias from a process's memory layout out of a comparison.

glibc returns the top of the heap to the kernel, so a temporary array faults its pages in on every
call, unless it finds a hole or a small block happens to lie above it. That bias alone makes one
call take 3 ms in one process and 12 ms in the next. Timing leaves the allocator's settings alone.
"""

import ctypes
import random

CHUNK = 2**16  # bytes: below glibc's mmap threshold, so it comes from the heap
HUGE_PAGE = 2**21  # bytes
HEADER = 16  # bytes that glibc adds to a block, and to which it aligns blocks
MOST_HOLES = 2**30  # bytes. Blocks that keep coming from below the top are not glibc's
SPARE_BLOCKS = 64  # of which every other is freed, as room for small blocks
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
_libc.free.argtypes = [ctypes.c_size_t]


def pad() -> object:
    """Move what is allocated from now on by a random amount. Keep the result."""
    chance = random.Random()
    # Up to a few MB for malloc's heap, and then objects that are small enough for Python's own.
    for _ in range(chance.randrange(256)):
        _libc.malloc(int(CHUNK ** chance.uniform(0.25, 1)))
    smallest = [(object(), chance.random()) for _ in range(chance.randrange(2048))]
    return smallest, [bytes(chance.randrange(480)) for _ in range(chance.randrange(2048))]


def keep_freed_memory() -> None:
    """Have glibc keep what is freed. That spares page faults where time is not judged."""
    _libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    _libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def level(offset: int) -> None:
    """Bring the heap into a known state, which is the same on both sides for one `offset`.

    It then has room for small blocks, no hole for a large one, and its top at `offset` in a huge
    page. The blocks are never written to, so they take up next to no memory.
    """
    end = _libc.sbrk(0)
    for _ in range(MOST_HOLES // CHUNK):
        top = _libc.malloc(CHUNK)
        if not 0 < top + CHUNK < end:
            break
    else:
        return  # another allocator, or another thread's arena
    blocks = [_libc.malloc(CHUNK) for _ in range(SPARE_BLOCKS)]
    gap = (offset - blocks[-1]) % HUGE_PAGE + HUGE_PAGE
    count, rest = divmod(gap, CHUNK)
    for index in range(count):  # which fill the gap exactly, by sharing out the rest
        _libc.malloc(CHUNK - HEADER + HEADER * ((rest // HEADER + index) // count))
    for block in blocks[::2]:
        _libc.free(block)
