"""A comparison of a project's tests. It has the usual order, and does each step for many at once.

Both sides run the head's tests, as both run the same benchmarks. So what differs between them is
the library's doing. Only a test that cannot be set up on that base runs as the base has it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from loaderbench import system
from loaderbench.cases import Case
from loaderbench.gate.change import Change, edited_tests
from loaderbench.gate.change.plan import BASE, HEAD
from loaderbench.gate.instruments import calls, output, session_calls, sessions
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.instruments.sessions import TestEnding
from loaderbench.gate.queue.comparing import Comparing
from loaderbench.gate.queue.examining import EVERY_STAGE
from loaderbench.gate.queue.failures import not_measured
from loaderbench.gate.queue.jobs import Job
from loaderbench.gate.queue.order import TIMED, Step, Work
from loaderbench.gate.queue.rechecking import Recheck, Rechecker
from loaderbench.gate.queue.standing import Standing
from loaderbench.gate.sides import Side
from loaderbench.gate.verdicts import LARGEST_DOUBT, UNFINISHED, Verdict
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.messages import Call, Failure, Pair, Task
from loaderbench.output.outputs import VARIES

FEWEST_IN_A_SESSION = 100  # tests, since starting pytest takes as long as that many quick ones
MOST_IN_A_SESSION = 2000  # tests, so that a session does not collect far more than it gets to
AT_TIMES = "it fails in some runs on the head, and did not on the base"

Endings = Mapping[str, TestEnding]


@dataclass
class _SessionJob(Job):
    """One session of tests on one side."""

    work: Call[Evidence] | None = None

    @property
    def call(self) -> Call[Evidence]:
        assert self.work
        return self.work


@dataclass(frozen=True)
class _Failed:
    """A test that has failed on some side, and is to be run again."""

    session: Sequence[Case]
    head: TestEnding
    base: TestEnding | None = None  # where it has run on both sides, with its calls recorded


class ComparingTests(Comparing):
    """Compares tests. `base` has the head's tests, and `edits` is the change to all files."""

    def __init__(self, base: Side, edits: Change, *arguments: Any) -> None:
        self._base, self._edits, self._numbers = base, edits, count()
        self._failed: dict[str, _Failed] = {}
        self._on_own_base: set[str] = set()
        self._edited: dict[tuple[str, bool], bool] = {}  # by name, and whether on its own base
        self._passed: set[str] = set()  # on the head, at least once
        self._unconfirmed: set[str] = set()  # not reached, but they ran after a test that was
        super().__init__(*arguments)
        self._plan, self._change = self.examiner.plan, self.examiner.change
        self.timer.base_of = self._base_of
        benchmarks = (one.case for one in self.standings.values() if one.case.type != "test")
        sharpest = frozenset(case.name for case in benchmarks if case.timed)
        self._outlook = replace(self._outlook, sharpest=sharpest)
        for one in self.standings.values():
            if one.case.type == "test":
                threshold = one.case.threshold or max(LARGEST_DOUBT, self._options.threshold)
                one.case = replace(one.case, threshold=threshold)
            if edits.files and not self._plan:  # a change to the tests alone may break them
                one.extent, one.test = None, None
                one.verdict = Verdict(one.case.name, "inconclusive", reason=UNFINISHED)
                self._plan_for(one)

    def _base_of(self, test: Case) -> Side:
        return self._change.base.side if test.name in self._on_own_base else self._base

    def _is_edited(self, test: Case) -> bool:
        key = test.name, test.name in self._on_own_base
        if key not in self._edited:
            self._edited[key] = edited_tests.is_edited(self._edits, test, key[1])
        return self._edited[key]

    def _plan_for(self, one: Standing) -> None:
        name = one.case.name
        if name in self._failed:
            self._steps[name] = Step(Work.CONFIRM, (), Work.CONFIRM, name)
        else:
            super()._plan_for(one)

    def _do(self, work: Work, one: Standing) -> None:
        if one.case.name in self._failed:
            self._report(work, one)
            return self._recheck(self._failed[one.case.name].session)
        if work is Work.CONFIRM:
            return super()._do(work, one)
        self._report(work, one)
        batch = self._batch_of(work, one)
        if work is Work.FIND:
            self._find(batch)
        elif work in TIMED:
            self.timer.add_blocks(batch)
            for each in batch:
                self._plan_for(each)
        else:
            self._compare(batch)

    def _batch_of(self, work: Work, first: Standing) -> list[Standing]:
        """Take tests that need the same work as this one off the queue, in whole files."""

        def kind(one: Standing) -> object:
            if work is Work.FIND:
                return one.case.name in self._unconfirmed
            apart = one.case.type if work in TIMED else self._is_edited(one.case)
            return apart, one.case.name in self._on_own_base

        works = (Work.COMPARE, Work.COMPARE_IMPORTER)
        works = works if work in works else (work,)  # type: ignore[assignment]
        waiting = (self.standings[step.name] for step in self._steps.values() if step.work in works)
        by_file: dict[str, list[Standing]] = {first.case.module: [first]}
        its_kind = kind(first)
        for one in sorted(waiting, key=lambda one: one.position):
            if kind(one) == its_kind:
                by_file.setdefault(one.case.module, []).append(one)
        share = len(self.standings) / system.usable_cores() if work is Work.FIND else math.inf
        wanted, batch = min(max(FEWEST_IN_A_SESSION, share), MOST_IN_A_SESSION), list[Standing]()
        for tests in by_file.values():
            batch += tests if len(batch) < wanted else ()
        for one in batch:
            self._steps.pop(one.case.name, None)
        return sorted(batch, key=lambda one: one.position)

    def _task(self, side: Side, tests: Sequence[Case], **more: Any) -> Task:
        return sessions.task_for(Task(self.examiner.suite, side, **more), tests)

    def _journal(self, side: Side) -> Path:
        """Name a new journal, in a folder that the side's forks may write."""
        return side.root / f".loaderbench-journal-{next(self._numbers)}"

    def _start(
        self,
        task: Task,
        batch: Sequence[Standing],
        mode: str,
        then: Callable[[Evidence, Endings], object],
    ) -> None:
        """Start a session, whose evidence and endings are handed on when it has ended."""
        tests, journal = [one.case for one in batch], self._journal(task.side)

        def ended(found: Evidence) -> None:
            then(found, sessions.read(journal, tests, found.failure))

        work, peak = Call(sessions.run, (tests, journal, mode)), max(one.peak for one in batch)
        self._jobs.add(_SessionJob(task, self._change.head, None, ended, peak, work=work))

    def _run_plainly(self, side: Side, tests: Sequence[Case], seed: int) -> Endings:
        """Run tests with no probes and no recorder, in as many sessions as that takes."""
        endings: dict[str, TestEnding] = {}
        while left := [test for test in tests if test.name not in endings]:
            task, journal = self._task(side, left, probes="", entropy=seed), self._journal(side)
            [reply] = self._worker.call(pool.each, [task], Call(sessions.run, (left, journal)))
            endings |= sessions.read(journal, left, reply if isinstance(reply, Failure) else None)
        return endings

    def _find(self, batch: Sequence[Standing]) -> None:
        """Run tests on the head, to learn which of them fire a probe.

        A test may take from a fixture or a cache what changed code has made for an earlier one. So
        those that come after a reached test run once more without it. If one of them then fires a
        probe, something is shared, and they all count as reached.
        """
        tests, is_a_repeat = [one.case for one in batch], batch[0].case.name in self._unconfirmed

        def found(evidence: Evidence, endings: Endings) -> None:
            of_imports = "" if evidence.failure else self._plan.extent(evidence.trace.fired)
            is_after_one = False
            for one in batch:
                one.peak, ending = evidence.peak, endings.get(one.case.name)
                if of_imports or (is_a_repeat and is_after_one):
                    one.extent = "loads"
                elif ending:
                    self._take_the_reach(one, ending, tests, is_after_one)
                    is_after_one |= bool(self._plan.extent(ending.fired))
                self._plan_for(one)

        task = self._task(self._change.head.side, tests, probes=self.examiner.probes[HEAD])
        self._start(task, batch, "confirm" if is_a_repeat else "find", found)

    def _take_the_reach(
        self, one: Standing, ending: TestEnding, session: Sequence[Case], is_after_one: bool
    ) -> None:
        """Take in how a test has ended on the head, and which probes it has fired."""
        name, extent = one.case.name, self._plan.extent(ending.fired)
        one.fired |= set(ending.fired)
        self._passed |= set() if ending.failure else {name}
        if ending.fails and name not in self._passed:
            self._failed[name] = _Failed(session, ending)
        elif extent or ending.fails or ending.is_absent:
            one.extent = extent or "loads"
        elif is_after_one:
            self._unconfirmed.add(name)
        elif skip := ending.failure:
            self._settle(one, replace(not_measured(name, skip, skip), reached=False))
        else:
            self.examiner.note_as_not_reached(one)

    def _compare(self, batch: Sequence[Standing]) -> None:
        """Run tests on both sides with their calls recorded, and then judge them."""
        tests, found = [one.case for one in batch], dict[int, tuple[Evidence, Endings]]()
        sides = self._base_of(tests[0]), self._change.head.side
        base, head = (
            self._task(side, tests, probes=probes, records=True)
            for side, probes in zip(sides, self.examiner.probes, strict=True)
        )

        def take(side: int, evidence: Evidence, endings: Endings) -> None:
            found[side] = evidence, endings
            if len(found) == 2:
                evidences, both = zip(found[BASE], found[HEAD], strict=True)
                self._judge(batch, (base, head), evidences, both)  # type: ignore[arg-type]
                for one in batch:
                    self._plan_for(one)

        self._start(base, batch, "", partial(take, BASE))
        self._start(head, batch, "", partial(take, HEAD))

    def _judge(
        self,
        batch: Sequence[Standing],
        tasks: Pair[Task],
        found: Pair[Evidence],
        endings: Pair[Endings],
    ) -> None:
        """Take in a session of both sides. A test that either did not get to stays in the queue."""
        tests, passed = [one.case for one in batch], dict[str, Pair[calls.Sites]]()
        for one in batch:
            name = one.case.name
            if (old := endings[BASE].get(name)) and (new := endings[HEAD].get(name)):
                one.fired |= {*old.fired, *new.fired}
                one.peak, self.examiner.evidence[name] = max(it.peak for it in found), found
                self._passed |= set() if new.failure else {name}
                if self._passes_on_both(one, old, new, tests):
                    passed[name] = old.calls, new.calls
        unlike = {name: sites for name in passed if (sites := calls.unlike_sites(passed[name]))}
        company = {
            name for name in passed if self._plan.extent(self.standings[name].fired) == "runs"
        }
        outcomes = (
            self._worker.call(session_calls.compare, tasks, tests, unlike, company)
            if unlike
            else {}
        )
        for name, both in passed.items():
            judged = calls.concluded(both, outcomes.get(name, {}))
            verdict = Verdict(name, "same", checked=True, covered=tuple(sorted(judged.covered)))
            verdict = output.with_differences(verdict, judged.differences, bool(both[BASE]))
            self._take_the_output(self.standings[name], verdict)

    def _passes_on_both(
        self, one: Standing, old: TestEnding, new: TestEnding, session: Sequence[Case]
    ) -> bool:
        """Tell whether a test's calls are to be compared, and deal with it if they are not."""
        name, is_on_own_base = one.case.name, one.case.name in self._on_own_base
        has_another = not is_on_own_base and self._base != self._change.base.side
        if new.fails:
            self._failed[name] = _Failed(session, new, old)
        elif new.failure:
            is_meant = not new.is_absent and (old.is_absent or self._is_edited(one.case))
            self._settle(
                one, not_measured(name, new.failure if is_meant else old.failure, new.failure)
            )
        elif old.failure and not old.is_set_up and has_another:
            self._on_own_base.add(name)
        elif old.is_skipped or (is_on_own_base and self._is_edited(one.case)):
            self._cover_with(one, (old, new), Verdict(name, "same", is_meant=True))
        elif old.fails:
            self._failed[name] = _Failed(session, new, old)
        else:
            return True
        return False

    def _take_the_output(self, one: Standing, verdict: Verdict) -> None:
        """Give a test the verdict on its calls, and have it timed if it runs changed code."""
        is_meant = verdict.output_changed and self._options.final and self._is_edited(one.case)
        self._settle(one, replace(verdict, is_meant=is_meant))
        self._count_as_compared(one)
        if not is_meant:
            is_run = self._plan.extent(one.fired) == "runs" or self._options.times_all
            one.extent = "runs" if is_run else "loads"
            self.examiner.note_what_is_owed(one)

    def _cover_with(self, one: Standing, endings: Iterable[TestEnding], verdict: Verdict) -> None:
        """Settle a test that is fixed or meant. It covers what its calls have run on each side."""
        covered: set[int] = set()
        for sites in (ending.calls for ending in endings):
            covered |= calls.concluded((sites, sites), {}).covered
            covered.update(*(site.probes for site in sites.values() if not site.digest))
        self._settle(one, replace(verdict, checked=True, covered=tuple(sorted(covered))))
        self._count_as_compared(one)

    def _count_as_compared(self, one: Standing) -> None:
        if one.verdict.output_compared or one.verdict.covered:
            on_import = (side.trace.fired for side in self.examiner.evidence[one.case.name])
            self.examiner.fired.update(one.fired, *on_import)

    def _settle(self, one: Standing, verdict: Verdict) -> None:
        """Give a test a verdict that needs no further untimed run."""
        one.verdict, one.done, one.test = verdict, set(EVERY_STAGE), None
        one.extent = (one.extent or "loads") if verdict.reached else ""

    def _recheck(self, session: Sequence[Case]) -> None:
        """Run the tests that have failed in one session again, and judge them."""
        failed = {name: one for name, one in self._failed.items() if one.session is session}
        base, own_base = self._base_of(session[0]), self._change.base.side
        rechecker = Rechecker(self._run_plainly, self._change.head.side, base, own_base)
        heads = {name: one.head for name, one in failed.items()}
        for name, recheck in rechecker.settle(heads, session):
            del self._failed[name]
            self._take_the_recheck(self.standings[name], failed[name], recheck)
            self._plan_for(self.standings[name])

    def _take_the_recheck(self, one: Standing, failed: _Failed, recheck: Recheck) -> None:
        name, (fails_on, base, head) = one.case.name, recheck
        if fails_on == "head":
            self._settle(one, not_measured(name, None, head.failure))
            self.examiner.has_hung |= bool(head.failure and head.failure.cause == "hung")
        elif fails_on == "base":
            verdict = not_measured(name, base.failure, None)
            if verdict.verdict == "fixed":
                self._cover_with(one, filter(None, [failed.base, failed.head]), verdict)
            else:
                self._settle(one, verdict)
        elif fails_on == "both" and name not in self._passed:
            # One that fails before it runs changed code says as little as one that is skipped.
            extent = self._plan.extent(one.fired)
            verdict = not_measured(name, base.failure, head.failure)
            verdict = replace(verdict, reached=bool(extent), skipped_by_suite=extent != "runs")
            self._settle(one, verdict)
        elif fails_on == "head at times":
            self._settle(one, Verdict(name, "skipped", reason=AT_TIMES))
        elif failed.base:  # it is flaky, or notices the recorder, or needs other tests
            varies = {"not_comparable": ("its calls",), "why_not_comparable": VARIES}
            self._settle(one, Verdict(name, "same", checked=True, **varies))  # type: ignore[arg-type]
        else:
            self._passed.add(name)
            one.extent = "loads"
