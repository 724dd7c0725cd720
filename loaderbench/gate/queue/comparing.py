"""One comparison under way. It does the work in the order that `order.py` gives.

Each case has a verdict at every moment, so the comparison can be cut short anywhere.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.gate.change import Change
from loaderbench.gate.change.plan import BASE, HEAD, Plan
from loaderbench.gate.queue import order
from loaderbench.gate.queue.cache import EvidenceCache
from loaderbench.gate.queue.examining import EVERY_STAGE, Examiner
from loaderbench.gate.queue.jobs import Jobs
from loaderbench.gate.queue.options import Options
from loaderbench.gate.queue.order import TIMED, Step, Work
from loaderbench.gate.queue.standing import Outlook, Standing
from loaderbench.gate.queue.timer import PairTimer
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import UNFINISHED, Verdict
from loaderbench.gate.verdicts.accepting import objections
from loaderbench.gate.worker.client import Worker

LARGE_SUITE = 200  # cases, beyond which some may get no turn before the deadline
TURN = 15  # seconds of untimed runs for one module of such a suite. Its import is small beside that
_DOING = {
    Work.CONFIRM: "confirming",
    Work.FIND: "finding the reached cases",
    Work.FIND_AT_FULL_SIZE: "finding the reached cases",
    Work.COMPARE: "output and memory",
    Work.COMPARE_IMPORTER: "output and memory",
    Work.COMPARE_AT_FULL_SIZE: "output and memory",
    Work.WEIGH: "output and memory",
    Work.COUNT: "counting work",
    **dict.fromkeys(TIMED, "timing"),
}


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
    """A comparison of some cases between two sides. Call `run`, and read `verdicts` at any time."""

    def __init__(
        self,
        suite: Suite,
        worker: Worker,
        cache: EvidenceCache | None,
        change: Change,
        plan: Plan,
        folder: Path,
        cases: Sequence[Case],
        options: Options,
    ) -> None:
        self.stopwatch, self._began = Stopwatch(), clock.monotonic()
        self._worker, self._options, self._jobs = worker, options, Jobs(worker, cache, cases)
        is_thorough = options.times_all or len(cases) == 1  # which then gets all of the time
        self._outlook = Outlook(thorough=is_thorough, is_large=len(cases) > LARGE_SUITE)
        self._steps: dict[str, Step] = {}  # of the cases for which no job is under way
        self._objected: set[str] = set()
        self._in_modules = Stopwatch()  # of the waiting for jobs, by the latest job's module
        self.timer = PairTimer(suite, worker, (change.base.side, change.head.side), options)
        probes = plan.write(BASE, folder), plan.write(HEAD, folder)
        self.examiner = Examiner(
            suite, worker, self._jobs, self.timer, change, plan, probes, options, self._plan_for
        )
        self.timer.loading_for, self.timer.imports = self._jobs.loading_for, self.examiner.imports
        self.standings: dict[str, Standing] = {}
        for position, case in enumerate(cases):
            unknown = Verdict(case.name, "inconclusive", reason=UNFINISHED)
            is_small = bool(suite.small) and not (is_thorough or case.is_scenario)
            self.standings[case.name] = one = Standing(case, position, unknown, is_small)
            self.examiner.begin(one)
            self._plan_for(one)

    @property
    def verdicts(self) -> list[Verdict]:
        """The verdict on each case, by all that is known now."""
        return [self._verdict_on(one) for one in self.standings.values()]

    def _verdict_on(self, one: Standing) -> Verdict:
        verdict = self.timer.verdict_on(one)
        if order.is_unweighed(one) and not verdict.worse:
            verdict = replace(verdict, reason=UNFINISHED)
        return replace(verdict, revision=one.case.revision, is_headline=one.case.is_headline)

    @property
    def has_compared_all(self) -> bool:
        """Whether the output of every case that the change reaches has been compared."""
        return all(one.verdict.reason != UNFINISHED for one in self.standings.values())

    @property
    def is_blocked(self) -> bool:
        """Whether a case is worse, in a way that is not accepted."""
        return bool(self._objected)

    def uncovered(self, *others: "Comparing") -> list[str]:
        """Word each piece of the change that no case has covered, here or in these other runs."""
        standings = (one for run in (self, *others) for one in run.standings.values())
        covered = {probe for one in standings for probe in one.verdict.covered}
        fired = self.examiner.fired.union(*(run.examiner.fired for run in others))
        return list(self.examiner.plan.uncovered(covered, fired))

    def run(self) -> None:
        """Work until nothing more can be learned, or until enough is known against the change."""
        latest, module = Work.FIND, ""
        while not self._has_enough:
            step = min(self._steps.values(), default=None)
            goes_on = step and order.goes_with(step.work, latest)
            goes_on = goes_on and self._is_late == self._outlook.is_late
            if self._jobs and not (goes_on and self._jobs.has_room):
                with self.stopwatch.on(_DOING[latest]), self._in_modules.on(module):
                    self._jobs.finish_one()
                self._count_turns(module)
                continue
            if not goes_on:
                self._look_ahead()
            if not (step := min(self._steps.values(), default=None)):
                return
            latest, module = self._steps.pop(step.name).work, self.standings[step.name].case.module
            with self.stopwatch.on(_DOING[latest]):
                self._do(latest, self.standings[step.name])

    @property
    def _has_enough(self) -> bool:
        is_enough = len(self._objected) >= self._options.enough and not self._outlook.thorough
        return is_enough or self.examiner.has_hung

    @property
    def _is_late(self) -> bool:
        return 2 * clock.monotonic() > self._began + self._options.deadline

    def _plan_for(self, one: Standing) -> None:
        """Take in what has changed for a case, and work out its next step."""
        name, worse = one.case.name, self.timer.settled_verdict(one).worse
        if objections(self._options.accepted, worse, name):
            self._objected.add(name)
        if step := order.next_step(one, self._outlook):
            self._steps[name] = step
        else:
            self._steps.pop(name, None)

    def _count_turns(self, module: str) -> None:
        """If a module has used up a turn, put its waiting cases behind those of the others."""
        turns = int(self._in_modules.seconds[module] / TURN)
        if turns > self._outlook.turns.get(module, 0):
            self._outlook = replace(self._outlook, turns={**self._outlook.turns, module: turns})
            for name in list(self._steps):
                self._plan_for(self.standings[name])

    def _look_ahead(self) -> None:
        """Bring the outlook up to date, and with it every case's next step. No job is running."""
        options, every = self._options, self.standings.values()
        has_a_gain = any(one.test and one.test.is_a_large_gain for one in every)
        # A case stays among the sharpest, though its profile at the full size may be another.
        sharpest = order.sharpest(every, self._outlook.sharpest)
        if has_a_gain:  # the answer then says what it comes to in real use
            sharpest |= {one.case.name for one in every if one.case.is_headline}
        self.timer.aim(every, None if self._outlook.thorough else sharpest)
        self._outlook = replace(
            self._outlook,
            is_late=self._is_late,
            is_uncovered=any(one.is_small for one in every) and bool(self.uncovered()),
            is_decided=bool(self._objected) and options.timing,
            may_gain=any(one.test and one.test.looks_much_faster for one in every),
            sharpest=sharpest,
            budget_left=(options.budget or math.inf) - self.timer.spent,
            sharpening_left=self.timer.left_for_sharpening(every),
        )
        for one in every:
            self._plan_for(one)

    def _report(self, work: Work, one: Standing) -> None:
        """Give a line of progress on the work that begins."""
        left = len(self._steps.keys() | self._jobs.names | {one.case.name})
        counted = f"{len(self.standings) - left} of {len(self.standings)} cases are done"
        self._worker.progress(f"{_DOING[work].capitalize()}: {counted}. {one.case.name}")

    def _do(self, work: Work, one: Standing) -> None:
        """Do a piece of work, or start the jobs for it."""
        self._report(work, one)
        if work in (Work.FIND_AT_FULL_SIZE, Work.COMPARE_AT_FULL_SIZE):
            one.is_small, one.done = False, set()
        if work in (Work.FIND, Work.FIND_AT_FULL_SIZE):
            self.examiner.find(one)
        elif work is Work.CONFIRM:
            self._confirm(one)
        elif work in TIMED:
            self.timer.add_block(one)
            self._plan_for(one)
        else:
            wanted = {stage for stage in EVERY_STAGE if order.wants(one, stage, self._outlook)}
            self.examiner.examine(one, wanted - one.done)

    def _confirm(self, one: Standing) -> None:
        """Settle a case that looks slower. Once one has been confirmed, the others need not be."""
        assert one.test
        options, verdict = self._options, one.test.result(one.verdict)
        is_proven = verdict.verdict == "slower"
        is_needless = self._objected or not objections(options.accepted, ["time"], verdict.name)
        is_wanted = options.final or not self._outlook.thorough
        if is_wanted and not one.test.of_a_size and not (is_proven and is_needless):
            self.timer.confirm(one)
        else:
            one.deciding = one.test
        if options.final and self.timer.settled_verdict(one).verdict == "slower":
            self.timer.explain(one)
        self._plan_for(one)
