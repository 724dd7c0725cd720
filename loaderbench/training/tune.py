"""Searching for faster settings of a loader, and confirming them against the present ones.

Every trial runs in a fork, and so finds the dataset as the user made it. It times epochs after the
first, each with its start, since those are what a training is made of.
"""

import math
import os
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import TypeVar

from loaderbench import clock
from loaderbench.errors import UserError, cause_of
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import burst_of
from loaderbench.memory import tree_pss_without_files
from loaderbench.progress import Progress, status
from loaderbench.system import allowed_cores, usable_cores
from loaderbench.timing import paired
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.compare import FEWEST_PAIRS
from loaderbench.timing.diagnose import diagnose
from loaderbench.timing.epochs import STRETCHES, Epochs, Step, share_that_fits
from loaderbench.timing.faults import BUSY_CORES
from loaderbench.timing.load import Load
from loaderbench.timing.remedies import Effect, combined
from loaderbench.timing.render import wrapped
from loaderbench.timing.result import Result
from loaderbench.timing.timeouts import Stuck, within
from loaderbench.training.data_check import TOO_LONG, DataCheck
from loaderbench.training.forks import in_a_fork
from loaderbench.training.tunable import MOST_FIXED, Settings, Tunable
from loaderbench.units import plural, size

Value = TypeVar("Value")

GAIN = 0.05  # the share by which settings must be faster. Less is not worth a change
GAIN_FOR_OTHER_WEIGHTS = 0.25  # the same, over a cache that keeps the weights, which is worth much
SEARCH_SHARE = 0.7  # of the budget, at most. The rest is for confirming the best settings
MOST_WORKERS = 64  # for one loader. Doubling ends here, before it exhausts the machine
TRIAL_SHARE = 0.007  # of the budget, for an epoch of a trial, so that a dozen leave time for checks
LONGEST_TRIAL = 5  # seconds. A trial only ranks the settings, and the winner is timed again
FEWEST_CHECKED = 4  # batches that are compared however slow they are, since one proves little
MOST_EPOCHS = 10  # that a trial times however short they are, which is enough for a mean
MOST_PAIRS = 40  # of trials that confirm the best. A gain that they do not show is slight
STREAM_TRIALS = 8  # times a trial's seconds, for reading a stream, which must be read to its end


@dataclass(frozen=True)
class SettingsTrial(Result):
    """What was measured under one choice of settings, and why it was rejected, if it was."""

    settings: Settings
    batches_per_second: float | None = None
    memory: int | None = None  # bytes added to the process, with the estimate for /dev/shm
    rejected: str | None = None
    was_disturbed: bool = False  # other programs took the cores, so it may have been faster

    def columns(self) -> str:
        """Format the rate and the memory for a row of the table."""
        rate = "" if self.batches_per_second is None else f"{self.batches_per_second:,.2f}"
        memory = "" if self.memory is None else size(self.memory)
        return f"{rate:>10} {memory:>9}"


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """The result of `--tune`: every trial, and the change that is recommended, if any."""

    trials: list[SettingsTrial]  # the first has the present settings
    recommended: Settings | None
    speedup: list[float] | None  # of the best over the present: the ratio and its 95 % interval
    verdict: str
    lines: str  # the code or configuration that the user should change
    notes: list[str]
    remedy: str = ""  # what else the `lines` need, and what they change
    unsettled: list[str] = field(default_factory=list)  # what nothing is concluded about

    def __repr__(self) -> str:
        width = max(len(str(one.settings)) for one in self.trials)
        table = [f"{'':{width}} {'batches/s':>10} {'memory':>9}"]
        for one in self.trials:
            present = "present" if one is self.trials[0] else ""
            busy = "the machine was busy" if one.was_disturbed else ""
            remarks = filter(None, [present, one.rejected, busy])
            table.append(f"{one.settings!s:{width}} {one.columns()}  {'; '.join(remarks)}".rstrip())
        notes = wrapped([f"Note: {note}" for note in self.notes])
        parts = "\n".join(table), notes, *map(wrapped, [[self.verdict], [self.remedy]]), self.lines
        return "\n\n".join(filter(None, parts))


