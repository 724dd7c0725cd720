"""Diagnosing every DataLoader of a training run, while the run goes on as it is written."""

import _thread
import inspect
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from types import CodeType, FrameType
from typing import Any

from harness.batches import size_of
from harness.loaders import LoaderError
from harness.stages import SpanLog, for_batch, now, stage
from harness.timing import observer, render
from harness.timing.attribution import OTHERS
from harness.timing.load import Machine
from harness.timing.observer import LoaderSettings, Observer, Pass
from harness.timing.report import Diagnosis, EpochStart, Report
from harness.timing.result import Result
from harness.timing.timer import Wait, uses_cuda

WINDOW = 1000  # batches of each loader that are kept one by one

_THREAD = (
    "Another thread read this loader ahead of the training loop, so the waits and steps are that "
    "thread's. For the loop's own, give harness.diagnose the outermost loader."
)
_CUDA = "The GPU is not waited for, so it may still have been working during a wait."


class Enough(SystemExit):
    """The run has had the batches that were asked for."""


@dataclass(frozen=True, repr=False)
class Diagnoses(Result):
    loaders: list[Report]  # in the order of their first batches
    stall: float  # of the training loop, over all of them
    machine: Machine
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"loaders": [report.to_dict() for report in self.loaders]}

    def __repr__(self) -> str:
        return render.run_text(self)


