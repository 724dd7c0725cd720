"""One DataLoader in a watched run: its batches, and the report on them."""

import copy
import math
from collections import deque
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from loaderbench.stages import SpanLog
from loaderbench.timing import remedies
from loaderbench.timing.attribution import OTHERS, Profile
from loaderbench.timing.diagnosis import Diagnosis, EpochStart, Watched
from loaderbench.timing.load import Machine
from loaderbench.timing.recorder import Pass, Wait
from loaderbench.timing.report import Report
from loaderbench.timing.series import Series
from loaderbench.timing.settings import LoaderSettings
from loaderbench.timing.watch.activities import Caller
from loaderbench.timing.watch.timeline import FIRST_TURNS, is_slow_start

WINDOW = 1000  # batches of each loader that are kept one by one: enough for a 99th percentile
_FEWEST_SHUFFLED = 16  # items. Fewer may well be shuffled into the same order twice
_TOGETHER = 16  # batches that are added at once, as each step empties the processor's caches
_SAME_ORDER = (
    "All {} epochs came in the same order, since the sampler shuffles by an epoch that it was "
    f"never told. {remedies.SET_EPOCH}"
)


class Waited(NamedTuple):
    """How long the loop's thread has waited for any loader, and how often."""

    ns: int = 0
    times: int = 0


@dataclass(frozen=True)
class Pending:
    """The batch whose step is under way."""

    source: Pass
    wait: Wait
    log: SpanLog
    waited: Waited  # when the step began


