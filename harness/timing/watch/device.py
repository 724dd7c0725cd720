"""How long the GPU is idle while the loop waits for a batch, by events that never block.

Kernels are only queued, so the GPU goes on working into a wait. An event is recorded at each end
of it. The first completes when the queue has drained, and the second then or at the wait's end,
whichever is later. The time between them is the idle time.
"""

import sys
from collections import deque
from typing import Any

_MOST_PENDING = 1000


def uses_gpu() -> bool:
    """Whether torch may be using a device that works while Python goes on."""
    torch = sys.modules.get("torch")
    for device in getattr(torch, "cuda", None), getattr(torch, "xpu", None):
        if getattr(device, "is_initialized", bool)():
            return True
    return "torch_xla" in sys.modules or sys.platform == "darwin"  # MPS does not tell


def stream_of(loss: Any) -> Any:
    """The CUDA stream on which a backward pass from this tensor, or these, is queued."""
    first = loss[0] if isinstance(loss, list | tuple) and loss else loss
    if not getattr(first, "is_cuda", False):
        return None
    return sys.modules["torch"].cuda.current_stream(first.device)


def recorded(stream: Any) -> Any:
    """A new event on the stream. None while a CUDA graph is captured, which a query would spoil."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_current_stream_capturing():
        return None
    event = cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class IdleTime:
    """All of its methods are for the training loop's own thread."""

    def __init__(self) -> None:
        self.stream: Any = None
        self.idle = self.waited = 0.0  # seconds, over the waits whose events have completed
        self._began: Any = None
        self._pending: deque[tuple[Any, Any, float]] = deque(maxlen=_MOST_PENDING)

    @property
    def share(self) -> float | None:
        """Of the waits."""
        return min(1, self.idle / self.waited) if self.waited else None

    def follow(self, loss: Any) -> None:
        self.stream = stream_of(loss)

    def begin_wait(self) -> None:
        self._began = None if self.stream is None else recorded(self.stream)

    def end_wait(self, seconds: float) -> None:
        began, self._began = self._began, None
        if began is None or (ended := recorded(self.stream)) is None:
            return
        self._pending.append((began, ended, seconds))
        while self._pending and self._pending[0][1].query():
            began, ended, seconds = self._pending.popleft()
            self.idle += min(seconds, began.elapsed_time(ended) / 1e3)
            self.waited += seconds
