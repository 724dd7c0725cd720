"""The instrument for a rough profile: what a case's calls cost, and where their time goes."""

import ctypes
import os
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from loaderbench import clock
from loaderbench.counts import is_alone
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.worker.case import OpenCase

SECONDS = 0.04  # of calls, unless the first takes longer. That gives up to 160 samples
INTERVAL = 250_000  # ns between samples


@dataclass(frozen=True)
class SampledProfile:
    """A case's rough figures. They are taken beside other work, and so give no verdict."""

    seconds: float  # of the quickest call
    parallel: bool  # workers or threads take part
    # The file and first line of each of the side's functions that was sampled, and the share of
    # the time for which it was on the stack.
    shares: list[tuple[str, int, float]]

    def share_of(self, file: str, first: int, last: int) -> float:
        """Return the share of the time that went to the function in these lines."""
        inside = (
            share for name, line, share in self.shares if name == file and first <= line <= last
        )
        return max(inside, default=0)


class SamplingInstrument(Instrument[SampledProfile]):
    """Takes the rough profile by which the sharpest cases are found. It judges nothing."""

    reading_type, stage = SampledProfile, "resources"

    def measure(self, case: OpenCase) -> SampledProfile:
        operation, forks = case.operation, list[bool]()
        sampler, times = _StackSampler(f"{case.side.folder}/"), list[float]()
        os.register_at_fork(before=lambda: forks.append(True))
        deadline = clock.monotonic() + SECONDS
        with _interrupted(sampler.sample):
            while len(times) < operation.burst or clock.monotonic() < deadline:
                if operation.prepare:
                    operation.prepare()
                sampler.resume()
                times.append(operation.run(1))
                sampler.pause()
        return SampledProfile(min(times), bool(forks) or not is_alone(), sampler.shares())


class _StackSampler:
    """Adds up the time for which each function in the folder `top` is on the stack.

    A signal waits for compiled code to return, so a sample counts for the time since the last.
    """

    def __init__(self, top: str) -> None:
        self._top, self._last, self._total = top, 0.0, 0.0
        self._seconds: dict[tuple[str, int], float] = defaultdict(float)

    def resume(self) -> None:
        self._last = clock.now()

    def pause(self) -> None:
        self._last = 0

    def sample(self, _: int, frame: FrameType | None) -> None:
        last, self._last = self._last, 0  # the next signal may come while this one is handled
        if not last:
            return
        seconds, functions = clock.now() - last, set()
        while frame:
            if str(frame.f_globals.get("__file__")).startswith(self._top):
                code = frame.f_code
                functions.add((code.co_filename.removeprefix(self._top), code.co_firstlineno))
            frame = frame.f_back
        for function in functions:
            self._seconds[function] += seconds
        self._total += seconds
        self._last = clock.now()

    def shares(self) -> list[tuple[str, int, float]]:
        return sorted((*place, seconds / self._total) for place, seconds in self._seconds.items())


@contextmanager
def _interrupted(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Call a signal handler every `INTERVAL` within this block.

    It uses a timer of its own, since Python's only precise one is what ends a case that hangs.
    """
    library = ctypes.CDLL("librt.so.1")
    timer, event = ctypes.c_void_p(), (ctypes.c_int * 16)(0, 0, signal.SIGPROF)
    signal.signal(signal.SIGPROF, handler)
    signal.siginterrupt(signal.SIGPROF, False)
    if library.timer_create(clock.MONOTONIC_ID, event, ctypes.byref(timer)):
        raise OSError("the system has no timer left")
    library.timer_settime(timer, 0, (ctypes.c_long * 4)(0, INTERVAL, 0, INTERVAL), None)
    try:
        yield
    finally:
        library.timer_delete(timer)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