class LoaderLog:
    """Collects one loader's batches. Each is added once its step is over.

    A batch's step is all that happens until the loader is asked for the next.
    """

    def __init__(self, number: int, settings: LoaderSettings) -> None:
        self.number, self.settings = number, settings
        self.notes: set[str] = set()
        self.callers: set[Caller] = set()
        self.batches = 0
        self.trained = 0  # batches that a step followed
        self.ended = 0  # epochs
        self.first_wait, self.restarts = math.nan, Series(WINDOW)  # seconds
        self.pending: Pending | None = None
        self._later, self._firsts = Diagnosis(WINDOW), Diagnosis(WINDOW)  # by place in the epoch
        self._done: deque[tuple[Wait, SpanLog]] = deque()
        self._steps = self._turns = self._single_passes = 0
        self._stepping = self._ending = 0  # ns in all
        self._order: list[str] = []
        self._holds_its_iterator = False
        self._same_orders = self._other_orders = 0  # epochs, by the one before

    def add(self, source: Pass, wait: Wait, log: SpanLog, waited: Waited) -> None:
        """Take a batch that has come. `waited` is the loop's count when its step begins."""
        if not self.batches:
            self.first_wait = wait.seconds
            held = getattr(source.loader(), "__dict__", {}).values()
            self._holds_its_iterator = any(one is source.iterator() for one in held)
        elif wait.restart:
            self.restarts.add(wait.seconds)
        self.pending = Pending(source, wait, log, waited)
        self.batches += 1
        if source.order and wait.position + 1 == self.settings.batches:
            self._note_order(source.order)

    def _note_order(self, order: list[str]) -> None:
        """Count whether an epoch came in the same order as the one before."""
        if order == self._order:
            self._same_orders += 1
        elif self._order:
            self._other_orders += 1
        self._order = order

    def end_epoch(self, ns: int) -> None:
        """Count an epoch that ran to its end, which took so many ns to find."""
        self.ended += 1
        self._ending += ns

    def end_step(self, end: int, following: Pass | None, waited: Waited) -> None:
        """End the pending batch's step at `end`, where the pass `following` asks for one.

        If the loop had left the batch's pass, the time since is not all its step, so a usual step
        is counted. `following` is None at the end of the run.
        """
        if self.pending is None:
            return
        pending, self.pending = self.pending, None
        source, wait, log = pending.source, pending.wait, pending.log
        step, others = max(0, end - wait.end), waited.ns - pending.waited.ns
        was_left = following is not source or not source.position
        # A loader that never ends is left after each epoch's worth, for validation perhaps.
        was_left |= self.settings.type != "DataLoader" and source.position == self.settings.batches
        self._single_passes = self._single_passes + 1 if was_left and not wait.position else 0
        if not was_left or (self._single_passes > 1 and following is not None):
            self._steps += 1
            self._turns += 1 + waited.times - pending.waited.times
        else:  # when its step ended is unknown
            usual = self._stepping // max(1, self.batches - 1) if self._steps else 0
            step, others = min(step, usual), 0
            log.totals = _without_step(log)
        self._stepping += step
        log.add(("step",), wait.end, wait.end + step, (0, "main", "step"))
        if others:
            log.totals["step", OTHERS] = others
        self._done.append((wait, log))
        if len(self._done) == _TOGETHER:
            self._add_up()

    @property
    def _added(self) -> int:
        """Count the batches that the diagnoses hold."""
        return self._later.totals.count + self._firsts.totals.count

    def _add_up(self) -> None:
        """Move the batches whose steps are over into the diagnoses."""
        if not self._added and len(self._done) > 2:
            self._shorten_slow_first_steps()
        while self._done:
            wait, log = self._done.popleft()
            diagnosis = self._later if wait.position else self._firsts
            diagnosis.add(wait, self._later.cost_of(wait, log))

    def _shorten_slow_first_steps(self) -> None:
        """Count very slow first steps as usual ones.

        A step that compiles would otherwise hide a steady stall.
        """
        usual = int(median(log.totals["step",] for _, log in self._done))
        for _, log in list(self._done)[:FIRST_TURNS]:
            if is_slow_start(log.totals["step",] - log.totals.get(("step", OTHERS), 0), usual):
                self._stepping -= log.totals["step",] - usual
                log.totals = _without_step(log) | {("step",): usual}

    def report(
        self, machine: Machine, wrapper: float, profile: Profile | None, validates: bool
    ) -> Report:
        """Make the report on this loader so far.

        `wrapper` is the seconds a batch that went into passing it on, and `profile` has their
        lines. A loader that `validates` need not shuffle.
        """
        log = self if self._added else self._copy()
        log._add_up()
        starts, later = log._firsts.totals.count, log._later.totals.count
        diagnosis, batches = log._later if later else log._firsts, starts + later
        diagnosis.first, diagnosis.restarts = self.first_wait, self.restarts
        epochs = None
        if starts:
            epochs = EpochStart(
                start=log._firsts.waits.seconds.mean,
                length=batches / starts,
                once=self._once(starts, batches),
                end=self._ending / 1e9 / starts,
            )
        watched = Watched(
            batches=batches,
            step=log._stepping / 1e9 / max(1, batches),
            sharing=max(1, self._turns / max(1, self._steps)),
            wrapper=wrapper,
            wrapper_profile=profile,
        )
        notes = sorted(self.notes)
        report = diagnosis.report([self.settings], machine, epochs, notes, [], watched=watched)
        has_many_orders = (self.settings.length or 0) >= _FEWEST_SHUFFLED
        if self._same_orders and has_many_orders and not (self._other_orders or validates):
            warning = _SAME_ORDER.format(self._same_orders + 1)
            return replace(report, warnings=[*report.warnings, warning])
        return report

    def _copy(self) -> "LoaderLog":
        """Return a copy to report from, as it is too early to tell which steps were slow."""
        copied = copy.copy(self)
        copied._later, copied._firsts = Diagnosis(WINDOW), Diagnosis(WINDOW)
        copied._done = deque((wait, copy.copy(log)) for wait, log in self._done)
        return copied

    @property
    def _starts_once(self) -> bool:
        """Return whether all epochs come from one iterator, as in timm's loader."""
        goes_on = not (self.ended or self.restarts.count or self.settings.persistent_workers)
        return goes_on and self._holds_its_iterator

    def _once(self, starts: int, batches: int) -> str:
        """Say why the start does not weigh on every epoch, or return "" if it does."""
        if self._starts_once:
            return "The loader keeps its iterator, and was not seen to start again."
        if starts == 1 and not self.ended and batches != self.settings.batches:
            return "The run ended within its first epoch, so this weighs less in a whole one."
        later = self.restarts.mean if starts > 1 else 0
        if self.settings.persistent_workers and later < self.first_wait / 2:
            return "The workers are persistent, so most of that is paid only once."
        return ""

    @property
    def recurring_start(self) -> float:
        """Return the seconds of the first wait that every epoch was seen to pay."""
        if self.restarts.count:
            return min(self.first_wait, self.restarts.mean)
        is_whole = self.ended or self.batches == self.settings.batches
        is_once = self.settings.persistent_workers or self._starts_once
        return self.first_wait if is_whole and not is_once else 0


def _without_step(log: SpanLog) -> dict[tuple[str, ...], int]:
    """Return a batch's totals without the step and the stages inside it."""
    return {path: ns for path, ns in log.totals.items() if path[0] != "step"}
