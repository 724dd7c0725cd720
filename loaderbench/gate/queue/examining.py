"""The untimed work on a case: finding whether the change reaches it, and comparing its evidence."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial

from loaderbench.cases import Case
from loaderbench.gate.change import Change, Checkout, packages_imported_by
from loaderbench.gate.change.plan import BASE, HEAD, Plan
from loaderbench.gate.instruments import timing
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.instrument import Evidence, Stage
from loaderbench.gate.instruments.resources import LIMITS
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.queue import evidence
from loaderbench.gate.queue.evidence import owed_by
from loaderbench.gate.queue.failures import not_measured
from loaderbench.gate.queue.jobs import Job, Jobs
from loaderbench.gate.queue.options import Options
from loaderbench.gate.queue.standing import Standing
from loaderbench.gate.queue.timer import MOST_BUDGET, PairTimer
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import NOT_TIMED, ONLY_IMPORTS, UNFINISHED, Verdict
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Pair, Task

EVERY_STAGE: frozenset[Stage] = frozenset(["output", "resources", "work"])


@dataclass
class Examiner:
    """Starts the runs that a case needs, and brings its standing up to date as they end."""

    suite: Suite
    worker: Worker
    jobs: Jobs
    timer: PairTimer
    change: Change
    plan: Plan
    probes: Pair[str]  # the file of each side's
    options: Options
    on_update: Callable[[Standing], object]
    only_head_runs: set[str] = field(default_factory=set)  # as they fail or skip on the base
    fired: set[int] = field(default_factory=set)  # in the cases whose output was compared
    has_hung: bool = False  # a case that ends on the base
    evidence: dict[str, Pair[Evidence]] = field(default_factory=dict)

    @property
    def _checkouts(self) -> Pair[Checkout]:
        return self.change.base, self.change.head

    def begin(self, one: Standing) -> None:
        """Give a case what is known of it before it has run."""
        if not self.options.examining:
            one.extent, one.done = "runs", set(EVERY_STAGE)
            one.verdict = Verdict(one.case.name, "same", owed=owed_by(one.case) or "time")
            self._give_a_test(one)
        elif not self.plan:
            one.is_small = False
            self.note_as_not_reached(one)
        elif self.plan.everywhere or one.case.is_loader:  # a loader is read only once
            one.extent = self.plan.everywhere or "runs"

    def imports(self, name: str) -> set[str] | None:
        """Return the packages that a case uses on either side, or None if that is not known."""
        if name not in self.evidence:
            return None
        found: set[str] = set()
        for checkout, one in zip(self._checkouts, self.evidence[name], strict=True):
            found |= {*one.trace.packages, *packages_imported_by(checkout, one.trace.modules)}
        return found

    def find(self, one: Standing) -> None:
        """Run a case on the head, to learn whether it fires a probe."""

        def found(head: Evidence) -> None:
            name, failure = one.case.name, head.failure
            if failure and one.is_small:  # which says nothing of its full size
                one.is_small = False
                return self.find(one)
            one.extent, one.fired = self.plan.extent(head.trace.fired), set(head.trace.fired)
            one.verdict, one.test = Verdict(name, "inconclusive", reason=UNFINISHED), None
            one.peak = head.peak
            if failure and (one.extent or failure.cause != "suite"):
                return self.examine(one, {"output"}, head)
            if failure:
                one.verdict = replace(not_measured(name, failure, failure), reached=False)
            elif not one.extent:
                self.note_as_not_reached(one)
            self.on_update(one)

        self.jobs.add(Job(self._task(one, HEAD), self.change.head, None, found))

    def examine(
        self, one: Standing, wanted: Collection[Stage], failed: Evidence | None = None
    ) -> None:
        """Run a case on both sides for these stages. The head may have `failed` already."""
        stages = stages_of_one_run(self.suite, one.case, wanted)
        instruments = evidence.instruments_for(stages)
        if not instruments and "output" not in stages:
            one.done |= stages
            self.on_update(one)
            return
        tasks = [self._task(one, side, "output" in stages) for side in (BASE, HEAD)]
        found: dict[int, Evidence] = {HEAD: failed} if failed else {}

        def start(side: int) -> None:
            checkout, then = self._checkouts[side], partial(take, side)
            self.jobs.add(Job(tasks[side], checkout, instruments, then, one.peak))

        def take(side: int, its: Evidence) -> None:
            found[side] = its
            if len(found) == 2:
                self._judge(one, stages, (found[BASE], found[HEAD]), (tasks[BASE], tasks[HEAD]))
                self.on_update(one)
            elif one.case.is_loader:  # the head is read as far as the base was
                batches = its.of(BatchesInstrument)
                extent = batches.epochs.extent if batches else None
                tasks[:] = [replace(task, extent=extent) for task in tasks]
                start(HEAD)

        start(BASE)
        if not (failed or one.case.is_loader):
            start(HEAD)

    def _task(self, one: Standing, side: int, is_observed: bool = True) -> Task:
        return Task(
            self.suite,
            self._checkouts[side].side,
            one.case,
            is_kept=self.jobs.keeps_evidence,
            seconds=(self.options.budget or MOST_BUDGET) / 2 if one.case.is_loader else 0,
            is_small=one.is_small,
            probes=self.probes[side] if is_observed else "",
            records=is_observed and self.suite.records_calls(one.case),
        )

    def note_as_not_reached(self, one: Standing) -> None:
        """Note that the change does not reach a case."""
        one.extent = ""
        one.verdict = Verdict(one.case.name, "same", reached=False, is_brief=one.is_small)
        if (self.options.everything or one.case.is_control) and owed_by(one.case) == "time":
            self._give_a_test(one)

    def _judge(
        self, one: Standing, stages: set[Stage], found: Pair[Evidence], tasks: Pair[Task]
    ) -> None:
        """Take in a case's evidence from both sides."""
        (base, head), name = found, one.case.name
        if base.failure and one.is_small:  # it may need more data. Its stages are then done anew
            one.is_small = False
            return
        one.done |= stages
        one.fired |= {*base.trace.fired, *head.trace.fired}
        if "output" in stages:
            one.extent = self.plan.extent(one.fired)
            if one.extent and (head.trace.imports_in_calls or self.options.times_all):
                one.extent = "runs"
            one.functions, self.evidence[name] = self.plan.functions(one.fired), found
            if not (one.extent or base.failure or head.failure):
                return self.note_as_not_reached(one)
        instruments = evidence.instruments_for(stages)
        verdict = evidence.judged(one.verdict, found, tasks, instruments, self.worker)
        ends_alike = base.failure and head.failure and base.failure.outcome == head.failure.outcome
        reached = bool(one.extent) or not ends_alike
        one.verdict = replace(verdict, reached=reached, is_brief=one.is_small)
        if base.failure or head.failure:
            one.done, one.test, one.is_small = set(EVERY_STAGE), None, False
            self.only_head_runs |= set() if head.failure else {name}
            self.has_hung |= bool(
                head.failure and head.failure.cause == "hung" and not base.failure
            )
            return
        one.peak = max(base.peak, head.peak)
        if profile := head.of(SamplingInstrument):
            one.profile, one.cost = profile, timing.expected_seconds(head.setup, profile.seconds)
        if "output" in stages:
            self.fired |= one.fired if verdict.output_compared or verdict.covered else set()
            one.holds_more |= LIMITS["peak"].is_exceeded(head.peak - base.peak, base.peak)
            self.timer.learn_from(found)
            self.note_what_is_owed(one)

    def note_what_is_owed(self, one: Standing) -> None:
        """Give a case whose output was compared a test, or the reason why it is not timed."""
        owed, verdict = owed_by(one.case), one.verdict
        only_imports = one.extent == "loads" and not one.case.is_control
        reason = "" if verdict.reason in (NOT_TIMED, ONLY_IMPORTS) else verdict.reason
        if owed == "time" and (only_imports or not self.options.timing):
            why = ONLY_IMPORTS if self.options.timing else NOT_TIMED
            one.verdict = replace(verdict, verdict="inconclusive", reason=reason or why)
        elif owed:
            one.verdict = replace(verdict, owed=owed, reason=reason)
            self._give_a_test(one)

    def _give_a_test(self, one: Standing) -> None:
        if not one.test and (self.options.timing or one.verdict.owed == "memory"):
            one.verdict = replace(one.verdict, owed=one.verdict.owed or "time")
            one.test = self.timer.test_for(one.case, self.options.threshold)


def stages_of_one_run(suite: Suite, case: Case, wanted: Collection[Stage]) -> set[Stage]:
    """Return those of the wanted stages that one run can have.

    Recording a case's calls would count as its own work and memory.
    """
    if "output" in wanted and (suite.records_calls(case) or not case.uses_resources):
        return {"output"}
    return set(wanted)
