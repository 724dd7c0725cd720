"""Running failed tests again, plainly, until it is known whether the change is to blame."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loaderbench.cases import Case
from loaderbench.gate.instruments.sessions import TestEnding
from loaderbench.gate.sides import Side
from loaderbench.gate.worker.messages import Pair

# Pairs of runs, each with other random numbers, that must all show a one-sided failure again. A
# test that fails half of the time then passes for a new failure once in 512 times.
RECHECKS = 4

Runs = list[Pair[TestEnding]]


class Recheck(NamedTuple):
    """What running a test again has shown, with the endings of its last pair of runs."""

    fails_on: Literal["head", "base", "both", "neither", "head at times"]
    base: TestEnding
    head: TestEnding


@dataclass(frozen=True)
class Rechecker:
    """Settles failures. `run` gives the endings of some tests on a side, given a seed.

    The sides run one after the other, since tests may take a port or a file for themselves.
    """

    run: Callable[[Side, Sequence[Case], int], Mapping[str, TestEnding]]
    head: Side
    base: Side  # which may have been given the head's tests
    own_base: Side  # as it is

    def settle(
        self, failed: Mapping[str, TestEnding], session: Sequence[Case]
    ) -> Iterator[tuple[str, Recheck]]:
        """Yield a recheck for each failed test of a session, given its ending on the head there.

        They run by themselves first. If that does not show the failure again, they run after the
        tests that came before them.
        """
        sought = {name: (not head.fails, head.fails) for name, head in failed.items()}
        runs: dict[str, Runs] = {}

        def shown(name: str) -> set[Pair[bool]]:
            return {(old.fails, new.fails) for old, new in runs[name]}

        def again(names: Sequence[str], base: Side, company: Sequence[Case]) -> None:
            runs.update(self._runs({name: sought[name] for name in names}, base, company))

        again([*failed], self.base, [test for test in session if test.name in failed])
        if len(session) > len(failed):
            again([name for name in failed if shown(name) != {sought[name]}], self.base, session)
        if self.own_base != self.base:  # the change may have broken the test itself
            on_both = [name for name in failed if shown(name) == {(True, True)} and sought[name][1]]
            again(on_both, self.own_base, [test for test in session if test.name in on_both])
        for name in failed:
            yield name, Recheck(_fails_on(shown(name), sought[name]), *runs[name][-1])

    def _runs(
        self, sought: Mapping[str, Pair[bool]], base: Side, session: Sequence[Case]
    ) -> dict[str, Runs]:
        """Run tests on both sides, for as long as each fails on just the side that is `sought`."""
        runs, left = {name: Runs() for name in sought}, set(sought)
        for seed in range(1, RECHECKS + 1):
            if not left:
                break
            tests = session[: 1 + max(at for at, test in enumerate(session) if test.name in left)]
            old, new = (self.run(side, tests, seed) for side in (base, self.head))
            for name in sorted(left):
                runs[name].append(pair := (old[name], new[name]))
                has_hung = any(one.failure and one.failure.cause == "hung" for one in pair)
                if has_hung or (pair[0].fails, pair[1].fails) != sought[name]:
                    left.remove(name)
        return runs


def _fails_on(
    shown: set[Pair[bool]], sought: Pair[bool]
) -> Literal["head", "base", "both", "neither", "head at times"]:
    """Name the side on which a test fails, given whether each did in each pair of runs."""
    if shown == {sought}:
        return "head" if sought[1] else "base"
    if shown == {(True, True)}:
        return "both"
    on_the_base, on_the_head = map(any, zip(*shown, strict=True))
    return "head at times" if on_the_head and sought[1] and not on_the_base else "neither"
