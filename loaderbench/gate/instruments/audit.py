"""How each check of a case ends on one revision, held against the oracle and not against a base."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from loaderbench.gate.instruments.output import read
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import forked
from loaderbench.gate.worker.messages import Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.output.differences import Rounding, difference
from loaderbench.output.outputs import Output, between

WHOLE_CASE = "the case as a whole"  # a check that every case has: it gets to its end


class CheckOutcome(NamedTuple):
    """How one check ended on one revision."""

    # "unlike" has other keys, shapes or types than the oracle's output, but no other values.
    # "returns" is for a check on which no oracle has a say.
    state: Literal["right", "wrong", "unlike", "returns", "raises", "skipped"]
    how: str = ""  # the difference, or the error


def of_each(tasks: Sequence[Task], oracle: Task | None) -> list[dict[str, CheckOutcome]]:
    """Run one case's checks for each task, and return their outcomes by each check's name."""
    expected = _outputs(oracle) if oracle else {}
    return [
        {
            check: outcome(output, expected.get(check, Output()), task.rounding)
            for check, output in _outputs(task).items()
        }
        for task in tasks
    ]


def outcome(output: Output, expected: Output, rounding: Rounding) -> CheckOutcome:
    """Judge a check's output by the oracle's."""
    if output.skipped:
        return CheckOutcome("skipped")
    if output.error:
        return CheckOutcome("raises", output.error)
    if not expected.arrays:
        return CheckOutcome("returns")
    if not (how := between(expected, output, rounding)):
        return CheckOutcome("right")
    for place, right in expected.arrays.items():
        found = output.arrays.get(place)
        if found is None or (found.shape, found.dtype.kind) != (right.shape, right.dtype.kind):
            continue
        as_wide = found.astype(right.dtype) if found.dtype.kind in "fiu" else found
        if values := difference({place: right}, {place: as_wide}, rounding):
            return CheckOutcome("wrong", values)
    return CheckOutcome("unlike", how)


def _outputs(task: Task) -> dict[str, Output]:
    """Run all checks of a case in a new fork, as far as it gets."""
    reap()
    found = {}
    with forked([task]) as [fork], suppress(Stopped):
        fork.call(OpenCase.start_seeded)
        for check in fork.call(_checks):
            found[check] = fork.call(read, check)
    if not (failure := fork.failure):
        return found | {WHOLE_CASE: Output()}
    if failure.is_the_revisions:
        return found | {WHOLE_CASE: Output(error=failure.reason)}
    return found | {WHOLE_CASE: Output(skipped=failure.reason)}


def _checks(case: OpenCase) -> list[str]:
    return [*case.first_checks, *case.last_checks]
