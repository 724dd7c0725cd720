"""Private memory that is used again. For a large batch, new pages cost more than filling them."""

import weakref
from collections import defaultdict, deque

import numpy as np

_ALIGNMENT = 64  # bytes, as torch's own allocator gives
_SPARES = 2  # free buffers kept for each key: enough for a loop that drops one batch for each new


class Recycler:
    """Hands out buffers, and takes each back once no tensor or array refers to it."""

    def __init__(self) -> None:
        self._free: dict[int, deque[np.ndarray]] = defaultdict(lambda: deque(maxlen=_SPARES))

    def take(self, key: int, nbytes: int) -> np.ndarray:
        """Return `nbytes` bytes of any content, from an earlier buffer of this key if one fits."""
        try:
            buffer = self._free[key].pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < nbytes + _ALIGNMENT:
            buffer = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -buffer.ctypes.data % _ALIGNMENT
        # Through a memoryview, or NumPy would let views skip the lease and hold only the buffer.
        lease = np.frombuffer(buffer[start : start + nbytes].data, np.uint8)
        # A batch that outlives the recycler must not keep the free buffers in memory.
        weakref.finalize(lease, _give_back, weakref.ref(self), key, buffer).atexit = False
        return lease

    def clear(self) -> None:
        self._free.clear()


def _give_back(reference: "weakref.ref[Recycler]", key: int, buffer: np.ndarray) -> None:
    if recycler := reference():
        recycler._free[key].append(buffer)
