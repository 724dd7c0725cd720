"""Searching for faster settings of a loader, and confirming them against the present ones."""

import gc
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from loaderbench.errors import UserError
from loaderbench.memory import tree_pss
from loaderbench.progress import Progress, status
from loaderbench.system import usable_cores
from loaderbench.timing import paired
from loaderbench.timing.compare import compare
from loaderbench.timing.epochs import Epochs, Step
from loaderbench.timing.remedies import combined
from loaderbench.timing.render import wrapped
from loaderbench.timing.result import Result
from loaderbench.timing.timeouts import Stuck, within
from loaderbench.training.sameness import Sameness
from loaderbench.training.tunable import Settings, Tunable
from loaderbench.units import size

GAIN = 0.05  # less than this is not worth a change
SEARCH_SHARE = 0.5  # of the budget; the rest is for the confirmation
MOST_WORKERS = 64


@dataclass(frozen=True)
class SettingsTrial(Result):
    settings: Settings
    batches_per_second: float | None = None
    memory: int | None = None  # bytes added to the process, with the estimate for /dev/shm
    rejected: str | None = None

    def columns(self) -> str:
        rate = "" if self.batches_per_second is None else f"{self.batches_per_second:,.2f}"
        memory = "" if self.memory is None else size(self.memory)
        return f"{rate:>10} {memory:>9}"


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    trials: list[SettingsTrial]  # the first has the present settings
    recommended: Settings | None
    speedup: list[float] | None  # of the best over the present: the ratio and its 95 % interval
    verdict: str
    lines: str
    notes: list[str]
    remedy: str = ""  # what else the `lines` need, and what they change

    def __repr__(self) -> str:
        width = max(len(str(one.settings)) for one in self.trials)
        table = [f"{'':{width}} {'batches/s':>10} {'memory':>9}"]
        for one in self.trials:
            remarks = filter(None, ["present" if one is self.trials[0] else "", one.rejected])
            table.append(f"{one.settings!s:{width}} {one.columns()}  {'; '.join(remarks)}".rstrip())
        notes = "\n".join(f"Note: {note}" for note in self.notes)
        parts = "\n".join(table), notes, self.verdict, wrapped([self.remedy]), self.lines
        return "\n\n".join(filter(None, parts))


def tune(subject: Tunable, budget: float, limit: float | None = None, step: Step = None) -> Tuning:
    """`budget` is seconds in all. `limit` is the bytes that loading may add to this process."""
    # The warnings are of many workers and of short runs, both meant here.
    with warnings.catch_warnings(), status() as progress:
        warnings.simplefilter("ignore")
        return _Tuner(subject, budget, limit, step, progress).run()


