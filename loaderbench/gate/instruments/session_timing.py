"""Timing many tests in one pair of processes, which take turns at each test."""

import random
import sys
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean, median
from typing import NamedTuple

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.gate.instruments import sessions, timing
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.suites.pytest_suite import session
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, forked, together
from loaderbench.gate.worker.messages import Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap

# A plain test gets so many turns on each side after its first, or so many seconds. There may be
# thousands of tests, but the few that are left for later sessions are the noisy ones, and get more.
TURNS, TURNS_SECONDS = 6, 0.04
MANY_TESTS = 100  # in a session. Fewer share out the turns of so many
MOST_SHARES = 8  # that one test gets
# Seconds that are added to a plain test's time on both sides. A test often makes one short call,
# which pytest's own work has driven out of the caches, and which then varies by about so much.
FLOOR = 20e-6


class _Run(NamedTuple):
    wall: float
    cpu: float | None  # None if it waited for something
    has_imported: bool


def blocks(
    tasks: Pair[Task], tests: Sequence[Case], earlier: Sequence[Case] = ()
) -> dict[str, TimedPair | None]:
    """Time tests of one type, as many as a session has time for. One that fails gets None.

    The `earlier` tests run first, once and untimed, for what they leave behind.
    """
    reap()
    found: dict[str, TimedPair | None] = {}
    is_plain = tests[0].type == "test"
    shares = min(max(1, MANY_TESTS / len(tests)), MOST_SHARES)
    own = [sessions.task_for(task, [*tests, *earlier], times_calls=is_plain) for task in tasks]
    with forked(own) as forks, suppress(Stopped):
        together(forks, OpenCase.load)
        for test in earlier:
            together(forks, _run, test, 0)
        deadline = clock.monotonic() + sessions.SLICE
        for test in tests:
            found[test.name] = None  # if it crashes
            found[test.name] = _block(forks, test, shares)
            if clock.monotonic() > deadline:
                break
    return found or {test.name: None for test in tests}


def _run(case: OpenCase, test: Case, loop: float) -> _Run | None:
    sessions.seed_for(case, test)
    modules = len(sys.modules)
    ran = session().run(test, repeats=True, loop=loop)
    return _Run(ran.wall, ran.cpu, len(sys.modules) > modules) if ran.status == "passed" else None


def _block(forks: Sequence[Fork], test: Case, shares: float) -> TimedPair | None:
    """Let both sides take turns at a test. If it cannot be repeated, its first run is all."""
    is_plain, order = test.type == "test", random.sample(forks, 2)
    began, turns, has_imported = clock.now(), list[Pair[float]](), False

    def goes_on() -> bool:
        if not turns or (len(turns) == 1 and (has_imported or not is_plain)):
            return True
        if is_plain:
            return len(turns) <= shares * TURNS and clock.now() < began + shares * TURNS_SECONDS
        return clock.now() < began + 2 * timing.SHORTEST_BLOCK

    while goes_on():
        order.reverse()
        runs = {fork: fork.call(_run, test, timing.SLICE if turns else 0) for fork in order}
        if not ((base := runs[forks[0]]) and (head := runs[forks[1]])):
            break
        has_imported |= not turns and (base.has_imported or head.has_imported)
        # One clock for both, or the side that waited would be charged for the machine's noise.
        if base.cpu and head.cpu:
            turns.append((min(base.wall, base.cpu), min(head.wall, head.cpu)))
        else:
            turns.append((base.wall, head.wall))
    # An import that has moved into a function is paid once, as it was before.
    first = turns[0] if turns and not has_imported else None
    if not (counted := turns[1:] or ([first] if first else [])):
        return None
    average, floor = (median, FLOOR) if is_plain else (fmean, timing.LEAST_TIME)
    old, new = (average(side) for side in zip(*counted, strict=True))
    return TimedPair((new + floor) / (old + floor), (old, new), first=first if turns[1:] else None)
