"""Gathering the exact evidence on two sides, and what it says with no clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from loaderbench.cases import Case
from loaderbench.gate.change import Change, Checkout, Part
from loaderbench.gate.change.source import TOP
from loaderbench.gate.instruments import exact, gathering
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.queue.cache import EvidenceCache
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import Suite
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Pair, Task
from loaderbench.progress import Progress

_NO_TURN = Failure("skipped", "it never got a turn, since another case hung")


@dataclass(frozen=True)
class Examination:
    """What one pass over some cases found on both sides, without timing them."""

    change: Change
    verdicts: dict[str, Verdict]  # on every case, with no clock
    evidence: dict[str, Pair[Evidence]] = field(default_factory=dict)  # on those that head ran
    is_brief: bool = False
    traces: dict[str, Trace] = field(default_factory=dict)  # of every case, on the base

    def imports(self, name: str) -> set[str] | None:
        """Return the packages that a case uses on either side, or None if head did not run it."""
        if name not in self.evidence:
            return None
        change, (base, head) = self.change, self.evidence[name]
        return change.imports(change.base, base.trace) | change.imports(change.head, head.trace)


@dataclass(frozen=True)
class Examiner:
    """Has the worker run cases under the exact instruments, and judges their readings."""

    suite: Suite
    worker: Worker
    progress: Progress
    cache: EvidenceCache | None
    seconds: float  # for which a user's loader is read

    def examine(
        self, cases: Sequence[Case], sides: Pair[Side], briefly: bool = False
    ) -> Examination:
        """Run every case on the base, and on head those that the change reaches, and judge them.

        `briefly` runs them at the suite's smallest size, and measures neither work nor memory.
        """
        change = Change(Checkout(sides[0]), Checkout(sides[1]))
        verdicts = {case.name: Verdict(case.name, "same", reached=False) for case in cases}
        if not (change or sides[0].error or sides[1].error):
            return Examination(change, verdicts, is_brief=briefly)
        # Evidence that is kept serves other changes too, and a package may show in any line.
        changed = frozenset(change.parts | {(file, TOP) for file in change.files})
        by_line = None if self.cache or change.packages else changed
        base = self.evidence(change.base, cases, {}, briefly, by_line)
        everywhere = sides[1].error or change.packages
        reached = {name for name in verdicts if everywhere or change.reached(base[name].trace)}
        # What stopped a case on the base may be something that no trace shows, as it is absent.
        wanted = [case for case in cases if case.name in reached or base[case.name].failure]
        head = self.evidence(change.head, wanted, base, briefly, by_line)
        base |= self._failures_again(change.base, wanted, base, head, briefly, by_line)
        for case in wanted:
            name = case.name
            old, new = base[name].failure, head[name].failure
            ends_alike = old and new and old.outcome == new.outcome
            if name in reached or not ends_alike:
                one, other = (self._task(side, case, base, briefly) for side in sides)
                verdicts[name] = self._judge((one, other), base[name], head[name])
            else:
                verdicts[name] = replace(not_measured(name, old, new), reached=False)
        evidence = {name: (base[name], head[name]) for name in head}
        traces = {name: one.trace for name, one in base.items()}
        return Examination(change, verdicts, evidence, briefly, traces)

    def _failures_again(
        self,
        checkout: Checkout,
        cases: Sequence[Case],
        base: Mapping[str, Evidence],
        head: Mapping[str, Evidence],
        briefly: bool,
        by_line: frozenset[Part] | None,
    ) -> dict[str, Evidence]:
        """Run on the base again what failed there alone: only a failure that recurs was fixed.

        Return new evidence for the cases whose failure did not recur.
        """
        failures = {
            case.name: failure
            for case in cases
            if (failure := base[case.name].failure) and failure.is_the_revisions
            if not head[case.name].failure
        }
        suspects = [case for case in cases if case.name in failures]
        changed = {}
        for name, again in self.evidence(checkout, suspects, {}, briefly, by_line).items():
            if not (again.failure and again.failure.is_the_revisions):
                reason = f"{failures[name].reason}, in one of two runs"
                changed[name] = replace(
                    base[name], failure=Failure("failed", reason, by_chance=True)
                )
        return changed

    def _task(self, side: Side, case: Case, base: Mapping[str, Evidence], briefly: bool) -> Task:
        """Make the task for a case on a side. A loader is read as far as it was on the `base`."""
        reading = base[case.name].of(BatchesInstrument) if base else None
        return Task(
            self.suite,
            side,
            case,
            is_kept=self.cache is not None,
            seconds=self.seconds if case.is_loader else 0,
            extent=reading.extent if reading else None,
            is_brief=briefly,
        )

    def evidence(
        self,
        checkout: Checkout,
        cases: Sequence[Case],
        base: Mapping[str, Evidence],
        briefly: bool,
        by_line: frozenset[Part] | None = None,
    ) -> dict[str, Evidence]:
        """Return each case's evidence on one checkout, from the cache or else from a run.

        For head, `base` is the base's evidence, and for the base it is empty. Once a case hangs
        that worked on the base, the remaining ones get no turn.
        """
        # Scenarios take longest, and a core would be idle beside the last of them.
        in_order = sorted(cases, key=lambda case: not case.is_scenario)
        tasks = {
            case.name: replace(self._task(checkout.side, case, base, briefly), by_line=by_line)
            for case in in_order
        }
        kept = {name: self.cache and self.cache.get(checkout, task) for name, task in tasks.items()}
        found = {name: evidence for name, evidence in kept.items() if evidence}
        doing = f"Checking {'head' if base else 'the base'}{' briefly' if briefly else ''}"
        observe = Call(exact.observe, (exact.INSTRUMENTS,))
        while lacking := [task for name, task in tasks.items() if name not in found]:
            for index, each in self.worker.call(gathering.gather, lacking, doing, observe).items():
                found[lacking[index].case.name] = each
                if self.cache:
                    self.cache.put(checkout, lacking[index], each)
            hung = [name for name, each in found.items() if each.failure and each.failure.hung]
            if base and not all(base[name].failure for name in hung):
                break
        return {case.name: found.get(case.name, Evidence(Trace(), _NO_TURN)) for case in cases}

    def _judge(self, tasks: Pair[Task], base: Evidence, head: Evidence) -> Verdict:
        """Return all that can be said of a reached case before it is timed."""
        name = tasks[0].case.name
        if base.failure or head.failure:
            return not_measured(name, base.failure, head.failure)
        self.progress(f"Comparing the output and memory of {name}")
        verdict = Verdict(
            name, "same", checked=True, is_brief=tasks[0].is_brief, owed=owed_by(tasks[0].case)
        )
        for instrument in exact.INSTRUMENTS:
            old, new = base.of(instrument), head.of(instrument)
            if old is not None and new is not None:
                verdict = instrument().judge(verdict, (old, new), tasks, self.worker)
        return verdict


def owed_by(case: Case) -> Literal["", "time", "memory"]:
    """Return what is left to measure in pairs of processes, once the exact evidence is in."""
    if case.quantity == "size":
        return "memory"
    return "time" if case.timed or case.is_measure else ""


def not_measured(name: str, base: Failure | None, head: Failure | None) -> Verdict:
    """Return the verdict on a case that failed or was skipped, on one side or on both."""
    was, old_reason = (base.outcome, base.reason) if base else ("ok", "")
    now, reason = (head.outcome, head.reason) if head else ("ok", "")
    if now == "failed":
        new = was != "failed"
        reason = reason if new else f"base fails too. On head: {reason}"
        return Verdict(name, "failed", newly_failed=new, reason=reason)
    if now == "skipped":
        by_the_suite = all(side and side.by_the_suite for side in (base, head))
        if base and base.outcome == "skipped" and head and head.by_the_suite and not by_the_suite:
            return Verdict(name, "skipped", reason=f"on base: {old_reason}")
        reason = reason if was == now else f"on head: {reason}"
        return Verdict(name, "skipped", reason=reason, skipped_by_suite=by_the_suite)
    is_fix = base is not None and base.is_the_revisions
    return Verdict(name, "fixed" if is_fix else "skipped", reason=f"on base: {old_reason}")
