"""One comparison: what the change reaches, then output and memory, and the clock last.

Among many cases it takes a brief look at all, and a close one at a few. It then stops as soon as
it has a reason not to merge.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.gate.instruments import epochs
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.queue.choice import Choice
from loaderbench.gate.queue.evidence import Examination, Examiner, owed_by
from loaderbench.gate.queue.order import set_priorities
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.queue.timer import PairTimer
from loaderbench.gate.sides import Side
from loaderbench.gate.verdicts import (
    DECIDED,
    HARDLY_REACHED,
    LARGEST_DOUBT,
    LEFT_TO_OTHERS,
    Verdict,
)
from loaderbench.gate.verdicts.accepting import objections
from loaderbench.gate.worker.messages import Pair
from loaderbench.timing import paired

THRESHOLD = 0.02
SECONDS_A_CASE = 6
LEAST_BUDGET, MOST_BUDGET = 60, 120  # by default
FEW_CASES = 8  # up to so many, each gets a close look
CHOSEN_SECONDS, CHOSEN_BLOCKS = 10, 6  # at least, for each of those that are chosen among many
WITH_WORKERS = 2  # times the slowdown that is sought, as such blocks vary far more
NEW_PYTHONS = 120  # seconds more, where each round of blocks must do its own imports
MORE_WORK = 1.1  # times the base's counts, beyond which the cases beside it are timed too


@dataclass(frozen=True)
class Options:
    budget: float | None = None  # seconds of timing
    threshold: float = THRESHOLD
    examining: bool = True  # output, work and memory are compared. If not, every case is timed
    timing: bool = True
    thorough: bool = False  # every case that the change reaches gets a close look
    everything: bool = False  # those that it does not reach are timed too
    accepted: Collection[str] = ()
    final: bool = True  # a slowdown is confirmed and explained, as it blocks a merge
    added: Pair[float] | None = None  # for calibration: shares by which head is slowed
    least_budget: float = LEAST_BUDGET


class Stopwatch:
    """Where a run's seconds go."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def on(self, what: str) -> Iterator[None]:
        began = clock.now()
        try:
            yield
        finally:
            self.seconds[what] += clock.now() - began


