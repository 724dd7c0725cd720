"""What the exact evidence on a case says, with no clock."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from loaderbench.cases import Case
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.instrument import Evidence, Instrument, Stage
from loaderbench.gate.queue.failures import after_a_failure, confirmed, not_measured
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Failures, Pair, Task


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
        failures = base.failure, head.failure
        again = partial(_run_plainly, tasks, instruments, worker, failures)
        failed = not_measured(verdict.name, *confirmed(failures, again))
        return after_a_failure(verdict, failed) if verdict.checked else failed
    if not verdict.checked:
        verdict = Verdict(verdict.name, "same", checked=True)
    for instrument in instruments:
        old, new = base.of(instrument), head.of(instrument)
        if old is not None and new is not None:
            verdict = instrument().judge(verdict, (old, new), tasks, worker)
    return verdict


def _run_plainly(
    tasks: Pair[Task],
    instruments: tuple[type[Instrument[Any]], ...],
    worker: Worker,
    earlier: Failures,
) -> Failures:
    """Run a case on each side with no probes and no recorder, and return how each has failed.

    The sides run one after the other, since a case may take a port or a file for itself. A side
    that has hung `earlier` is not run again.
    """

    def failure_on(task: Task, before: Failure | None) -> Failure | None:
        if before and before.cause == "hung":
            return before
        plain = replace(task, probes="", records=False, round=-1)
        [reply] = worker.call(pool.each, [plain], Call(exact.observe, (instruments, True)))
        return reply if isinstance(reply, Failure) else None

    base, head = map(failure_on, tasks, earlier)
    return base, head


def owed_by(case: Case) -> Literal["", "time", "memory"]:
    """Return what is left to measure in pairs of processes, once the exact evidence is in."""
    if case.quantity == "size":
        return "memory"
    return "time" if case.timed or case.is_measure else ""