@dataclass
class _Tuner:
    subject: Tunable
    budget: float
    limit: float | None
    step: Step
    progress: Progress
    trials: dict[Settings, SettingsTrial] = field(default_factory=dict)
    best: Settings | None = None
    best_rate: float = 0
    sameness: Sameness | None = None

    def run(self) -> Tuning:
        began, self.baseline = time.monotonic(), tree_pss()
        self.deadline, self.sample_seconds = began + self.budget, min(self.budget / 100, 5)
        present, notes = self.subject.present, []
        try:
            self._try(present)
        except Stuck:
            raise UserError(
                f"the budget of {self.budget:g} s ended before the present settings were timed. "
                "Raise --budget, or use less data."
            ) from None
        fits = self.best is not None
        self.deadline = began + self.budget * (SEARCH_SHARE if fits else 1)
        try:
            for settings in self._candidates():
                if not settings.num_workers:
                    settings = replace(settings, prefetch_factor=present.prefetch_factor)
                if settings not in self.trials:
                    self._try(settings)
        except Stuck:
            notes.append("The budget ended the search early. Raise --budget to try more.")
        notes += sorted(self.sameness.notes) if self.sameness else []
        self.deadline = began + self.budget
        return self._conclude(fits, notes)

    def _candidates(self) -> Iterator[Settings]:
        """One setting at a time, each from the best so far, and the likeliest gains first."""

        def best() -> Settings:
            return self.best or replace(present, prefetch_factor=1)

        present, cores = self.subject.present, usable_cores()
        filling = math.ceil(cores / self.subject.loaders)
        yield replace(best(), threads=False, num_workers=filling)
        yield replace(best(), threads=False, num_workers=filling, reuses_memory=True)
        yield replace(best(), threads=True, num_workers=cores)
        yield replace(best(), threads=False, num_workers=0)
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

    def _try(self, settings: Settings) -> None:
        self._remaining()
        self.progress(f"Trying {settings}")
        try:
            self.trials[settings] = self._judged(settings)
        except Exception as error:
            if settings == self.subject.present or isinstance(error, Stuck):
                raise
            said = str(error).strip().rpartition("\n")[2]
            failure = f"it failed with {type(error).__name__}: {said}"
            self.trials[settings] = SettingsTrial(settings, rejected=failure)
        self.subject.keep(self.best)
        gc.collect()

    def _judged(self, settings: Settings) -> SettingsTrial:
        """Measure these settings, and make them the best if they are faster and may be used."""
        is_present = settings == self.subject.present
        if not is_present and (objection := self.subject.objection(settings)):
            return SettingsTrial(settings, rejected=objection)
        need = self.subject.need(settings)
        if shortfall := need.shortfall(self.limit):
            return SettingsTrial(settings, rejected=f"it needs {shortfall}")
        seconds, pss = self._time(settings)
        rate, memory = 1 / seconds, max(0, pss - self.baseline) + need.shm
        if self.limit is not None and memory > self.limit:
            return SettingsTrial(settings, rate, memory, f"the limit is {size(self.limit)}")
        if rate > self.best_rate * (1 + GAIN):
            if not is_present and (change := self._change_of_data(settings, seconds)):
                return SettingsTrial(settings, rate, memory, change)
            self.best, self.best_rate = settings, rate
        return SettingsTrial(settings, rate, memory)

    def _time(self, settings: Settings) -> tuple[float, int]:
        """The seconds a batch of a new loader, and the PSS."""
        weights = [0]

        def take_turn() -> float:
            epochs = Epochs(self.subject.build(settings))
            turn = epochs.time(
                self.step, self.sample_seconds, weigh=lambda: weights.append(tree_pss())
            )
            return turn.batch

        seconds = within(self._remaining(), take_turn)
        self._remaining()
        return seconds, max(weights)

    def _change_of_data(self, settings: Settings, seconds: float) -> str | None:
        if self.sameness is None:
            present = self.trials[self.subject.present]
            reference = self._least(present.settings) if present.rejected else present.settings
            seconds = max(seconds, 1 / (present.batches_per_second or 1))
            count = max(4, self.subject.loaders, min(200, int(self.sample_seconds / seconds)))
            learn = partial(Sameness, self.subject, reference, count, 8 * self.sample_seconds)
            self.sameness = within(self._remaining(), learn)
        return within(self._remaining(), partial(self.sameness.objection, settings))

    def _least(self, settings: Settings) -> Settings:
        """The nearest settings that fit, to stand in for present ones that do not."""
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
        """Every wait is limited to this, so Stuck always means that the time is up."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Stuck(self.budget)
        return seconds

    def _conclude(self, fits: bool, notes: list[str]) -> Tuning:
        trials, winner, speedup = list(self.trials.values()), self.best, None
        if not winner:
            table = Tuning(trials, None, None, "", "", notes)
            raise UserError(f"no settings could be used.\n\n{table}")
        recommend = not fits
        if not fits:
            verdict = f"The present settings do not fit. The fastest that do: {winner}."
        elif winner == self.subject.present:
            verdict = f"Keep the present settings: nothing usable was {GAIN:.0%} faster."
        elif (found := self._confirm(winner)).low is None or found.high is None:
            verdict = (
                f"{winner} looked faster, but there was no time to confirm it. Raise --budget."
            )
        else:
            speedup, outcome = [found.ratio, found.low, found.high], found.verdict(GAIN)
            recommend = outcome == "slower"  # said of the present settings
            verdict = (
                f"Against the present settings, {winner} was {found.ratio:.2f} times as fast "
                f"(95 % interval {found.low:.2f} to {found.high:.2f})."
            )
            if not recommend:
                more = ", or raise --budget" if outcome == "inconclusive" else ""
                verdict += f" That is no confirmed gain. Keep the present settings{more}."
        if not recommend:
            return Tuning(trials, None, speedup, verdict, "", notes)
        remedy = combined("Make this change", *self.subject.remedies(winner))
        lines = self.subject.lines(winner)
        return Tuning(trials, winner, speedup, verdict, lines, notes, str(remedy))

    def _confirm(self, winner: Settings) -> paired.Estimate:
        """Present over winner, timed anew: the search's luck is not used again."""
        self.progress(f"Confirming {winner}")
        new, old = (partial(self.subject.build, one) for one in (winner, self.subject.present))
        with suppress(Stuck):
            left = self._remaining()
            found = compare(new, old, self.step, budget=left, threshold=GAIN, time_only=True)
            return paired.Estimate(found.ratio, found.low, found.high)
        return paired.Estimate(1)
