"""The instrument for a rough profile: what a case's calls cost, and which functions take the time.

The calls run under the tracer, since later ones may take other paths than the first.
"""

import ctypes
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType

from loaderbench import clock
from loaderbench.counts import bytes_read, is_alone
from loaderbench.gate import tracer
from loaderbench.gate.instruments import memory
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.worker.case import OpenCase

SECONDS = 0.1  # of calls, unless the first takes longer. That gives up to 400 samples
BRIEF_SECONDS = 0.015  # in the brief pass, which must get through hundreds of cases
INTERVAL = 250_000  # ns between samples, so that even the brief pass has dozens

Function = tuple[str, str]  # its file, from the top of the checkout, and its qualified name


@dataclass(frozen=True)
class SampledProfile:
    """A case's rough figures. They are taken beside other work, and so give no verdict."""

    seconds: float  # of the quickest call
    runs: int  # calls that were made
    calls: int  # of Python functions, in the first
    read: int  # bytes, in the first
    forks: int  # up to the end of the first
    peak: int  # bytes beyond those that the process began with
    files: int  # open at once
    parallel: bool  # workers or threads take part
    # Each function that the calls run in this process, with its share of their time. That holds
    # what it calls of other packages, and not what it calls of the side.
    shares: list[tuple[Function, float]]
    before: list[Function]  # that this process ran before the calls


class SamplingInstrument(Instrument[SampledProfile]):
    """Takes the rough profile by which cases are chosen for a closer pass. It judges nothing."""

    reading_type = SampledProfile

    def measure(self, case: OpenCase) -> SampledProfile | None:
        if case.task.measures_resources or case.task.case.timed:
            return _sampled_profile(case)
        return None


def _sampled_profile(case: OpenCase) -> SampledProfile:
    """Call the case for a short while, and sample which of the side's functions is running."""
    operation, top = case.operation, f"{case.side.folder}/"
    sampler, times, ran = _FunctionSampler(top), list[float](), set[object]()
    before, forks = _own(tracer.calls, top), tracer.calls[tracer.FORK]
    calls = read = 0
    deadline = clock.monotonic() + (BRIEF_SECONDS if case.task.is_brief else SECONDS)
    least = 1 if case.task.is_brief else operation.burst
    with _interrupted(sampler.sample):
        while len(times) < least or clock.monotonic() < deadline:
            if operation.prepare:
                operation.prepare()
            tracer.calls.clear()
            start = 0 if times else bytes_read()
            sampler.resume()
            times.append(operation.run(1))
            sampler.pause()
            if len(times) == 1:
                calls = sum([*tracer.calls.values()]) - tracer.calls[__file__]
                read, forks = bytes_read() - start, forks + tracer.calls[tracer.FORK]
            ran.update(tracer.calls)
    peak, files = memory.now(case)
    return SampledProfile(
        seconds=min(times),
        runs=len(times),
        calls=calls,
        read=read,
        forks=forks,
        peak=peak - case.inherited_bytes,
        files=files,
        parallel=not is_alone() or forks > 0,
        shares=sorted((dict.fromkeys(_own(ran, top), 0.0) | sampler.shares()).items()),
        before=sorted(before),
    )


def _own(keys: Iterable[object], top: str) -> set[Function]:
    """Return the functions in the folder `top`, among the keys of the tracer's counts."""
    called = (key for key in [*keys] if isinstance(key, tuple))
    return {_function(file, name, top) for file, name in called if file.startswith(top)}


def _function(file: str, name: str, top: str) -> Function:
    """Name a function by its file within `top`. A nested one counts as that around it."""
    return file.removeprefix(top), name.partition(".<locals>")[0]


class _FunctionSampler:
    """Adds up the time by the innermost function of the side that is on the stack.

    A signal waits for compiled code to return, so a sample counts for the time since the last.
    """

    def __init__(self, top: str) -> None:
        self._top, self._last = top, 0.0
        self._seconds: dict[CodeType | None, float] = {}

    def resume(self) -> None:
        self._last = clock.now()

    def pause(self) -> None:
        self._last = 0

    def sample(self, _: int, frame: FrameType | None) -> None:
        last, self._last = self._last, 0  # the next signal may come while this one is handled
        if not last:
            return
        seconds = clock.now() - last
        while frame and not str(frame.f_globals.get("__file__")).startswith(self._top):
            frame = frame.f_back
        code = frame.f_code if frame else None
        self._seconds[code] = self._seconds.get(code, 0) + seconds
        self._last = clock.now()

    def shares(self) -> dict[Function, float]:
        """Return each sampled function's share of all the time."""
        found: dict[Function, float] = {}
        total = sum(self._seconds.values())
        for code, seconds in self._seconds.items():
            if code:
                function = _function(code.co_filename, tracer.name_of(code), self._top)
                found[function] = found.get(function, 0) + seconds / total
        return found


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
