"""One comparison: what the change reaches, then output and memory, and the clock last.

Among many cases it makes a brief pass over all, and a close pass over a few. It then stops as soon
as it has a reason not to merge.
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

THRESHOLD = 0.02  # the share by which a case must be slower to count, by default
SECONDS_A_CASE = 6  # of timing by default, which settles most cases
LEAST_BUDGET = 60  # seconds by default, so that a noisy case among few is settled too
MOST_BUDGET = 120  # seconds by default, since somebody is waiting
FEW_CASES = 8  # up to so many, choosing would save little, and each gets a close pass
CHOSEN_SECONDS = 10  # of budget at least, for each case that is chosen among many
CHOSEN_BLOCKS = 6  # and room for so many of its blocks, which is twice what an interval needs
# Timing that may stop early rules out a slowdown somewhat above the threshold: 5 % for 2 %.
SOUGHT_FACTOR = 2.5  # times a small threshold
SOUGHT_MARGIN = 0.03  # a share that is added to a large one
WITH_WORKERS = 2  # times the slowdown that is sought, as such blocks vary far more
NEW_PYTHONS = 120  # seconds more, where each round of blocks must do its own imports
MORE_WORK = 1.1  # times the base's counts, beyond which the cases beside it are timed too


@dataclass(frozen=True)
class Options:
    """What a caller may ask of one comparison."""

    budget: float | None = None  # seconds of timing
    threshold: float = THRESHOLD
    examining: bool = True  # output, work and memory are compared. If not, every case is timed
    timing: bool = True
    thorough: bool = False  # every case that the change reaches gets a close pass
    everything: bool = False  # those that it does not reach are timed too
    accepted: Collection[str] = ()
    final: bool = True  # a slowdown is confirmed and explained, as it blocks a merge
    added: Pair[float] | None = None  # for calibration: shares by which head is slowed
    least_budget: float = LEAST_BUDGET


class Stopwatch:
    """Adds up a run's seconds by what they were spent on."""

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
    """A comparison under way. Call `examine`, `measure_sizes` and `time`, and read `verdicts`."""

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
        """Whether some case is already worse in a way that is not accepted."""
        accepted = self._options.accepted
        return any(objections(accepted, one.worse, one.name) for one in self.verdicts.values())

    def examine(self) -> None:
        """Give each case the verdict that follows from exact evidence, with no timing."""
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
        """Take a pass's verdicts in.

        A difference or a failure counts at whichever size it shows.
        """
        self.passes.append(found)
        for name, verdict in found.verdicts.items():
            brief = self.verdicts.get(name)
            if brief and brief.checked and not verdict.reached:
                if verdict.verdict == "same" or verdict.skipped_by_suite:
                    continue
                verdict = replace(verdict, reached=True)
            self.verdicts[name] = _with_findings_of(brief, verdict) if brief else verdict

    def only_head_runs(self) -> set[str]:
        """Return the cases that failed or were skipped on the base, and ran on head."""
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
        """Time the cases that need it, or those chosen among them, and mark the rest as untimed."""
        options, timed = self._options, list(filter(self._is_timed, self._cases))
        if not options.timing or (self._chooses and self._is_decided):
            return self._leave(timed, DECIDED if options.timing else "it was not timed")
        if not self._choice:
            return self._time(timed)
        close = self.passes[-1]
        first = [
            case
            for case in timed
            if case.is_control or (not close.is_brief and case.name in close.evidence)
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
        """Tell whether a case's time is wanted: the change reaches it, or an option asks for it."""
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
        """Return the slowdown whose absence ends a case's timing early, or None if none does."""
        if not self._stops_early:
            return None
        sides = (side for one in self.passes for side in one.evidence.get(case.name, ()))
        profiles = (side.of(SamplingInstrument) for side in sides)
        has_workers = any(profile and profile.parallel for profile in profiles)
        threshold = self._options.threshold
        sought = min(SOUGHT_FACTOR * threshold, threshold + SOUGHT_MARGIN)
        if has_workers:
            sought *= WITH_WORKERS
        return min(sought, max(LARGEST_DOUBT, threshold))

    def _usual_budget(self, tests: Sequence[PairedTest]) -> float:
        """Return the seconds for these tests, where the user has given no budget."""
        if self._chooses:  # most tests then end long before
            wanted = sum(max(CHOSEN_SECONDS, CHOSEN_BLOCKS * test.expected) for test in tests)
        else:
            for_epochs = epochs.LEAST_BLOCKS * self.timer.two_epochs
            wanted = max(self._options.least_budget, SECONDS_A_CASE * len(tests), for_epochs)
        return min(wanted, MOST_BUDGET) + (NEW_PYTHONS if self.timer.has_two_pythons else 0)

    def _time(self, cases: Sequence[Case]) -> None:
        """Time these cases within one budget, and confirm and explain those that look slower."""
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
        # The surest goes first. Once one is confirmed, the others need not be.
        for test in sorted(suspects, key=lambda test: -(results[test.name].low or 0)):
            verdict = results[test.name]
            is_accepted = verdict.verdict == "slower" and not objections(
                options.accepted, ["time"], test.name
            )
            if not (is_accepted or self._is_decided) and (options.final or self._stops_early):
                with self._stopwatch.on("confirming"):
                    verdict = timer.confirmed(test, exact[test.name], budget)
            if verdict.verdict == "slower" and options.final:
                with self._stopwatch.on("profiling"):
                    verdict = timer.explained(verdict)
            self.verdicts[test.name] = verdict


def _with_findings_of(brief: Verdict, close: Verdict) -> Verdict:
    """Return the close pass's verdict, with any failure or difference of the brief one."""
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
    """Tell whether a case got slower or faster, or does clearly more work."""
    more_work = any(new > MORE_WORK * old for old, new in verdict.work_moved().values())
    return more_work or verdict.verdict in ("slower", "faster")


def _two_epochs(found: Examination) -> float:
    """Estimate the seconds that both sides take for two epochs of a user's loader, or else 0."""
    readings = (side.of(BatchesInstrument) for pair in found.evidence.values() for side in pair)
    return sum(one.seconds / (one.extent.seen.share or 1) for one in readings if one and one.extent)
