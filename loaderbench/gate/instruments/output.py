"""The instrument for output: whether two sides answer a case's checks alike, and which is right."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from loaderbench.errors import Skip, explain
from loaderbench.gate import observer
from loaderbench.gate.calls.ledger import SiteSummary
from loaderbench.gate.instruments import calls
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.forks import Fork, answers, forked, together
from loaderbench.gate.worker.messages import Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.output import spread, values
from loaderbench.output.differences import Rounding, difference
from loaderbench.output.outputs import (
    LEFT_OUT,
    NOTHING,
    ONLY_HEAD_VARIES,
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

REPEATS = 8  # runs of a check that varies, or that differs beside one that does
FRESH_PAIRS = 3  # that must all repeat a difference, where no oracle can confirm it
ENOUGH = 4  # changed outputs, and as many new errors. More tell a reviewer nothing new
LONGEST_NAME = 80  # characters. A further check with a longer name would swamp the sentence
MOST_NAMED = 3  # further checks whose output changed, for the same reason
_VARYING = VARIES, ONLY_HEAD_VARIES
_OF_THE_CLOCK = re.compile(r"sec|/[mµun]?s$")  # units of a rate, which varies with the machine


@dataclass(frozen=True)
class OutputDigests:
    """The digests of a case's output on one side."""

    checks: dict[str, str]  # of what each check returns, by its name
    probes: dict[str, list[int]]  # that fired in each check, or in the set-up that they all use
    calls: dict[str, SiteSummary]  # of the benchmark's calls into the library, by their site


class OutputInstrument(Instrument[OutputDigests]):
    """Runs a case's checks, some before any other call and the rest after all calls.

    The calls into the library are recorded from the import up to the end of the first checks.
    """

    reading_type = OutputDigests

    def measure(self, case: OpenCase) -> OutputDigests:
        first = _digests(case, case.first_checks)
        return replace(first, calls=calls.summaries(case))

    def finish(self, case: OpenCase, reading: OutputDigests | None) -> OutputDigests:
        assert reading
        observer.take()  # the calls of the other instruments cover nothing
        last = _digests(case, case.last_checks)
        return replace(
            reading, checks=reading.checks | last.checks, probes=reading.probes | last.probes
        )

    def judge(
        self, verdict: Verdict, readings: Pair[OutputDigests], tasks: Pair[Task], worker: Worker
    ) -> Verdict:
        """Run again the checks and the calls whose digests differ, to learn how they do."""
        base, head = readings
        pairs = {name: (digest, head.checks.get(name, "")) for name, digest in base.checks.items()}
        unlike = {name: (old, new) for name, (old, new) in pairs.items() if old != new}
        plain = (
            replace(tasks[0], probes=None, records=False),
            replace(tasks[1], probes=None, records=False),
        )
        found = worker.call(differences, plain, unlike) if unlike else []
        judged = {one.check for one in found}
        found += [
            Difference(name, PRIVATE, comparable=False)
            for name, digest in base.checks.items()
            if is_partial(digest) and name not in judged
        ]
        void = {one.check for one in found if one.is_new or not one.comparable}
        compared = [
            name for name, digest in base.checks.items() if digest not in (NOTHING, "skipped")
        ]
        covered = {
            probe
            for side in readings
            for name in set(compared) - void
            for probe in side.probes.get(name, ())
        }
        of_calls = calls.judged((base.calls, head.calls), tasks, worker)
        verdict = replace(
            verdict, covered=tuple(sorted({*verdict.covered, *covered, *of_calls.covered}))
        )
        return with_differences(
            verdict, [*of_calls.differences, *found], bool(compared or base.calls)
        )


