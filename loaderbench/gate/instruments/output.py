"""Output: whether two sides give the same answers to a case's checks, and which is right."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from loaderbench.errors import Skip, explain
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, answers, forked, together
from loaderbench.gate.worker.messages import Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.output import spread, values
from loaderbench.output.differences import difference
from loaderbench.output.outputs import (
    PRIVATE,
    RAISES,
    VARIES,
    Difference,
    Output,
    Which,
    between,
    hides_a_difference,
)
from loaderbench.output.spread import Summary

REPEATS = 8  # of a check that varies, or that differs beside one that does
FRESH_PAIRS = 3  # that must all repeat a difference, where no oracle can confirm it
ENOUGH = 4  # changed outputs, and as many new errors. More tell a reviewer nothing new
_OF_THE_CLOCK = re.compile(r"sec|/[mµun]?s$")  # units of a rate, which varies with the machine


def read(case: OpenCase, name: str, repeat: int = 0) -> Output:
    """Run one of the case's checks."""
    check = case.first_checks.get(name) or case.last_checks.get(name)
    if check is None:
        return Output(error="it cannot be set up")
    case.reseed(repeat)
    # A case's one call must work. Each of several checks may raise, which is then its output.
    is_the_one_call = len(case.first_checks) == 1 and not case.task.case.is_scenario
    return _output(case, check) if is_the_one_call else _or_error(case, check)


def glance(case: OpenCase) -> str:
    return _output(case, case.operation.glance).digest if case.operation.glance else ""


def _or_error(case: OpenCase, check: Callable[[], object]) -> Output:
    try:
        return _output(case, check)
    except Skip as skip:
        return Output(skipped=explain(skip))
    except Exception as error:
        if case.is_the_machines(error):
            raise
        types = tuple(kind.__name__ for kind in type(error).__mro__)
        return Output(error=case.describe(error), error_types=types)


def _output(case: OpenCase, check: Callable[[], object]) -> Output:
    value = check()
    if value is None or (isinstance(value, list) and value and all(x is None for x in value)):
        return Output()
    return Output.of(value, case.own_folders)


def is_partial(digest: str) -> bool:
    return digest.endswith(values.UNKNOWN)


def differences(tasks: Pair[Task], digests: Mapping[str, Pair[str]]) -> list[Difference]:
    """How the checks with unlike digests differ beyond rounding, and which side is right."""
    reap()
    base, _ = tasks
    if oracle := base.suite.oracle:
        third = replace(base, side=replace(base.side, environment=oracle))
        found = _differences([*tasks, third], digests)
    else:
        found = _differences(tasks, digests)
        for seed in range(1, FRESH_PAIRS):  # a coin may fall alike twice
            suspects = {one.check: digests[one.check] for one in found if one.comparable}
            others = [replace(task, entropy=seed) for task in tasks]
            again = _differences(others, suspects) if suspects else []
            varying = {one.check: one for one in again if not one.comparable}
            found = [varying.get(one.check, one) for one in found]
    if any(one.is_worse for one in found) or _OF_THE_CLOCK.search(_unit_of_its_value(base)):
        return found
    for one in [one for one in found if one.how == VARIES][:ENOUGH]:
        if how := _beyond_the_spread(tasks, one.check):
            return [Difference(one.check, how) if each is one else each for each in found]
    return found


def _unit_of_its_value(task: Task) -> str:
    return task.case.unit if task.case.type == "track" else ""


def _differences(tasks: Sequence[Task], digests: Mapping[str, Pair[str]]) -> list[Difference]:
    """`tasks` are the base's and head's, and perhaps the oracle's."""
    found: list[Difference] = []
    with forked(tasks) as forks:
        answers(forks, OpenCase.start_seeded)
        for check, recorded in digests.items():
            raises = _is_an_error(recorded[1]) and not _is_an_error(recorded[0])
            if sum(one.is_worse and one.raises == raises for one in found) >= ENOUGH:
                continue
            repeats = REPEATS if any(one.how == VARIES for one in found) else 0
            try:
                one = _difference(forks, check, recorded, repeats, tasks[0].suite.computed_in)
            except Stopped:
                reason = "; ".join(fork.failure.reason for fork in forks[:2] if fork.failure)
                return [*found, Difference(check, f"it differs, and then: {reason}")]
            if one:
                found.append(one)
    return found


def _is_an_error(digest: str) -> bool:
    """A check that could not be set up has no digest."""
    return not digest or digest.startswith(RAISES)


def _difference(
    forks: Sequence[Fork], check: str, recorded: Pair[str], repeats: int, computed_in: str
) -> Difference | None:
    sides, oracle = forks[:2], forks[2:]
    base, head = together(sides, read, check)
    if head.skipped:
        return None if base.skipped else Difference(check, f"it is gone: {head.skipped}")
    head_is_steady = _shown(head.digest) == _shown(recorded[1]) or not recorded[1]
    # With an oracle the suite is known to be repeatable, so it is head's fault if it is not.
    steady = _shown(base.digest) == _shown(recorded[0]) and (head_is_steady or bool(oracle))
    for _ in range(repeats if steady else 0):
        again = [_shown(one.digest) for one in together(sides, read, check)]
        steady &= again == [_shown(base.digest), _shown(head.digest)]
    if not steady:
        return Difference(check, VARIES, comparable=False)

    def expected() -> Output | None:
        return next(iter(answers(oracle, read, check).values()), None) if oracle else None

    if base.skipped:
        right = expected()
        if right and right.arrays and not between(right, head, computed_in):
            return None
        return Difference(check, f"the base lacks it: {base.skipped}", comparable=False)
    if how := between(base, head, computed_in):
        right = expected()
        return Difference(
            check,
            how,
            right_side(base, head, right, computed_in),
            raises=bool(head.error and not base.error),
            is_new=bool(base.error and not head.error and not (right and right.arrays)),
        )
    if not head_is_steady:
        return Difference(check, "it depends on earlier calls, or on chance")
    return Difference(check, PRIVATE, comparable=False) if hides_a_difference(base, head) else None


def _shown(digest: str) -> str:
    """Without the part for the private state."""
    return digest.partition(" ")[0]


def _beyond_the_spread(tasks: Pair[Task], check: str) -> str:
    def summary(task: Task, seed: int) -> Summary:
        found = Summary()
        with forked([replace(task, entropy=seed)]) as [fork]:
            fork.call(OpenCase.start_seeded)
            for repeat in range(REPEATS):
                found.add(repeat, fork.call(read, check, repeat))
        return found

    def reruns() -> Iterator[Summary]:
        return (summary(tasks[0], seed) for seed in count(1))

    try:
        return spread.beyond_the_spread(summary(tasks[0], 0), summary(tasks[1], 0), reruns())
    except Stopped:
        return ""


def right_side(base: Output, head: Output, oracle: Output | None, computed_in: str) -> Which | None:
    """The side that is closer to the oracle's answer, if there is one."""
    if not oracle or oracle.skipped:
        return "head" if base.error and not head.error else None
    if oracle.error:
        return None

    def bare(output: Output) -> dict[str, np.ndarray]:
        kind = np.dtype(computed_in or float)
        return {
            place: array.squeeze().astype(kind).view(kind) if array.dtype.kind in "biuf" else array
            for place, array in output.arrays.items()
        }

    def agreement(side: Output) -> int:
        if side.error or difference(bare(oracle), bare(side)):
            return 0
        return 1 if difference(oracle.arrays, side.arrays, computed_in) else 2  # 1: in its values

    if agreement(base) == agreement(head):
        return None
    return "head" if agreement(head) > agreement(base) else "base"
