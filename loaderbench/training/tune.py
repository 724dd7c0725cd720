"""Searching for faster settings of a loader, and confirming them against the present ones."""

import gc
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from loaderbench import clock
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
from loaderbench.training.data_check import DataCheck
from loaderbench.training.tunable import Settings, Tunable
from loaderbench.units import size

GAIN = 0.05  # the share by which settings must be faster. Less is not worth a change
SEARCH_SHARE = 0.5  # of the budget. The rest is for confirming the best settings
MOST_WORKERS = 64  # for one loader. Doubling ends here, before it exhausts the machine
TRIAL_SHARE = 0.01  # of the budget, for timing one trial, so that a dozen leave time for checks
LONGEST_TRIAL = 5  # seconds. A trial only ranks the settings, and the winner is timed again
FEWEST_CHECKED = 4  # batches that are compared however slow they are, since one proves little
MOST_CHECKED = 200  # batches that are compared however fast they are, since each is hashed
STREAM_TRIALS = 8  # times a trial's seconds, for reading a stream, which must be read to its end


@dataclass(frozen=True)
class SettingsTrial(Result):
    """What was measured under one choice of settings, and why it was rejected, if it was."""

    settings: Settings
    batches_per_second: float | None = None
    memory: int | None = None  # bytes added to the process, with the estimate for /dev/shm
    rejected: str | None = None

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
    """Search for faster settings that give the same data, for `budget` seconds in all.

    Loading may add `limit` bytes to this process. `step` is called with each timed batch.
    """
    # The warnings are of many workers and of short runs, both meant here.
    with warnings.catch_warnings(), status() as progress:
        warnings.simplefilter("ignore")
        return _Tuner(subject, budget, limit, step, progress).run()


@dataclass
class _Tuner:
    """The state of one search: its deadline, the trials so far, and the best settings."""

    subject: Tunable
    budget: float
    limit: float | None
    step: Step
    progress: Progress
    trials: dict[Settings, SettingsTrial] = field(default_factory=dict)
    best: Settings | None = None
    best_rate: float = 0  # batches a second
    data_check: DataCheck | None = None  # made once some other settings are faster
    baseline: int = 0  # bytes of PSS, before any loader was built
    deadline: float = 0  # of the present phase

    @property
    def trial_seconds(self) -> float:
        return min(self.budget * TRIAL_SHARE, LONGEST_TRIAL)

    def run(self) -> Tuning:
        """Time the present settings, try the candidates, and confirm the best."""
        began, self.baseline = clock.monotonic(), tree_pss()
        self.deadline = began + self.budget
        present, notes = self.subject.present, []
        try:
            self._try(present)
        except Stuck:
            raise UserError(
                f"the budget of {self.budget:g} s ended before the present settings were timed. "
                "Raise --budget, or use less data."
            ) from None
        # Present settings that do not fit in memory leave nothing to confirm against.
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
        notes += self.data_check.notes if self.data_check else []
        self.deadline = began + self.budget
        return self._conclude(fits, notes)

    def _candidates(self) -> Iterator[Settings]:
        """Yield the settings to try, with the likeliest gains first.

        Each is a variation of the best so far, so it must be tried before the next is asked for.
        """

        def best() -> Settings:
            return self.best or replace(present, prefetch_factor=1)

        present, cores = self.subject.present, usable_cores()
        filling = math.ceil(cores / self.subject.loaders)  # workers a loader, to use every core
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
        """Record a trial of these settings. A failure rejects them, unless they are the present."""
        self._remaining()
        self.progress(f"Trying {settings}")
        try:
            self.trials[settings] = self._judged(settings)
        except Exception as error:
            if settings == self.subject.present or isinstance(error, Stuck):
                raise
            last_line = str(error).strip().rpartition("\n")[2]
            failure = f"it failed with {type(error).__name__}: {last_line}"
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
        """Time a new loader briefly. Return its seconds a batch, and the PSS while it ran."""
        weights = [0]

        def take_turn() -> float:
            epochs = Epochs(self.subject.build(settings))
            turn = epochs.time(
                self.step, self.trial_seconds, weigh=lambda: weights.append(tree_pss())
            )
            return turn.batch

        seconds = within(self._remaining(), take_turn)
        self._remaining()
        return seconds, max(weights)

    def _change_of_data(self, settings: Settings, seconds: float) -> str | None:
        """Say why these settings, which take `seconds` a batch, may give other data, or None."""
        if self.data_check is None:
            self.data_check = within(self._remaining(), partial(self._learn_the_data, seconds))
        return within(self._remaining(), partial(self.data_check.objection, settings))

    def _learn_the_data(self, seconds: float) -> DataCheck:
        """Read as many of the present batches as fit in a trial, at `seconds` each or slower."""
        present = self.trials[self.subject.present]
        reference = self._stand_in_for(present.settings) if present.rejected else present.settings
        seconds = max(seconds, 1 / (present.batches_per_second or 1))
        affordable = min(MOST_CHECKED, int(self.trial_seconds / seconds))
        batches = max(FEWEST_CHECKED, self.subject.loaders, affordable)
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

    def _conclude(self, fits: bool, notes: list[str]) -> Tuning:
        """Confirm the best settings, and word the result. `fits` is said of the present ones."""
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
        """Estimate how many times as fast `winner` is as the present settings.

        Both are timed anew, since the best of many trials is biased in its own favour.
        """
        self.progress(f"Confirming {winner}")
        new, old = (partial(self.subject.build, one) for one in (winner, self.subject.present))
        with suppress(Stuck):
            left = self._remaining()
            found = compare(new, old, self.step, budget=left, threshold=GAIN, time_only=True)
            return paired.Estimate(found.ratio, found.low, found.high)
        return paired.Estimate(1)