def with_differences(verdict: Verdict, found: Sequence[Difference], has_output: bool) -> Verdict:
    """Add to a verdict which output changed, newly raises or cannot be compared."""
    compared = has_output and all(one.comparable and not one.is_new for one in found)
    verdict = replace(verdict, output_compared=compared)
    # What varies on the base, or is private, is only left out. Any other cause leaves a doubt.
    others = [one for one in found if not one.comparable]
    if others := sorted(others, key=lambda one: one.how in LEFT_OUT):
        checks = tuple(one.check for one in others)
        verdict = replace(verdict, not_comparable=checks, why_not_comparable=others[0].how)
    if raised := next((one for one in found if one.raises), None):
        verdict = replace(verdict, newly_failed=True, reason=f"for {raised.check}: {raised.how}")
    changed = [one for one in found if one.comparable and not one.raises]
    if not changed:
        return verdict
    # The gravest comes first, since a fix excuses no other difference.
    first = min(changed, key=lambda one: ["base", None, "head"].index(one.right))
    more = [one.check for one in changed if one.right == first.right and one is not first]
    text = f"for {first.check}: {first.how}"
    if named := [check for check in more if len(check) <= LONGEST_NAME][:MOST_NAMED]:
        text += f". Also for {'; '.join(named)}{'; and more' if len(more) > len(named) else ''}"
    elif more:
        text += ". Also for other checks"
    return replace(
        verdict,
        output_changed=True,
        output_difference=text,
        first_changed=first.check,
        right=first.right,
    )


def _digests(case: OpenCase, checks: Iterable[str]) -> OutputDigests:
    """Run these checks, and return their digests. A scenario is skipped if all of them are."""
    found, reasons = OutputDigests({}, {}, {}), []
    of_the_setup = [] if case.recorder else observer.take()  # a recorder credits each call itself
    for name in checks:
        output = case.step(read, case, name)
        found.checks[name], found.probes[name] = output.digest, [*of_the_setup, *observer.take()]
        reasons.append(output.skipped)
    if case.task.case.is_scenario and reasons and all(reasons):
        raise Skip(reasons[0])
    return found


def run(case: OpenCase, name: str) -> None:
    """Run one of the case's checks, for what it does and not for its value."""
    read(case, name)


def read(case: OpenCase, name: str, repeat: int = 0) -> Output:
    """Run one of the case's checks."""
    check = case.first_checks.get(name) or case.last_checks.get(name)
    if check is None:
        return Output(error="it cannot be set up")
    case.reseed(repeat)
    # A case's one call must work. Each of several checks may raise, which is then its output.
    is_the_one_call = len(case.first_checks) == 1 and not case.task.case.is_scenario
    return _output(case, check) if is_the_one_call else _or_error(case, check)


def _or_error(case: OpenCase, check: Callable[[], object]) -> Output:
    """Run a check whose error, if it raises one, is its output. The machine's errors are not."""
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
    """Run a check, and read its value. None, or a list of them, is no output."""
    value = check()
    if value is None or (isinstance(value, list) and value and all(x is None for x in value)):
        return Output()
    return Output.of(value, case.own_folders)


def is_partial(digest: str) -> bool:
    """Tell whether a digest is of a value that could be read only in part."""
    return digest.endswith(values.UNKNOWN)


def differences(tasks: Pair[Task], unlike: Mapping[str, Pair[str]]) -> list[Difference]:
    """Return how the checks with `unlike` digests differ beyond rounding, and who is right."""
    reap()
    base, _ = tasks
    if oracle := calls.oracle_of(base):
        found = in_place = _differences([*tasks, oracle], unlike)
    else:
        in_place = _differences(tasks, unlike)
        for seed in range(1, FRESH_PAIRS):  # a coin may fall alike twice
            in_place = _checked_again(in_place, unlike, tasks, partial(replace, entropy=seed))
        found = _checked_again(in_place, unlike, tasks, Task.elsewhere)
    random = [one for one in in_place if one.how in _VARYING]  # and not the name of a folder
    if any(one.is_worse for one in found) or _OF_THE_CLOCK.search(_unit_of_its_value(base)):
        return found
    for one in random[:ENOUGH]:
        if how := _beyond_the_spread(tasks, one.check):
            return [Difference(one.check, how) if each is one else each for each in found]
    return found


def _checked_again(
    found: list[Difference],
    unlike: Mapping[str, Pair[str]],
    tasks: Pair[Task],
    change: Callable[[Task], Task],
) -> list[Difference]:
    """Return the differences, with those marked that vary after this `change` to both tasks."""
    suspects = {one.check: unlike[one.check] for one in found if one.comparable}
    again = _differences([*map(change, tasks)], suspects) if suspects else []
    varying = {one.check: one for one in again if not one.comparable}
    return [varying.get(one.check, one) for one in found]


def _unit_of_its_value(task: Task) -> str:
    return task.case.unit if task.case.type == "track" else ""