class _Loop:
    """One loader's batches. Each is added once its step is over."""

    def __init__(self, settings: LoaderSettings) -> None:
        self.settings, self.notes = settings, set[str]()
        self.later, self.firsts = Diagnosis(WINDOW), Diagnosis(WINDOW)  # by place in the epoch
        self.batches = self.steps = self.turns = self.ended = self.single_passes = 0
        self.waiting = self.stepping = self.starting = 0  # ns in all
        self._done: deque[tuple[Wait, SpanLog]] = deque()
        # The batch whose step is under way, and the thread's waits and turns when it began.
        self.pending: tuple[Pass, Wait, SpanLog, int, int] | None = None

    def end_step(self, end: int, following: Pass | None, waited: int, turns: int) -> int | None:
        """Returns when the step's batch was asked for, unless the loop had been left."""
        if self.pending is None:
            return None
        (one, wait, log, waited_before, turns_before), self.pending = self.pending, None
        step, others = max(0, end - wait.end), waited - waited_before
        left = following is not one or not one.position
        # A loader that never ends is left after each epoch's worth, for validation perhaps.
        left |= self.settings.type != "DataLoader" and one.position == self.settings.batches
        self.single_passes = self.single_passes + 1 if left and not wait.position else 0
        whole = not left or (self.single_passes > 1 and following is not None)
        if whole:
            self.steps, self.turns = self.steps + 1, self.turns + 1 + turns - turns_before
        else:  # when its step ended is unknown
            step = min(step, self.stepping // max(1, self.batches - 1) if self.steps else 0)
            others, log.totals = 0, {p: ns for p, ns in log.totals.items() if p[0] != "step"}
        self.stepping += step
        log.add(("step",), wait.end, wait.end + step, (0, "main", "step"))
        if others:
            log.totals["step", OTHERS] = others
        self.waiting += wait.end - wait.start if wait.position else 0
        self._done.append((wait, log))
        if len(self._done) == 16:  # one by one they take longer, as each step empties the caches
            self._add_up()
        return wait.start if whole else None

    def _add_up(self) -> None:
        while self._done:
            wait, log = self._done.popleft()
            (self.later if wait.position else self.firsts).add(wait, self.later.cost_of(wait, log))

    def report(self, machine: Machine) -> Report:
        self._add_up()
        starts, count = self.firsts.totals.count, self.later.totals.count
        diagnosis = self.later if count else self.firsts
        diagnosis.first, diagnosis.restarts = self.later.first, self.later.restarts
        epochs, batches = None, starts + count
        if starts:
            start = (self.firsts.waits.seconds.total + self.starting / 1e9) / starts
            epochs = EpochStart(start, batches / starts, self._once(starts, batches))
        step, sharing = self.stepping / 1e9 / max(1, batches), self.turns / max(1, self.steps)
        return diagnosis.report(
            *([self.settings], machine, epochs, sorted(self.notes), []),
            step=step,
            sharing=max(1, sharing),
            batches=batches,
        )

    def _once(self, starts: int, batches: int) -> str:
        if starts == 1 and not self.ended and batches != self.settings.batches:
            return "The run ended within its first epoch, so this weighs less in a whole one."
        later = self.later.restarts.mean if starts > 1 else 0
        if self.settings.persistent_workers and later < self.later.first / 2:
            return "Most of that is paid once, as the workers stay."
        return ""


class Run(Observer):
    """The reports on a watched run. They may be read while it goes on."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.batches, self._limit, self._trainer = 0, limit, threading.get_ident()
        self.was_cut = False
        self._loops: dict[int, _Loop] = {}
        self._latest: _Loop | None = None
        self._waited = self._turns = self._looped = self._reached = 0  # of the trainer's thread
        self._machine: Machine | None = None

    def next(self, one: Pass, advance: Callable[[], Any]) -> Any:
        called = now()
        # A loader inside another's dataset is a part of that one's fetch.
        inside = self.tracer.thread.open[-1][1][:1] in (("wait",), ("fetch",))
        if inside or (loop := self._loop_of(one)) is None:
            return advance()
        ours = threading.get_ident() == self._trainer
        starting = 0 if one.position else one.started - one.began
        self._end_step(loop, called - starting, one)
        if self.batches >= self._limit:
            self.was_cut = True
            if not ours:
                _thread.interrupt_main()
            raise Enough
        if not one.position:
            loop.notes.update(filter(None, [one.unseen, "" if ours else _THREAD]))
            self.sampler.wrappers.update(_wrappers(sys._getframe(2)))
        # The lines of a loader that keeps up are of no interest.
        if loop.waiting >= loop.stepping / 20 or loop.batches < 3:
            self.sampler.wake()
        start = now()  # after our own bookkeeping
        try:
            with for_batch(loop, ()), stage("wait"):
                batch = advance()
        except StopIteration:
            loop.ended, loop.starting = loop.ended + 1, loop.starting + now() - start + starting
            raise
        finally:
            end, log = now(), self.tracer.take(loop)
            if ours:
                self._waited, self._turns = self._waited + end - start + starting, self._turns + 1
                self._cover(start - starting, end)
        wait = Wait(loop.batches, one.position, start - starting, end, not one.position)
        with suppress(Exception):  # a strange batch must not end the training
            settings = loop.settings
            wait.items, wait.bytes = size_of(batch, settings.batch_size, settings.default_collate)
        if not loop.batches:
            loop.later.first = wait.seconds
        elif wait.restart:
            loop.later.restarts.add(wait.seconds)
        loop.pending, self._latest = (one, wait, log, *self._clock(ours)), loop
        one.position, loop.batches, self.batches = (
            one.position + 1,
            loop.batches + 1,
            self.batches + 1,
        )
        return batch

    def _clock(self, ours: bool) -> tuple[int, int]:
        return (self._waited, self._turns) if ours else (0, 0)

    def _end_step(self, loop: _Loop, end: int, following: Pass | None) -> None:
        stepped, ours = self.tracer.take(), _THREAD not in loop.notes
        if self._latest and self._latest.pending:
            self._latest.pending[2].merge(stepped)
        began = loop.end_step(end, following, *self._clock(ours))
        if began is not None and ours:
            self._cover(began, end)

    def _cover(self, start: int, end: int) -> None:
        """Add to the time that was spent in the loop of any loader."""
        self._looped += max(0, end - max(start, self._reached))
        self._reached = max(self._reached, end)

    def _loop_of(self, one: Pass) -> _Loop | None:
        if (number := self.number_of(one)) is None:
            return None
        if number not in self._loops:
            self._loops[number] = _Loop(one.settings)
        return self._loops[number]

    def _finish(self) -> None:
        for loop in list(self._loops.values()):
            self._end_step(loop, now(), None)
        self._machine = self.load.machine()

    def result(self) -> Diagnoses:
        machine = self._machine or self.load.machine()
        reports = [loop.report(machine) for loop in list(self._loops.values())]
        reports = [report for report in reports if report.stages]
        wrapped = sum(
            r.stages["wrapper"].mean * r.batches for r in reports if "wrapper" in r.stages
        )
        stall = (self._waited + wrapped * 1e9) / self._looped if self._looped else math.nan
        notes = sorted(self.notes) + ([_CUDA] if uses_cuda() and reports else [])
        return Diagnoses(reports, min(stall, 1), machine, notes)

    @property
    def loaders(self) -> list[Report]:
        return self.result().loaders

    def to_dict(self) -> dict[str, Any]:
        return self.result().to_dict()

    def save(self, path: str | os.PathLike[str]) -> None:
        self.result().save(path)

    def __repr__(self) -> str:
        return repr(self.result())


def _wrappers(frame: FrameType | None) -> Iterator[CodeType]:
    """The code through which the loop reads the loader, such as accelerate's or a WebLoader's."""
    while frame is not None:
        code = frame.f_code
        generates = code.co_flags & inspect.CO_GENERATOR
        # Any other generator may be the training loop itself.
        piped = generates and str(frame.f_globals.get("__name__")).startswith("webdataset")
        if code.co_name in ("__iter__", "__next__") or piped:
            yield code
        elif not generates:
            return
        frame = frame.f_back


@contextmanager
def watch() -> Iterator[Run]:
    """Diagnose every DataLoader that is looped over within `with`. The training is not changed.

    with harness.watch() as run:
        train()
    print(run)
    """
    if isinstance(outer := observer.current(), Run):  # under `loaderbench run`, say
        yield outer
        return
    try:
        import_module("torch.utils.data")
    except ModuleNotFoundError:
        raise LoaderError(
            "watch looks for torch's DataLoaders, and there is no torch here. Give any other "
            "loader to harness.diagnose."
        ) from None
    with watching(Run()) as run:
        yield run


@contextmanager
def watching(run: Run) -> Iterator[Run]:
    from harness.timing.iterators import patched

    with run.observing(), patched(run), for_batch(None, ("step",)):
        try:
            yield run
        finally:
            run._finish()