def tune(
    subject: Tunable,
    budget: float,
    limit: float | None = None,
    step: Step = None,
    job: int | None = None,
) -> Tuning:
    """Search for faster settings that give the same data, for `budget` seconds in all.

    Loading may add `limit` bytes to the process `job`, by default this one, and those below it.
    `step` is called with each timed batch.
    """
    # The warnings are of many workers and of short runs, both meant here.
    with warnings.catch_warnings(), status() as progress:
        warnings.simplefilter("ignore")
        return _Tuner(subject, budget, limit, step, job or os.getpid(), progress).run()


@dataclass
class _Tuner:
    """The state of one search: its deadline, the trials so far, and the best settings."""

    subject: Tunable
    budget: float
    limit: float | None
    step: Step
    job: int
    progress: Progress
    trials: dict[Settings, SettingsTrial] = field(default_factory=dict)
    best: Settings | None = None
    best_rate: float = 0  # batches a second
    data_check: DataCheck | None = None  # made once some other settings are faster
    cacheable: list[Cacheable] = field(default_factory=list)
    took: dict[Settings, float] = field(default_factory=dict)  # seconds, to time each
    untried: list[str] = field(default_factory=list)  # for lack of time
    baseline: int = 0  # bytes of PSS, before any loader was built
    deadline: float = 0  # of the present phase

    @property
    def trial_seconds(self) -> float:
        return min(self.budget * TRIAL_SHARE, LONGEST_TRIAL)

    def run(self) -> Tuning:
        """Time the present settings, try the candidates, and confirm the best."""
        began, self.baseline = clock.monotonic(), tree_pss_without_files(self.job)
        self.deadline = began + self.budget
        try:
            self._try(self.subject.present)
        except Stuck:
            raise UserError(
                f"the budget of {self.budget:g} s ended before the present settings were timed. "
                "Raise --budget, or use less data."
            ) from None
        # Present settings that do not fit in memory leave nothing to confirm against.
        fits = self.best is not None
        self.deadline = began + self.budget * (SEARCH_SHARE if fits else 1)
        try:
            self.cacheable = self._find_cacheable() if fits and self.subject.can_cache else []
        except Stuck:
            self.untried.append("a cache")
        for settings in map(self._tidied, self._candidates()):
            if fits:
                self.deadline = min(self.deadline, began + self.budget - self._time_to_confirm())
            try:
                if settings not in self.trials:
                    self._try(settings)
            except Stuck:
                self.untried.append(str(settings))
        self.deadline = began + self.budget
        return self._conclude(fits)

    def _time_to_confirm(self) -> float:
        """Return the seconds that the search must leave, so that its best can be confirmed."""
        present = self.subject.present
        if self.best is None or self.best == present:
            return 0
        return (paired.LEAST_BLOCKS + 1) * (self.took[present] + self.took[self.best])

    def _find_cacheable(self) -> list[Cacheable]:
        """Sample the present loader, and list the slow functions that draw no random numbers."""
        self.progress("Looking for work that can be cached")
        present, batches = self.subject.present, self._affordable(1 / self.best_rate)
        return self._in_a_fork(
            present, lambda: diagnose(self.subject.build(present), None, batches, 1).cacheable
        )

    def _candidates(self) -> Iterator[Settings]:
        """Yield the settings to try, with the likeliest gains first.

        Each is a variation of the best so far, so it must be tried before the next is asked for.
        """

        def best() -> Settings:
            return self.best or replace(present, prefetch_factor=1)

        def with_a_cache() -> Iterator[Settings]:
            """Yield the outermost function, and an inner one only if that did not help."""
            for found in [] if best().cached else self.cacheable:
                yield (settings := replace(best(), cached=found))
                if settings == self.best or settings not in self.trials:
                    return

        def with_processes(workers: int, reuses_memory: bool) -> Iterator[Settings]:
            settings = replace(best(), threads=False, num_workers=workers)
            settings = replace(settings, reuses_memory=settings.reuses_memory or reuses_memory)
            yield settings
            yield replace(settings, persistent_workers=True)

        present, cores = self.subject.present, usable_cores()
        filling = math.ceil(cores / self.subject.loaders)  # workers a loader, to use every core
        yield from with_a_cache()
        yield replace(best(), persistent_workers=True)
        yield from with_processes(filling, reuses_memory=False)
        yield replace(best(), threads=False, num_workers=0)
        yield from with_a_cache()  # whose gain a slow start of the workers may have hidden
        yield from with_processes(filling, reuses_memory=True)
        yield replace(best(), threads=True, num_workers=cores)
        if present.cache_data is not None:
            yield replace(best(), cache_data=not present.cache_data)
        yield replace(best(), threads=False, num_workers=max(1, filling // 2))
        # Reads that wait for storage gain from more workers than cores.
        for factor in 2, 0.5:
            last = None
            while last != best() and 1 <= best().num_workers * factor <= MOST_WORKERS:
                last = best()
                yield replace(last, num_workers=int(last.num_workers * factor))
        for prefetch in 4, 1:
            yield replace(best(), prefetch_factor=prefetch)

    def _tidied(self, settings: Settings) -> Settings:
        """Reset what means nothing without worker processes, and keep what the user's have."""
        present = self.subject.present
        if not settings.num_workers:
            settings = replace(settings, prefetch_factor=present.prefetch_factor)
        has_processes = bool(settings.num_workers) and not settings.threads
        persists = settings.persistent_workers or present.persistent_workers
        return replace(settings, persistent_workers=has_processes and persists)

    def _try(self, settings: Settings) -> None:
        """Record a trial of these settings. A failure rejects them, unless they are the present."""
        is_present = settings == self.subject.present
        if not is_present and (objection := self.subject.objection(settings)):
            self.trials[settings] = SettingsTrial(settings, rejected=objection)
            return
        self.progress(f"Trying {settings}")
        try:
            self.trials[settings] = self._judged(settings)
        except Exception as error:
            if is_present or isinstance(error, Stuck):
                raise
            failure = f"it failed with {cause_of(error)}"
            self.trials[settings] = SettingsTrial(settings, rejected=failure)
        self.subject.keep(self.best)

    def _judged(self, settings: Settings) -> SettingsTrial:
        """Measure these settings, and make them the best if they are faster and may be used."""
        need = within(self._remaining(), partial(self.subject.need, settings))
        kept = int(settings.cached.size * settings.cached.share_kept) if settings.cached else 0
        if shortfall := need._replace(memory=need.memory + kept).shortfall(self.limit):
            return SettingsTrial(settings, rejected=f"it needs {shortfall}")
        load, began = Load(self.job), clock.monotonic()
        seconds, pss = self._time(settings, partial(tree_pss_without_files, self.job))
        self.took[settings] = clock.monotonic() - began
        is_busy = (load.machine().other_work or 0) >= BUSY_CORES * len(allowed_cores())
        rate, memory = 1 / seconds, max(0, pss - self.baseline) + need.shm + kept
        rejected = None
        if self.limit is not None and memory > self.limit:
            rejected = f"the limit is {size(self.limit)}"
        elif rate > self.best_rate * (1 + self._gain_needed(settings)):
            if settings != self.subject.present:
                rejected = self._change_of_data(settings, seconds)
            if not rejected:
                self.best, self.best_rate = settings, rate
        return SettingsTrial(settings, rate, memory, rejected, is_busy)

    def _gain_needed(self, settings: Settings) -> float:
        """Return the share by which these settings must be faster than the best so far."""
        if not (self.best and self.best.cached):
            return GAIN
        old, new = (
            combined("", *self.subject.remedies(one)).effect for one in (self.best, settings)
        )
        return GAIN_FOR_OTHER_WEIGHTS if old is Effect.NONE and new is not Effect.NONE else GAIN

    def _in_a_fork(self, settings: Settings, work: Callable[[], Value]) -> Value:
        """Do some work with these settings on an untouched dataset, within the deadline."""
        within(self._remaining(), partial(self.subject.prepare, settings))
        result = within(self._remaining(), partial(in_a_fork, work))
        self._remaining()
        return result

    def _time(self, settings: Settings, weigh: Callable[[], int] = int) -> tuple[float, int]:
        """Return a new loader's seconds a batch in its later epochs, and `weigh()` while it ran."""

        def time() -> tuple[float, int]:
            seconds, weights, later = self.trial_seconds, [0], list[float]()
            with Epochs(self.subject.warmed(settings)) as epochs:
                # The first epoch pays what is paid only once. One batch of it does that, unless
                # its workers stay and would be left with work, or it may be a stream's only one.
                if settings.persistent_workers or self.subject.streams:
                    first = epochs.time(self.step, seconds).batch
                else:
                    first = math.inf
                    if not (epochs.can_be_sampled and epochs.has_workers):  # which are new anyway
                        next(iter(epochs.loader), None)
                end = clock.monotonic() + seconds
                try:
                    turn = epochs.time(self.step, seconds, weigh=lambda: weights.append(weigh()))
                except LoaderError:
                    if first == math.inf:
                        raise
                    return first, 0
                later.append(turn.batch)
                # An epoch that is too long is sampled, where there is time for that.
                share = share_that_fits(turn.epoch or math.inf, 2 * seconds)
                if share < 1 and share * (epochs.length or 0) >= STRETCHES * burst_of(
                    epochs.loader
                ):
                    later = [epochs.time(self.step, seconds, share).batch]
                while clock.monotonic() < end and len(later) < MOST_EPOCHS:
                    later.append(epochs.time(self.step, seconds).batch)
            return fmean(later), max(weights)

        return self._in_a_fork(settings, time)

    def _affordable(self, seconds: float) -> int:
        """Count the batches that can be looked at in a trial's time, at `seconds` each."""
        fitting = min(MOST_FIXED, int(self.trial_seconds / seconds))
        return max(FEWEST_CHECKED, self.subject.loaders, fitting)

    def _change_of_data(self, settings: Settings, seconds: float) -> str | None:
        """Say why these settings, which take `seconds` a batch, may give other data, or None."""
        if self.data_check is None:
            self.data_check = within(self._remaining(), partial(self._learn_the_data, seconds))
        return within(self._remaining(), partial(self.data_check.objection, settings))

    def _learn_the_data(self, seconds: float) -> DataCheck:
        """Read as many of the present batches as fit in a trial, at `seconds` each or slower."""
        present = self.trials[self.subject.present]
        reference = self._stand_in_for(present.settings) if present.rejected else present.settings
        batches = self._affordable(max(seconds, 1 / (present.batches_per_second or 1)))
        return DataCheck(self.subject, reference, batches, STREAM_TRIALS * self.trial_seconds)

    def _stand_in_for(self, settings: Settings) -> Settings:
        """Return the nearest settings that fit in memory, in place of some that do not."""
        for smaller in (
            replace(settings, prefetch_factor=1),
            replace(settings, num_workers=0, threads=False),
            replace(settings, num_workers=0, threads=False, cache_data=False),
        ):
            if not (
                self.subject.objection(smaller) or self.subject.need(smaller).shortfall(self.limit)
            ):
                return smaller
        raise UserError(
            "no settings like the present ones fit in memory, so the data cannot be compared."
        )

    def _remaining(self) -> float:
        """Return the seconds until the deadline, or raise Stuck if it has passed.

        Every wait is limited to this, so Stuck always means that the time is up.
        """
        if (seconds := self.deadline - clock.monotonic()) <= 0:
            raise Stuck(self.budget)
        return seconds

    def _conclude(self, fits: bool) -> Tuning:
        """Confirm the best settings, and word the result. `fits` is said of the present ones."""
        trials, winner, speedup = list(self.trials.values()), self.best, None
        notes = list(self.subject.cautions)
        # A cache alone is held to the random parts too.
        if self.data_check and (not winner or replace(winner, cached=None) != self.subject.present):
            notes += self.data_check.notes
        unsettled, doubts = self._unsettled()
        keep = "" if unsettled else " Keep the present settings."
        if not winner:
            table = Tuning(trials, None, None, doubts, "", notes)
            raise UserError(f"no settings could be used.\n\n{table}")
        recommend = not fits
        if not fits:
            verdict = f"The present settings do not fit. The fastest that do: {winner}."
        elif winner == self.subject.present:
            verdict = f"Nothing usable that was measured was {GAIN:.0%} faster.{keep}"
        elif (found := self._confirm(winner)).low is None or found.high is None:
            verdict = (
                f"{winner} looked faster, but there was no time to confirm it. Raise --budget."
            )
        else:
            speedup, outcome = [found.ratio, found.low, found.high], found.verdict(GAIN)
            recommend = outcome == "slower"  # said of the present settings
            verdict = (
                f"Against the present settings, {winner} was {found.ratio:.2f} times as fast in "
                f"the epochs after the first (95 % interval {found.low:.2f} to {found.high:.2f})."
            )
            if outcome == "inconclusive":
                verdict += " That settles nothing. Raise --budget, or wait for a quiet machine."
            elif not recommend:
                verdict += f" That is no gain.{keep}"
        verdict = f"{verdict} {doubts}".strip()
        if not recommend:
            return Tuning(trials, None, speedup, verdict, "", notes, "", unsettled)
        remedy = combined("Make this change", *self.subject.remedies(winner))
        notes += self._notes_on_the_cache(winner, remedy.effect)
        lines = self.subject.lines(winner)
        return Tuning(trials, winner, speedup, verdict, lines, notes, str(remedy), unsettled)

    def _unsettled(self) -> tuple[list[str], str]:
        """List what the budget or other programs kept from being measured, and say so."""
        others = [one for one in self.trials.values() if one.settings != self.best]
        untried = [
            *self.untried,
            *(str(one.settings) for one in others if one.rejected == TOO_LONG),
        ]
        untried = list(dict.fromkeys(untried))
        disturbed = [str(one.settings) for one in others if one.was_disturbed and not one.rejected]
        words = []
        if untried:
            words.append(
                f"Nothing is known about these, for which --budget was too short: "
                f"{'; '.join(untried)}."
            )
        if disturbed:
            words.append(
                f"Other programs kept the machine busy in {plural(len(disturbed), 'trial')}, "
                "whose settings may be faster than they seemed."
            )
        return untried + disturbed, " ".join(words)

    def _notes_on_the_cache(self, winner: Settings, effect: Effect) -> list[str]:
        """Say what the advice to cache rests on, and what the cache gives with no other change."""
        if not (winner.cached and self.data_check):
            return []
        found, present = winner.cached, self.trials[self.subject.present]
        notes = [
            f"That {found.name} can be cached rests on the items of "
            f"{plural(self.data_check.batches, 'batch')}, which were compared over two epochs. The "
            f"cache will take about {size(found.size * found.share_kept)}."
        ]
        alone = self.trials.get(replace(present.settings, cached=found))
        if effect is not Effect.NONE and alone and not alone.rejected:
            ratio = (alone.batches_per_second or 0) / (present.batches_per_second or math.inf)
            if ratio > 1 + GAIN:
                notes.append(
                    f"With `--cache {found.name}` alone, one trial was {ratio:.2f} times as fast "
                    f"as the present settings. {Effect.NONE.value}"
                )
        return notes

    def _confirm(self, winner: Settings) -> paired.Estimate:
        """Estimate how many times as fast `winner` is as the present settings.

        Both are timed anew, since the best of many trials is biased in its own favour.
        """
        self.progress(f"Confirming {winner}")
        sides, logs, found = [self.subject.present, winner], list[float](), paired.Estimate(1)
        with suppress(Stuck):
            while len(logs) < FEWEST_PAIRS or (
                found.verdict(GAIN) == "inconclusive" and len(logs) < MOST_PAIRS
            ):
                seconds = {
                    one: self._time(one)[0] for one in random.SystemRandom().sample(sides, 2)
                }
                logs.append(math.log(seconds[self.subject.present] / seconds[winner]))
                found = paired.estimate(logs, paired.RUN_ERROR)
        return found