def _differences(tasks: Sequence[Task], unlike: Mapping[str, Pair[str]]) -> list[Difference]:
    """Run these checks again in one fork of each task, and return those that differ.

    `tasks` are the base's and head's, and perhaps the oracle's.
    """
    found: list[Difference] = []
    with forked(tasks) as forks:
        answers(forks, OpenCase.start_seeded)
        for check, recorded in unlike.items():
            raises = _is_an_error(recorded[1]) and not _is_an_error(recorded[0])
            if sum(one.is_worse and one.raises == raises for one in found) >= ENOUGH:
                continue
            repeats = REPEATS if any(one.how in _VARYING for one in found) else 0
            try:
                one = _difference(forks, check, recorded, repeats, tasks[0].rounding)
            except Stopped:
                reason = "; ".join(fork.failure.reason for fork in forks[:2] if fork.failure)
                return [*found, Difference(check, f"it differs, and then: {reason}")]
            if one:
                found.append(one)
    return found


def _is_an_error(digest: str) -> bool:
    """Tell whether a digest is of an error. A check that could not be set up has none."""
    return not digest or digest.startswith(RAISES)


def _difference(
    forks: Sequence[Fork], check: str, recorded: Pair[str], repeats: int, rounding: Rounding
) -> Difference | None:
    """Run one check on both sides again, and return how it differs, or None if it does not.

    `forks` are the base's, head's and perhaps the oracle's. A side is steady if it gives the digest
    that was `recorded`, and does so `repeats` more times.
    """
    sides, oracle = forks[:2], forks[2:]
    base, head = together(sides, read, check)
    if head.skipped:
        return None if base.skipped else Difference(check, f"it is gone: {head.skipped}")
    head_is_steady = _shown(head.digest) == _shown(recorded[1]) or not recorded[1]
    # With an oracle the suite is known to be repeatable, so it is head's fault if it is not.
    steady = [_shown(base.digest) == _shown(recorded[0]), head_is_steady or bool(oracle)]
    for _ in range(repeats if steady[0] else 0):
        for side, again in enumerate(together(sides, read, check)):
            steady[side] &= _shown(again.digest) == _shown((base, head)[side].digest)
    if not all(steady):
        return Difference(check, ONLY_HEAD_VARIES if steady[0] else VARIES, comparable=False)

    def expected() -> Output | None:
        """Return the oracle's output, if there is an oracle."""
        return next(iter(answers(oracle, read, check).values()), None) if oracle else None

    if base.skipped:
        right = expected()
        if right and right.arrays and not between(right, head, rounding):
            return None
        return Difference(check, f"the base lacks it: {base.skipped}", comparable=False)
    if how := between(base, head, rounding):
        right = expected()
        return Difference(
            check,
            how,
            right_side(base, head, right, rounding),
            raises=bool(head.error and not base.error),
            is_new=bool(base.error and not head.error and not (right and right.arrays)),
        )
    if not head_is_steady:
        return Difference(check, "it depends on earlier calls, or on chance")
    return Difference(check, PRIVATE, comparable=False) if hides_a_difference(base, head) else None


def _shown(digest: str) -> str:
    """Return the part of a digest that stands for the value's public state."""
    return digest.partition(" ")[0]


def _beyond_the_spread(tasks: Pair[Task], check: str) -> str:
    """Say how head's random output lies outside the base's spread, or return ""."""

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


def right_side(
    base: Output, head: Output, oracle: Output | None, rounding: Rounding
) -> Which | None:
    """Return the side that is closer to the oracle's answer, or None if neither is.

    With no oracle, head is right only where it gives a value in place of an error.
    """
    if not oracle or oracle.skipped:
        return "head" if base.error and not head.error else None
    if oracle.error:
        return None

    def bare(output: Output) -> dict[str, np.ndarray]:
        """Return an output's arrays in one type and with no axes of length 1."""
        kind = np.dtype(rounding.computed_in or float)
        return {
            place: array.squeeze().astype(kind).view(kind) if array.dtype.kind in "biuf" else array
            for place, array in output.arrays.items()
        }

    def agreement(side: Output) -> int:
        """Return 2 if a side agrees with the oracle, 1 if only its values do, and otherwise 0."""
        if side.error or difference(bare(oracle), bare(side)):
            return 0
        return 1 if difference(oracle.arrays, side.arrays, rounding) else 2

    if agreement(base) == agreement(head):
        return None
    return "head" if agreement(head) > agreement(base) else "base"