class Comparing:
    def __init__(
        self,
        examiner: Examiner,
        cases: Sequence[Case],
        sides: Pair[Side],
        options: Options,
        stopwatch: Stopwatch,
    ) -> None:
        self._examiner, self._cases, self._sides = examiner, cases, sides
        self._options, self._stopwatch = options, stopwatch
        wants_all = (
            options.thorough or options.everything or options.budget or not options.examining
        )
        self._chooses = len(cases) > FEW_CASES and not wants_all
        # Where each block costs new imports, the threshold itself is out of reach.
        is_costly = sides[0].upgrades != sides[1].upgrades and not cases[0].is_loader
        self._stops_early = self._chooses or (is_costly and not wants_all)
        self._choice: Choice | None = None
        self.passes: list[Examination] = []  # the brief one first
        self.verdicts: dict[str, Verdict] = {}
        self.error = paired.error_rate(1)
        self.timer = PairTimer(
            examiner.suite,
            examiner.worker,
            examiner.progress,
            sides,
            {case.name: case for case in cases},
            options.added,
        )

    @property
    def _is_decided(self) -> bool:
        accepted = self._options.accepted
        return any(objections(accepted, one.worse, one.name) for one in self.verdicts.values())

    def examine(self) -> None:
        """The exact evidence."""
        cases = self._cases
        if not self._options.examining:
            self.verdicts = {
                case.name: Verdict(case.name, "same", owed=owed_by(case) or "time")
                for case in cases
            }
            return
        if self._chooses:
            with self._stopwatch.on("a brief look at every case"):
                self._add(self._examiner.examine(cases, self._sides, briefly=True))
            if self._is_decided and self._options.timing:
                return
            self._choice = Choice(self.passes[0], cases, bool(self._examiner.suite.small))
            cases = self._choice.first()
        if cases:
            with self._stopwatch.on("output and memory"):
                self._add(self._examiner.examine(cases, self._sides))

    def _add(self, found: Examination) -> None:
        """A difference, or a failure on both sides, counts at whichever size it shows."""
        self.passes.append(found)
        for name, verdict in found.verdicts.items():
            brief = self.verdicts.get(name)
            if brief and brief.checked and not verdict.reached:
                if verdict.verdict == "same" or verdict.skipped_by_suite:
                    continue
                verdict = replace(verdict, reached=True)
            self.verdicts[name] = _with_findings_of(brief, verdict) if brief else verdict

    def only_head_runs(self) -> set[str]:
        evidence = (item for one in self.passes for item in one.evidence.items())
        return {name for name, (base, head) in evidence if base.failure and not head.failure}

    def measure_sizes(self) -> None:
        """Compare the sizes that `track_` benchmarks report. They are memory, and need no clock."""
        cases = [case for case in self._cases if self.verdicts[case.name].owed == "memory"]
        if not cases or (self._chooses and self._is_decided):
            return
        error = paired.error_rate(len(cases))
        tests = [PairedTest.of(case, error, self._options.threshold) for case in cases]
        with self._stopwatch.on("output and memory"):
            self.timer.run(tests, self._options.budget or self._usual_budget(tests), "Measuring")
        self.verdicts |= {test.name: test.result(self.verdicts[test.name]) for test in tests}

    def time(self) -> None:
        options, timed = self._options, list(filter(self._is_timed, self._cases))
        if not options.timing or (self._chooses and self._is_decided):
            return self._leave(timed, DECIDED if options.timing else "it was not timed")
        if not self._choice:
            return self._time(timed)
        close = self.passes[-1]
        first = [
            case
            for case in timed
            if case.is_control or not close.is_brief and case.name in close.evidence
        ]
        spared = [
            case
            for case in first
            if not case.is_control and self._choice.cannot_be_slower(case, close)
        ]
        self._leave(spared, HARDLY_REACHED)
        self._time([case for case in first if case not in spared])
        beside: list[Case] = []
        if not self._is_decided:
            moved = [case.name for case in first if _has_moved(self.verdicts[case.name])]
            beside = [case for case in self._choice.beside(moved) if case in timed]
            self._time(beside)
        rest = [case for case in timed if case not in (*first, *beside)]
        self._leave(rest, DECIDED if self._is_decided else LEFT_TO_OTHERS)

    def _is_timed(self, case: Case) -> bool:
        verdict = self.verdicts[case.name]
        asked_for = verdict.verdict == "same" and (self._options.everything or case.is_control)
        return verdict.owed == "time" or (asked_for and owed_by(case) == "time")

    def _leave(self, cases: Sequence[Case], reason: str) -> None:
        """Leave cases untimed. Unless an answer cut the run short, their time is then not owed."""
        for case in cases:
            verdict = self.verdicts[case.name]
            self.verdicts[case.name] = replace(
                verdict,
                verdict="inconclusive",
                reason=verdict.reason or reason,
                owed=verdict.owed if reason == DECIDED else "",
            )

    def _sought(self, case: Case) -> float | None:
        """The slowdown that must be ruled out before its timing ends early."""
        if not self._stops_early:
            return None
        sides = (side for one in self.passes for side in one.evidence.get(case.name, ()))
        profiles = (side.of(SamplingInstrument) for side in sides)
        has_workers = any(profile and profile.parallel for profile in profiles)
        threshold = self._options.threshold
        sought = min(2.5 * threshold, threshold + 0.03) * (WITH_WORKERS if has_workers else 1)
        return min(sought, max(LARGEST_DOUBT, threshold))

    def _usual_budget(self, tests: Sequence[PairedTest]) -> float:
        if self._chooses:  # most tests then end long before
            wanted = sum(max(CHOSEN_SECONDS, CHOSEN_BLOCKS * test.expected) for test in tests)
        else:
            for_epochs = epochs.LEAST_BLOCKS * self.timer.two_epochs
            wanted = max(self._options.least_budget, SECONDS_A_CASE * len(tests), for_epochs)
        return min(wanted, MOST_BUDGET) + (NEW_PYTHONS if self.timer.has_two_pythons else 0)

    def _time(self, cases: Sequence[Case]) -> None:
        if not cases:
            return
        options, timer = self._options, self.timer
        error = paired.error_rate(len(cases))
        self.error = min(self.error, error)
        tests = [
            PairedTest(
                case.name,
                error,
                options.threshold,
                sought=self._sought(case),
                stops_at_a_suspicion=self._stops_early,
            )
            for case in cases
        ]
        if self.passes:
            found = self.passes[-1]
            set_priorities(tests, found)
            timer.two_epochs, timer.imports = _two_epochs(found), found.imports
        budget = options.budget or self._usual_budget(tests)
        with self._stopwatch.on("timing"):
            timer.run(tests, budget)
        exact = {test.name: replace(self.verdicts[test.name], owed="time") for test in tests}
        results = {test.name: test.result(exact[test.name]) for test in tests}
        suspects = [
            test for test in tests if results[test.name].verdict == "slower" or test.is_suspect
        ]
        self.verdicts |= {test.name: results[test.name] for test in tests if test not in suspects}
        for test in sorted(suspects, key=lambda test: -(results[test.name].low or 0)):
            verdict = results[test.name]
            is_open = verdict.verdict != "slower" or objections(
                options.accepted, ["time"], test.name
            )
            if is_open and not self._is_decided and (options.final or self._stops_early):
                with self._stopwatch.on("confirming"):
                    verdict = timer.confirmed(test, exact[test.name], budget)
            if verdict.verdict == "slower" and options.final:
                with self._stopwatch.on("profiling"):
                    verdict = timer.explained(verdict)
            self.verdicts[test.name] = verdict


def _with_findings_of(brief: Verdict, close: Verdict) -> Verdict:
    if brief.newly_failed and not close.newly_failed:
        close = replace(close, newly_failed=True, reason=brief.reason)
    is_graver = "output" in brief.worse and "output" not in close.worse
    if is_graver or (brief.output_changed and not close.output_changed):
        close = replace(
            close,
            output_changed=True,
            output_difference=brief.output_difference,
            first_changed=brief.first_changed,
            right=brief.right,
        )
    return close


def _has_moved(verdict: Verdict) -> bool:
    more_work = any(new > MORE_WORK * old for old, new in verdict.work_moved().values())
    return more_work or verdict.verdict in ("slower", "faster")


def _two_epochs(found: Examination) -> float:
    """About the seconds that both sides take for them, if the case is a user's loader."""
    readings = (side.of(BatchesInstrument) for pair in found.evidence.values() for side in pair)
    return sum(one.seconds / (one.extent.seen.share or 1) for one in readings if one and one.extent)
