"""What the exact evidence on a case says, with no clock."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

from loaderbench.cases import Case
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.instrument import Evidence, Instrument, Stage
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Pair, Task

RECURS = "in one of two runs"


def instruments_for(stages: Collection[Stage]) -> tuple[type[Instrument[Any]], ...]:
    return tuple(one for one in exact.INSTRUMENTS if one.stage in stages)


def judged(
    verdict: Verdict,
    evidence: Pair[Evidence],
    tasks: Pair[Task],
    instruments: tuple[type[Instrument[Any]], ...],
    worker: Worker,
) -> Verdict:
    """Add to a verdict what these instruments have found on both sides."""
    base, head = evidence
    if base.failure or head.failure:
        failed = _of_failures(
            verdict.name, (base.failure, head.failure), tasks, instruments, worker
        )
        return after_a_failure(verdict, failed) if verdict.checked else failed
    if not verdict.checked:
        verdict = Verdict(verdict.name, "same", checked=True)
    for instrument in instruments:
        old, new = base.of(instrument), head.of(instrument)
        if old is not None and new is not None:
            verdict = instrument().judge(verdict, (old, new), tasks, worker)
    return verdict


def _of_failures(
    name: str,
    failures: Pair[Failure | None],
    tasks: Pair[Task],
    instruments: tuple[type[Instrument[Any]], ...],
    worker: Worker,
) -> Verdict:
    """Judge a case that did not run to its end. A failure on one side counts only if it recurs.

    That second run has no probes, and records no calls.
    """
    base, head = failures
    side, failure = (1, head) if head else (0, base)
    if failure and failure.outcome == "failed" and failure.cause != "hung" and not (base and head):
        plain = replace(tasks[side], probes="", records=False, round=-1)
        [again] = worker.call(pool.each, [plain], Call(exact.observe, (instruments, True)))
        if not isinstance(again, Failure) or again.outcome != "failed":
            return Verdict(
                name, "skipped", reason=f"on {('base', 'head')[side]}: {failure.reason}, {RECURS}"
            )
    return not_measured(name, base, head)


def after_a_failure(verdict: Verdict, failed: Verdict) -> Verdict:
    """Add a failure to the verdict on a case that has run before, and so was not fixed."""
    return replace(
        verdict,
        verdict="skipped" if failed.verdict == "fixed" else failed.verdict,
        reason=failed.reason,
        newly_failed=failed.newly_failed or verdict.newly_failed,
    )


def owed_by(case: Case) -> Literal["", "time", "memory"]:
    """Return what is left to measure in pairs of processes, once the exact evidence is in."""
    if case.quantity == "size":
        return "memory"
    return "time" if case.timed or case.is_measure else ""


def not_measured(name: str, base: Failure | None, head: Failure | None) -> Verdict:
    """Return the verdict on a case that failed or was skipped, on one side or on both."""
    if head and head.outcome == "failed":
        if base and base.outcome == "failed":
            return Verdict(name, "failed", reason=f"base fails too. On head: {head.reason}")
        return Verdict(name, "failed", newly_failed=True, reason=head.reason)
    if base and head and base.cause == head.cause == "suite":
        return Verdict(name, "skipped", reason=head.reason, skipped_by_suite=True)
    if base and head and base.outcome == "skipped" and head.cause != "suite":
        return Verdict(name, "skipped", reason=head.reason)
    if head and not (base and base.outcome == "skipped"):
        return Verdict(name, "skipped", reason=f"on head: {head.reason}")
    assert base
    return Verdict(
        name, "fixed" if base.is_the_revisions else "skipped", reason=f"on base: {base.reason}"
    )
