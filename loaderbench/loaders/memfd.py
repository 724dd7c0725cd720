"""This makes and maps Linux's files in memory. It calls libc, as conda's Pythons lack the call."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache

import numpy as np

_HUGE_PAGE = 2 * 1024 * 1024  # bytes, on x86 and on Arm with pages of 4 KB
# Linux's own constants, for which Python has no names.
_MFD_CLOEXEC = 1
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def is_available() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


def create() -> int:
    """Create an empty file in memory, and return its descriptor."""
    descriptor = _libc().memfd_create(b"batch", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _os_error("cannot create shared memory for a batch")
    return descriptor


def mapped(descriptor: int, size: int) -> np.ndarray:
    """Map a file as shared bytes, at an address that allows huge pages.

    Python's mmap would keep a file open for each mapping, and so limit the batches kept.
    """
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    reserved = _mmap(None, size + slack, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    address = reserved + (-reserved % slack if slack else 0)
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, reserved, size + slack).atexit = False
    _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
    return np.frombuffer(memoryview(memory), np.uint8)


def use_huge_pages(memory: np.ndarray) -> None:
    """Ask for huge pages for the start of a new mapping, as far as they fit into it whole.

    Faulting small pages in takes several times as long as writing a batch. A kernel that has no
    huge pages to give, or is older than 6.1, refuses, and the memory works as before.
    """
    if whole := len(memory) - len(memory) % _HUGE_PAGE:
        memory[:whole:_HUGE_PAGE] = 0  # the kernel skips a range that has no page yet
        _libc().madvise(memory.ctypes.data, whole, _MADV_COLLAPSE)


def trim_heap() -> None:
    """Return the pages that malloc holds free to the system, where the C library can."""
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def _mmap(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    """Call libc's mmap, and return the mapping's address or raise OSError."""
    found = _libc().mmap(address, size, protection, flags, descriptor, 0)
    if found == ctypes.c_void_p(-1).value:
        raise _os_error(f"cannot map {size:,} bytes for a batch")
    return found


def _os_error(what: str) -> OSError:
    """Return an OSError for the libc call that has just failed."""
    number = ctypes.get_errno()
    return OSError(number, f"{what}: {os.strerror(number)}")


@cache
def _libc() -> ctypes.CDLL:
    """Load the C library, and declare the types of the functions that take addresses."""
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, integer, integer, integer, ctypes.c_long
    libc.mmap.restype = pointer
    libc.munmap.argtypes = pointer, size
    libc.madvise.argtypes = pointer, size, integer
    return libc
