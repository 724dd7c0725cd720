"""What it means when a case fails on one side, or on both."""

from collections.abc import Callable
from dataclasses import replace

from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.messages import Failure, Failures

# Pairs of runs that must all show a new failure again. A benchmark that fails half of the
# time then passes for a new failure once in 64 times. Each pair costs the case's whole set-up.
FURTHER_PAIRS = 2
AT_TIMES = "but not in every run"


def confirmed(failures: Failures, run_both_again: Callable[[], Failures]) -> Failures:
    """Return the failures that count, after running both sides alike if only one has failed.

    A failure that does not recur becomes a skip. One more pair of runs is enough for a failure on
    the base, which blocks nothing, and for a hang, which is slow to show.
    """
    base, head = failures
    failure = head or base
    if not failure or failure.outcome != "failed" or (base and head):
        return failures
    for _ in range(1 if base or failure.cause == "hung" else FURTHER_PAIRS):
        again = run_both_again()
        if all(_failed(again)):
            return again
        if _failed(again) != _failed(failures):
            skip = Failure("skipped", f"{failure.reason}, {AT_TIMES}", cause="chance")
            return (None, skip) if head else (skip, None)
    return failures


def _failed(failures: Failures) -> list[bool]:
    return [one is not None and one.outcome == "failed" for one in failures]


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


def after_a_failure(verdict: Verdict, failed: Verdict) -> Verdict:
    """Add a failure to the verdict on a case that has run before, and so was not fixed."""
    return replace(
        verdict,
        verdict="skipped" if failed.verdict == "fixed" else failed.verdict,
        reason=failed.reason,
        newly_failed=failed.newly_failed or verdict.newly_failed,
    )
