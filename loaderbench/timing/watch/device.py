"""How long the GPU goes on working while the loop waits for a batch, by events that never block.

Kernels are only queued, so the GPU goes on working into a wait. An event is recorded at each end
of it, on every stream that the loop has used. The first completes when that stream has drained, and
the second then or at the wait's end, whichever is later. The time between them is the stream's idle
time, and the GPU was idle for no longer than any one stream. Compiled code can use streams that
Python never sees, so that is an upper bound.
"""

import sys
from collections import deque
from typing import Any, NamedTuple

_MOST_PENDING = 1000  # waits whose events have not completed; a loop seldom runs so far ahead
_MOST_STREAMS = 8  # that are followed, as each costs two events a wait
_CLEARLY_BUSY = 0.9  # of a wait. A stream that is idle for less had work, beyond the clocks' error


def uses_gpu() -> bool:
    """Return whether torch may be using a device that works while Python goes on."""
    torch = sys.modules.get("torch")
    for device in getattr(torch, "cuda", None), getattr(torch, "xpu", None):
        if getattr(device, "is_initialized", bool)():
            return True
    return "torch_xla" in sys.modules or sys.platform == "darwin"  # MPS does not tell


def stream_of(loss: Any) -> Any:
    """Return the CUDA stream on which a backward pass from this tensor is queued, if any."""
    if not getattr(loss, "is_cuda", False):
        return None
    return sys.modules["torch"].cuda.current_stream(loss.device)


def recorded(stream: Any) -> Any:
    """Record a new event on the stream. Return None while a CUDA graph is being captured.

    Querying an event would spoil the capture.
    """
    cuda = sys.modules["torch"].cuda
    if cuda.is_current_stream_capturing():
        return None
    event = cuda.Event(enable_timing=True)
    event.record(stream)
    return event


def _devices_in_use() -> int:
    cuda = sys.modules["torch"].cuda
    return sum(cuda.memory_reserved(number) > 0 for number in range(cuda.device_count()))


class _TimedWait(NamedTuple):
    """One wait for a batch, with the CUDA events around it."""

    events: list[tuple[Any, Any]]  # at its start and at its end, for each stream
    seconds: float
    follows_work: bool  # a backward pass or a graph's replay came just before it


class IdleTime:
    """Measures for how much of the loop's waits the GPU was idle.

    All of its methods but `share` are for the training loop's own thread.
    """

    def __init__(self) -> None:
        self._device: Any = None
        self._streams: deque[Any] = deque(maxlen=_MOST_STREAMS)
        self._has_several_devices = self._saw_work = False
        self._began: list[tuple[Any, Any]] = []  # each stream, and its event
        self._pending: deque[_TimedWait] = deque(maxlen=_MOST_PENDING)
        # Seconds, over the waits whose events have completed.
        self._idle = self._waited = self._waited_after_work = 0.0

    def share(self) -> float | None:
        """Return the most of the waits in which the GPU can have been idle, or None.

        It is unknown if most waits show no sign that the step runs on the streams that are
        followed, and with several devices, of which one may wait while another works.
        """
        if self._waited_after_work <= self._waited / 2:
            return None
        if self._has_several_devices or _devices_in_use() > 1:
            return None
        return min(1, self._idle / self._waited)

    def follow_backward(self, loss: Any) -> None:
        """Follow the stream on which the backward pass from `loss` runs."""
        first = loss[0] if isinstance(loss, list | tuple) and loss else loss
        if first is not None and (stream := stream_of(first)) is not None:
            self._follow(stream, first.device)
            self._saw_work = True

    def follow_replay(self) -> None:
        """Follow the current stream, on which a CUDA graph was just replayed."""
        self.follow_stream(sys.modules["torch"].cuda.current_stream())
        self._saw_work = True

    def follow_stream(self, stream: Any) -> None:
        # Another library owns an external stream, and may destroy it at any time.
        if stream is not None and not isinstance(stream, sys.modules["torch"].cuda.ExternalStream):
            self._follow(stream, stream.device)

    def _follow(self, stream: Any, device: Any) -> None:
        """Put a stream among the latest that were used, and note if its device is another."""
        self._has_several_devices |= self._device is not None and device != self._device
        self._device = device
        if stream in self._streams:
            self._streams.remove(stream)
        self._streams.append(stream)

    def begin_wait(self) -> None:
        """Record an event on each stream that is followed."""
        self._began = []
        if self._device is None or self._has_several_devices:
            return
        current = sys.modules["torch"].cuda.current_stream(self._device)
        began = [(stream, recorded(stream)) for stream in {current, *self._streams}]
        if all(event is not None for _, event in began):
            self._began = began

    def end_wait(self, seconds: float) -> None:
        """Record the events that end a wait, and add up the waits that have completed."""
        events = [(began, recorded(stream)) for stream, began in self._began]
        saw_work, self._saw_work, self._began = self._saw_work, False, []
        if not events or any(ended is None for _, ended in events):
            return
        self._pending.append(_TimedWait(events, seconds, saw_work))
        while self._pending and all(ended.query() for _, ended in self._pending[0].events):
            self._add(self._pending.popleft())

    def _add(self, wait: _TimedWait) -> None:
        """Count a wait's idle time, which is that of its least idle stream."""
        idle = min(wait.seconds, *(began.elapsed_time(ended) / 1e3 for began, ended in wait.events))
        self._idle += idle
        self._waited += wait.seconds
        if wait.follows_work or idle < _CLEARLY_BUSY * wait.seconds:
            self._waited_after_work += wait.seconds
