"""Output: whether two sides give the same answers, and which of them is right."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from harness.differences import difference
from harness.loaders.generators import seed_globally
from harness.workloads.operation import Arrays
from loaderbench.gate.instruments import values
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, Stopped, answers, forked, reap, together
from loaderbench.gate.worker.messages import Pair, Task

Which = Literal["base", "head"]

NOTHING = "nothing"  # the digest of a check that gives no value
VARIES = "it varies from run to run"
PRIVATE = "only private state differs, or cannot be read"
REPEATS = 8  # of a check that differs, in a case that is known to vary on the base
FRESH_PAIRS = 3  # that must all repeat a difference, where no oracle can confirm it
ENOUGH = 4  # differences that are no fix. More of them tell a reviewer nothing new


@dataclass(frozen=True)
class Output:
    """What a check returned, or the error that it raised."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    private: str = ""  # a hash of what the arrays leave out
    error: str = ""

    @property
    def digest(self) -> str:
        """That of the arrays, and after a space that of the private state."""
        if self.error:
            return "raises"
        if not self.arrays:
            return NOTHING
        sums = [
            (place, array.dtype, array.shape, zlib.crc32(array.tobytes()))
            for place, array in sorted(self.arrays.items())
        ]
        return f"{hashlib.sha1(repr(sums).encode()).hexdigest()} {self.private}".strip()


@dataclass(frozen=True)
class Difference:
    """In the output of one check."""

    check: str
    how: str
    right: Which | None = None  # by the oracle
    raises: bool = False  # on head alone
    comparable: bool = True

    @property
    def is_worse(self) -> bool:
        return self.comparable and self.right != "head"


def read(case: OpenCase, name: str) -> Output:
    """Run one of the case's checks."""
    check = case.first_checks.get(name) or case.last_checks.get(name)
    if check is None:
        return Output(error="it cannot be set up")
    seed_globally(0)
    # A case's one call must work. Each of several checks may raise, which is then its output.
    return _output(case, check) if len(case.first_checks) == 1 else _or_error(case, check)


def _or_error(case: OpenCase, check: Callable[[], object]) -> Output:
    try:
        return _output(case, check)
    except Exception as error:
        return Output(error=case.describe(error))


def _output(case: OpenCase, check: Callable[[], object]) -> Output:
    value = check()
    if isinstance(value, Arrays):
        return Output(dict(value))
    if value is None or (isinstance(value, list) and value and all(x is None for x in value)):
        return Output()
    return Output(*values.as_arrays(value, [str(case.scratch), str(case.side.root)]))


def is_partial(digest: str) -> bool:
    return digest.endswith(values.UNKNOWN)


def differences(tasks: Pair[Task], digests: Mapping[str, Pair[str]]) -> list[Difference]:
    """How the checks with unlike digests differ beyond rounding, and which side is right."""
    reap()
    base, _ = tasks
    if oracle := base.suite.oracle:
        return _differences(
            [*tasks, replace(base, side=replace(base.side, environment=oracle))], digests
        )
    found = _differences(tasks, digests)
    for _ in range(FRESH_PAIRS - 1):  # a coin that we cannot seed may fall alike twice
        suspects = {one.check: digests[one.check] for one in found if one.comparable}
        again = _differences(tasks, suspects) if suspects else []
        varying = {one.check: one for one in again if not one.comparable}
        found = [varying.get(one.check, one) for one in found]
    return found


def _differences(tasks: Sequence[Task], digests: Mapping[str, Pair[str]]) -> list[Difference]:
    """`tasks` are the base's and head's, and perhaps the oracle's."""
    found: list[Difference] = []
    with forked(tasks) as forks:
        answers(forks, OpenCase.start, 0)
        for check, recorded in digests.items():
            doubtful = not all(one.comparable for one in found)
            try:
                one = _difference(forks, check, recorded, REPEATS if doubtful else 0)
            except Stopped:
                reason = "; ".join(fork.failure.reason for fork in forks[:2] if fork.failure)
                return [*found, Difference(check, f"it differs, and then: {reason}")]
            if one:
                found.append(one)
            if sum(one.is_worse for one in found) == ENOUGH:
                break
    return found


def _difference(
    forks: Sequence[Fork], check: str, recorded: Pair[str], repeats: int
) -> Difference | None:
    sides, oracle = forks[:2], forks[2:]
    base, head = together(sides, read, check)
    head_is_steady = _shown(head.digest) == _shown(recorded[1]) or not recorded[1]
    # With an oracle the suite is known to be repeatable, so it is head's fault if it is not.
    steady = _shown(base.digest) == _shown(recorded[0]) and (head_is_steady or bool(oracle))
    for _ in range(repeats if steady else 0):
        again = together(sides, read, check)
        steady &= [_shown(one.digest) for one in again] == [
            _shown(base.digest),
            _shown(head.digest),
        ]
    if not steady:
        return Difference(check, VARIES, comparable=False)
    if how := between(base, head):
        expected = next(iter(answers(oracle, read, check).values()), None) if oracle else None
        return Difference(check, how, right_side(base, head, expected), raises=bool(head.error))
    if not head_is_steady:
        return Difference(check, "it depends on earlier calls, or on chance")
    if base.private != head.private or base.arrays.keys() != head.arrays.keys():
        return Difference(check, PRIVATE, comparable=False)
    return None


def _shown(digest: str) -> str:
    """Without the part for the private state."""
    return digest.partition(" ")[0]


def between(base: Output, head: Output) -> str:
    """How they differ, or the empty string."""
    if base.error and head.error:
        return ""
    if base.error:
        return f"it returns, where the base raises {base.error}"
    one_sided = base.arrays.keys() ^ head.arrays.keys()
    new_or_gone = set(filter(values.is_attribute, one_sided))
    old, new = (
        {place: array for place, array in side.arrays.items() if place not in new_or_gone}
        for side in (base, head)
    )
    return head.error or difference(old, new)


def right_side(base: Output, head: Output, oracle: Output | None) -> Which | None:
    """The side that is closer to the oracle's answer, if there is one."""
    if not oracle or oracle.error:
        return "head" if base.error else None

    def bare(output: Output) -> dict[str, np.ndarray]:
        return {
            place: array.squeeze().astype(float) if array.dtype.kind in "biuf" else array
            for place, array in output.arrays.items()
        }

    def agreement(side: Output) -> int:
        if side.error or difference(bare(oracle), bare(side)):
            return 0
        return 1 if difference(oracle.arrays, side.arrays) else 2  # 1: in its values alone

    if agreement(base) == agreement(head):
        return None
    return "head" if agreement(head) > agreement(base) else "base"
