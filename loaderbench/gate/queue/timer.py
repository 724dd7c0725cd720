"""Timing cases on two sides, and confirming a slowdown in a new Python before it counts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.gate.instruments import epochs, measures, profile, session_timing, timing
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.instruments.profiler import changes
from loaderbench.gate.instruments.resources import LIMITS
from loaderbench.gate.queue.failures import confirmed
from loaderbench.gate.queue.jobs import fit_together
from loaderbench.gate.queue.options import Options
from loaderbench.gate.queue.sequential import FIRST_CALL, PairedTest
from loaderbench.gate.queue.standing import Standing
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import LARGEST_DOUBT, NOT_TIMED, SUSPECTED, TimeChange, Verdict
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Failures, Pair, Task
from loaderbench.timing import paired

# Without a budget from the user, timing beyond ruling out a large slowdown gets so many seconds.
SECONDS_A_CASE = 6  # which settles most cases to the threshold
SHARPEST_SECONDS = 10  # for each of the sharpest cases
SHARPEST_BLOCKS = 8  # and room for so many of its blocks, which is twice what clearing it takes
MOST_BUDGET = 120  # in all, since somebody is waiting
NEW_PYTHONS = 120  # more, where each round of blocks must do its own imports
# The sharpest cases are timed until a slowdown somewhat above the threshold is ruled out.
SOUGHT_FACTOR = 2.5  # times a small threshold: 5 % for 2 %
SOUGHT_MARGIN = 0.03  # a share that is added to a large one
WITH_WORKERS = 2  # times the slowdown that is sought, as such blocks vary far more
CONFIRMING = 90  # seconds at least, so that a suspicion is seldom left open
PROFILING = 0.5  # seconds of calls on each side, to name the functions of a slower case
MOST_FUNCTIONS = 5  # that are named for a slower case
LEAST_GROWTH = 0.1  # of the first one's. A function that grew by less is noise beside it
EXPLAINED = 0.25  # of a loader's slowdown, at least, must show in its profile
UNCONFIRMED = "it was slower at first, but not in new processes"
NO_ROOM = Failure("skipped", "the loaders of both sides do not fit in memory together")
NO_PASS = Failure("skipped", "it looked slower, and then did not pass when it was timed again")
_numbers = count(1)  # of new Pythons


@dataclass
class PairTimer:
    """Has the worker time cases in pairs of processes, one on each side. Each pair is a block."""

    suite: Suite
    worker: Worker
    sides: Pair[Side]
    options: Options
    loading_for: Callable[[Case], Call[Any] | None] = lambda _: None
    imports: Callable[[str], set[str] | None] = lambda _: None  # of a case, where known
    base_of: Callable[[Case], Side | None] = lambda _: None  # where a case has another
    two_epochs: float = 0  # about the seconds that both sides take for them, for a user's loader
    spent: float = 0
    error: float = paired.error_rate(1)  # for each interval
    _timed: list[str] = field(default_factory=list)
    # The session in which each test was first timed, and its place there.
    _passed_in: dict[str, tuple[Sequence[Case], int]] = field(default_factory=dict)
    _pythons: dict[int, int] = field(default_factory=dict)  # by round, where each has new ones

    @property
    def has_two_pythons(self) -> bool:
        """Whether the sides have different packages, and so cannot be forks of one Python."""
        return self.sides[0].upgrades != self.sides[1].upgrades

    def test_for(self, case: Case, threshold: float) -> PairedTest:
        self._timed.append(case.name)
        return PairedTest.of(case, self.error, case.threshold or threshold)

    def learn_from(self, found: Pair[Evidence]) -> None:
        """Estimate the seconds of a user's loader from how long it took to read."""
        readings = [one.epochs for side in found if (one := side.of(BatchesInstrument))]
        self.two_epochs += sum(
            one.seconds / (one.extent.seen.share or 1) for one in readings if one.extent
        )

    def aim(self, standings: Collection[Standing], sharpest: Collection[str] | None) -> None:
        """Tell each test which slowdown it is to rule out. With no `sharpest`, that is any."""
        tested = [(one, one.test) for one in standings if one.test]
        self.error = paired.error_rate(max(1, len(tested)))
        for one, test in tested:
            test.error, test.expected = self.error, 0 if one.case.is_loader else one.cost
            # Where each block costs new imports, the threshold itself is out of reach.
            is_costly = self.has_two_pythons and not one.case.is_loader
            if test.of_a_size or (sharpest is None and not is_costly):
                continue
            sought = largest = max(LARGEST_DOUBT, test.threshold)
            if sharpest is None or one.case.name in sharpest or one.case.is_control:
                sought = min(SOUGHT_FACTOR * test.threshold, test.threshold + SOUGHT_MARGIN)
                sought *= WITH_WORKERS if one.profile and one.profile.parallel else 1
            test.sought, test.stops_at_a_suspicion = min(sought, largest), True

    def left_for_sharpening(self, standings: Collection[Standing]) -> float:
        """Return the seconds that are left for timing beyond ruling out a large slowdown."""
        tests = (one.test for one in standings if one.test)
        going_on = [test for test in tests if test.is_a_large_gain or not test.is_only_screened]
        return self._budget_for(going_on) - sum(sum(one.costs) for one in going_on)

    def _budget_for(self, tests: Collection[PairedTest]) -> float:
        """Return the seconds for these tests: the user's budget, or else the usual one."""
        if self.options.budget:
            return self.options.budget
        if all(test.sought for test in tests):  # most of them end long before
            wanted = sum(max(SHARPEST_SECONDS, SHARPEST_BLOCKS * test.cost) for test in tests)
        else:
            for_epochs = epochs.LEAST_BLOCKS * self.two_epochs
            wanted = max(self.options.least_budget, SECONDS_A_CASE * len(tests), for_epochs)
        return min(wanted, MOST_BUDGET) + (NEW_PYTHONS if self.has_two_pythons else 0)

    def settled_verdict(self, one: Standing) -> Verdict:
        """Return a case's verdict, with its time only if a slowdown was confirmed or dismissed."""
        if not one.deciding:
            return one.verdict
        verdict = replace(one.deciding.result(one.verdict), stage=one.stage, functions=one.grown)
        was_proven = one.test and one.test.result().verdict == "slower"
        if was_proven and verdict.verdict == "inconclusive":
            return replace(verdict, reason=UNCONFIRMED)
        return verdict

    def verdict_on(self, one: Standing) -> Verdict:
        """Return a case's verdict with its time so far. A slowdown counts once it is settled."""
        if one.deciding or not one.test:
            return self.settled_verdict(one)
        verdict = one.test.result(one.verdict)
        if one.test.is_suspect:
            unsettled = replace(one.verdict, verdict="inconclusive", ratio=verdict.ratio)
            return replace(unsettled, reason=SUSPECTED)
        return verdict

    def add_block(self, one: Standing) -> None:
        """Time a case in one more pair of processes.

        Forks of one import share its bias, and so do those of one Python. So each of a case's
        blocks has an import of its own, and a Python of its own where the sides cannot share one.
        """
        assert one.test
        number = len(one.test.costs)
        python = self._pythons.setdefault(number, next(_numbers)) if self.has_two_pythons else 0
        tasks = self.tasks(one.case, python, number, self._timed)
        self._add(one, one.test, tasks, self._budget_for([one.test]), self.loading_for(one.case))

    def add_blocks(self, tests: Sequence[Standing]) -> None:
        """Time many of a project's tests in one more pair of processes.

        One that does not pass there is timed no further. Failures are judged by the untimed runs.
        """
        began = clock.now()
        cases = [one.case for one in tests]
        blocks = self._blocks_of_tests(self.tasks(cases[0]), cases)
        seconds = clock.now() - began
        self.spent += seconds
        for one in (one for one in tests if one.case.name in blocks):
            assert one.test
            if block := blocks[one.case.name]:
                one.test.add(block, seconds / len(blocks))
            elif not one.test.blocks:
                untimed = replace(one.verdict, verdict="inconclusive", owed="", reason=NOT_TIMED)
                one.test, one.verdict = None, untimed
            elif one.test.is_screened:
                one.deciding = one.test
            else:
                one.test.add((NO_PASS, NO_PASS), 0)

    def _blocks_of_tests(
        self, tasks: Pair[Task], tests: Sequence[Case]
    ) -> dict[str, timing.TimedPair | None]:
        """Time tests. One that passed only after others is tried after those again."""
        found = self.worker.call(session_timing.blocks, tasks, tests)
        for place, test in enumerate(tests):
            if found.get(test.name):
                self._passed_in.setdefault(test.name, (tests, place))
        failed = [one for one in tests if one.name in self._passed_in and one.name in found]
        if failed := [one for one in failed if not found[one.name]]:
            sessions = (self._passed_in[one.name] for one in failed)
            earlier = {one.name: one for session, place in sessions for one in session[:place]}
            found |= self.worker.call(session_timing.blocks, tasks, failed, [*earlier.values()])
        return found

    def _add(
        self,
        one: Standing,
        test: PairedTest,
        tasks: Pair[Task],
        budget: float,
        loading: Call[Any] | None,
    ) -> None:
        """Add one block to a case's test, with the seconds that count against the budget."""
        began, generation = clock.now(), self.suite.generation()
        self.start_pythons(tasks)
        if not self.has_two_pythons:  # with two, their imports are most of a block's time
            began = clock.now()
        is_first_look = test.is_only_screened and not test.blocks
        block = self.block(tasks, budget, loading, fit_together([one.peak] * 2), is_first_look)
        if not isinstance(block, timing.TimedPair):
            block = confirmed(block, partial(self._failures_again, tasks, budget))
        # Generating data, on first use, is not what the budget is for.
        test.add(block, 0 if self.suite.generation() != generation else clock.now() - began)
        self.spent += test.costs[-1]
        if isinstance(block, timing.TimedPair) and block.peaks:
            base, head = block.peaks
            one.peak = max(one.peak, base, head)
            one.holds_more |= one.is_small and LIMITS["peak"].is_exceeded(head - base, base)

    def _failures_again(self, tasks: Pair[Task], budget: float) -> Failures:
        """Run a case that failed in a block once more on each side, and return how each ended.

        A block stops at its first failure, so the other side may only have been a turn behind.
        """
        case = tasks[0].case
        if case.is_loader or case.is_measure:
            block = self.block(tasks, budget, None, both_fit=True, is_first_look=False)
            return (None, None) if isinstance(block, timing.TimedPair) else block
        return self.worker.call(timing.failures_apart, tasks)

    def start_pythons(self, tasks: Pair[Task]) -> None:
        """Have the tasks' Pythons ready, so that their imports do not count as a block's time."""
        self.worker.call(pool.prepare, tasks)

    def block(
        self,
        tasks: Pair[Task],
        budget: float,
        loading: Call[Any] | None,
        both_fit: bool,
        is_first_look: bool,
    ) -> timing.TimedPair | Failures:
        """Measure one pair of processes in the way that suits the case, or say why they failed."""
        if (case := tasks[0].case).is_test:
            return self._blocks_of_tests(tasks, [case])[case.name] or (NO_PASS, NO_PASS)
        if tasks[0].case.is_measure:
            return self.worker.call(measures.block, tasks)
        if not tasks[0].case.is_loader:
            if not both_fit:
                return self.worker.call(timing.block_apart, tasks)
            return self.worker.call(timing.block, tasks, self.options.added, loading, is_first_look)
        if not both_fit:
            return NO_ROOM, NO_ROOM
        tasks = replace(tasks[0], seconds=budget), replace(tasks[1], seconds=budget)
        block = self.worker.call(epochs.block, tasks, self.two_epochs, budget)
        if isinstance(block, timing.TimedPair) and block.first:
            self.two_epochs = sum(block.first + block.seconds)
        return block

    def tasks(
        self, case: Case, python: int = 0, number: int = 0, beside: Collection[str] = ()
    ) -> Pair[Task]:
        """Make the tasks for a case. A new Python imports only what it and those `beside` use."""
        each = [self.imports(name) for name in {case.name, *beside}] if python else [None]
        imports = None if None in each else frozenset[str]().union(*filter(None, each))
        base, head = (
            Task(self.suite, side, case, round=number, python=python, imports=imports)
            for side in (self.base_of(case) or self.sides[0], self.sides[1])
        )
        return base, head

    def confirm(self, one: Standing) -> None:
        """Time a case that looked slower again, in a new Python, and note the test that decides.

        A mere suspicion must be proven by the second test alone. A proof only needs it to agree.
        """
        first = one.test
        assert first
        is_proven = first.result().verdict == "slower"
        second = PairedTest(
            first.name,
            paired.error_rate(1),
            first.threshold,
            sought=first.sought,
            stops_at_a_suspicion=is_proven,
            expected=first.cost,
        )
        # A loader's budget decides how much of an epoch is timed, so it stays the same.
        allowed = budget = self._budget_for([first])
        if not one.case.is_loader:
            allowed = max(CONFIRMING, budget, SHARPEST_BLOCKS * first.cost)
        python = next(_numbers)
        while (second.open or second.rough) and sum(second.costs) + second.cost < allowed:
            self.worker.progress(f"Confirming that {first.name} is slower")
            python = next(_numbers) if self.has_two_pythons else python
            self._add(one, second, self.tasks(one.case, python), budget, None)
        agrees = is_proven and second.blocks and not second.failures and second.agrees_with(first)
        one.deciding = first if agrees else second

    def explain(self, one: Standing) -> None:
        """Profile a slower case on both sides, and note the stage and the functions that grew."""
        verdict = self.settled_verdict(one)
        # Only the benchmark knows what it timed, and a profile is of the later calls.
        if one.case.is_measure or verdict.reason == FIRST_CALL or not fit_together([one.peak] * 2):
            return
        self.worker.progress(f"Profiling {verdict.name}")
        functions, stages = self.worker.call(profile.of_both, self.tasks(one.case), PROFILING)
        before, after = (sum(times.values()) for times in functions)
        slowdown = (verdict.ratio or 1) - 1
        if verdict.time_seen and after < before * (1 + EXPLAINED * slowdown):
            return  # the profile is of a few batches, and the cause lies elsewhere
        one.stage, one.grown = next(iter(_grown(*stages)), None), _grown(*functions)


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[TimeChange, ...]:
    """Return the few functions or stages whose time grew most, the largest growth first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [one for one in every if one.after > one.before][:MOST_FUNCTIONS]
    least = LEAST_GROWTH * (grown[0].after - grown[0].before) if grown else 0
    return tuple(one for one in grown if one.after - one.before >= least)
