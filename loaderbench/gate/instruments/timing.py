"""Timing: one pair of fresh processes, which take turns at one case."""

import contextlib
import math
import os
import random
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import psutil

from loaderbench import clock
from loaderbench.family import tree_faults
from loaderbench.gate.instruments import memory
from loaderbench.gate.worker import heap, pool
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, forked, together
from loaderbench.gate.worker.messages import Call, Failure, Failures, Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.timing.epochs import Seen
from loaderbench.undisturbed import UndisturbedClock, read_clocks

SLICE = 0.002  # seconds in a turn, at least: so short that both sides meet the same noise
LONG_TURN = 0.005  # seconds. Beyond this, one warm-up is enough and the order hardly matters
SLOW_CALL = 0.025  # seconds. Beyond this, the calls that probe a case have warmed it up
SHORTEST_BLOCK = 0.1  # seconds of turns, so that a block has dozens
LONGEST_FIRST_LOOK = 0.6  # seconds of turns, in a block that need only rule out a large slowdown
LONGEST_BLOCK = 1.5  # seconds of turns. Beyond this, another pair of processes tells more
WARMING_CALLS = 4  # about so many come before a block's turns, to probe the case and warm it up
LEAST_CALLS = 12  # in a block, where they fit: a cost may come with every tenth call
LEAST_WITH_WORKERS = 3  # samples in a block. Fewer mostly show what was left in a side's queue
LEAST_TIME = 1e-12  # seconds. A benchmark's own timer may be so coarse that it gives 0
HELP = 1e-4  # CPU seconds in other threads or processes. Less comes from reading the clocks
WARMING_TURNS = 3  # at most. Each gives a better count of the calls that fill a turn
FEW_FAULTS = 800  # in a call: up to here, the heap is not being given back and taken again


@dataclass(frozen=True)
class TimedPair:
    """What one pair of processes measured."""

    ratio: float  # head's time over base's
    seconds: Pair[float] = (0, 0)  # a call
    faults: Pair[float] | None = None  # a call
    parallel: bool = False  # workers or threads take part
    first: Pair[float] | None = None  # the seconds of the first call in each process
    seen: Seen | None = None  # only a user's loader has this. Its calls are epochs
    peaks: Pair[int] | None = None  # bytes beyond those that each process began with, roughly
    in_turns: bool = True  # many short ones, so that both sides have met the same noise


class Turn(NamedTuple):
    """The seconds a call in one side's turn."""

    wall: float
    undisturbed: float | None  # by other programs. None if the call waits for something
    elapsed: float = 0  # with its preparation


def turn(case: OpenCase, calls: int) -> Turn:
    """Make so many calls, and time them by the wall clock and without other programs' share."""
    operation, began = case.operation, clock.now()
    wall, undisturbed, waited = 0.0, 0.0, operation.times_itself or bool(operation.timer)
    for count in [1] * calls if operation.prepare else [calls]:
        if operation.prepare:
            operation.prepare()
        start = read_clocks()
        seconds = operation.run(count)
        own = read_clocks().undisturbed_since(start)
        wall += seconds
        # Reading the CPU's clock takes longer than a very short call, so the less of the two holds.
        undisturbed += min(seconds, own or seconds)
        waited |= own is None
    elapsed = clock.now() - began
    runs = calls * operation.number
    return Turn(wall / runs, None if waited else undisturbed / runs, elapsed / calls)


def first_turn(case: OpenCase) -> float | None:
    """Make the first calls, and return the seconds of the very first without its imports.

    That is None if other threads or processes take part, since they may have worked ahead.
    """

    def elsewhere() -> float:
        """Return the CPU seconds so far of the other threads, and of children that have ended."""
        ended = os.times().children_user + os.times().children_system
        return clock.process_time() - clock.thread_time() + ended

    if _has_children():
        return None
    before = elsewhere()
    with _timing_imports() as imports:
        first = turn(case, 1)
    if case.operation.burst > 1:
        turn(case, case.operation.burst - 1)
    if elsewhere() - before > HELP or len(os.listdir("/proc/self/task")) > 1 or _has_children():
        return None
    if not imports or case.operation.timer:
        return first.undisturbed or first.wall
    wall, cpu = (sum(seconds) / case.operation.number for seconds in zip(*imports, strict=True))
    return max(0, first.undisturbed - cpu if first.undisturbed else first.wall - wall)


@contextlib.contextmanager
def _timing_imports() -> Iterator[list[Pair[float]]]:
    """Yield a list that gets the wall and CPU seconds of each outermost import in this block.

    An import that has moved into a function is paid once, as it was before, and so is no slowdown.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    usual, seconds = machinery._find_and_load, list[Pair[float]]()

    def timed(*arguments: Any) -> Any:
        machinery._find_and_load, began = usual, read_clocks()
        try:
            return usual(*arguments)
        finally:
            ended = read_clocks()
            seconds.append((ended.wall - began.wall, ended.cpu - began.cpu))
            machinery._find_and_load = timed

    machinery._find_and_load = timed
    try:
        yield seconds
    finally:
        machinery._find_and_load = usual


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def page_faults(case: OpenCase) -> tuple[int, float]:
    """Make one call, and return its page faults and its seconds."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    seconds = turn(case, 1).elapsed
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, seconds


def level_heap(_: OpenCase, offset: int) -> None:
    heap.level(offset)


def slow_down(case: OpenCase, share: float, parallel: bool) -> None:
    """Slow the case for calibration: after each call, spin for a `share` of its time.

    Its workers are stopped meanwhile, or they would prefetch.
    """
    call = case.operation.call
    workers = psutil.Process().children() if share and _has_children() else []

    def tell_workers(signal: Callable[[psutil.Process], None]) -> None:
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                signal(worker)

    now, owed = clock.now if parallel else UndisturbedClock(), 0.0

    def slowed() -> None:
        nonlocal owed  # what one spin overshoots is taken off the next
        start = now()
        call()
        tell_workers(psutil.Process.suspend)
        last = now()
        owed += share * (last - start)
        while owed > 0:
            start, last = last, now()
            owed -= last - start
        tell_workers(psutil.Process.resume)

    case.operation = replace(case.operation, call=slowed, times_itself=False)


def block(
    tasks: Pair[Task],
    added: Pair[float] | None,
    loading: Call[object] | None = None,
    is_first_look: bool = False,
) -> TimedPair | Failures:
    """Time a case in one new pair of processes, or return what stopped each side.

    For calibration, `added` has the shares by which head is slowed, without workers and with them.
    With `loading`, the processes are forks of ones that have made this call for their module.
    """
    try:
        return _block(tasks, added, pool.loaded(tasks, loading), is_first_look)
    except pool.NoRoom:
        return block_apart(tasks)


def _begin(case: OpenCase, seed: int) -> int:
    case.inherited_bytes = case.inherited_bytes or memory.held()
    return case.start(seed)


def _peak(case: OpenCase) -> int:
    return memory.peak(case) - case.inherited_bytes


def _block(
    tasks: Pair[Task],
    added: Pair[float] | None,
    parents: Sequence[Fork | None],
    is_first_look: bool,
) -> TimedPair | Failures:
    began, cores = clock.now(), os.sched_getaffinity(0)
    with forked(tasks, parents) as forks:
        (base, head), order = forks, random.sample(forks, 2)
        try:
            burst = max(pool.with_room(order, Call(_begin, (random.getrandbits(32),))))
            reap()
            firsts = {fork: pool.with_room([fork], Call(first_turn))[0] for fork in order}
            old, new = firsts[base], firsts[head]
            parallel = old is None or new is None
            if added:
                base.call(slow_down, 0, parallel)
                head.call(slow_down, added[1] if parallel else added[0], parallel)
            calls, length = _warm_up(order, burst) if parallel else _even_out(order)
            # Who goes second finds the same data in the cache, so a sample has both orders.
            turns = max(math.ceil(burst / calls), 2 if length < LONG_TURN else 1)
            seconds = block_seconds(clock.now() - began, length / calls)
            seconds = min(seconds, LONGEST_FIRST_LOOK) if is_first_look else seconds
            measured = _take_turns(forks, order, calls, turns, seconds, parallel)
            if is_first_look:
                measured = replace(measured, peaks=(base.call(_peak), head.call(_peak)))
            together(order, OpenCase.close)
            return measured if old is None or new is None else replace(measured, first=(old, new))
        except Stopped:
            return base.failure, head.failure
        finally:
            os.sched_setaffinity(0, cores)


def block_apart(tasks: Pair[Task]) -> TimedPair | Failures:
    """Time one side and then the other, for a case whose two processes do not fit in memory."""
    seed, seconds = random.getrandbits(32), [0.0, 0.0]
    failures: list[Failure | None] = [None, None]
    for side in random.sample(range(2), 2):
        reap()
        with forked([tasks[side]]) as [fork], contextlib.suppress(Stopped):
            calls, length = _warm_up([fork], fork.call(OpenCase.start, seed))
            taken = fork.call(turn, calls * math.ceil(SHORTEST_BLOCK / length))
            seconds[side] = taken.undisturbed or taken.wall
            fork.call(OpenCase.close)
        failures[side] = fork.failure
    if any(failures):
        return failures[0], failures[1]
    return TimedPair(*summarize([seconds], parallel=False), in_turns=False)


def failures_apart(tasks: Pair[Task]) -> Failures:
    """Call a case on each side alone, as long as the longest block, and return what stopped it."""

    def failure_of(task: Task) -> Failure | None:
        reap()
        with forked([task]) as [fork], contextlib.suppress(Stopped):
            calls, _ = _warm_up([fork], fork.call(OpenCase.start, 0))
            deadline = clock.now() + LONGEST_BLOCK
            while clock.now() < deadline:
                fork.call(turn, calls)
            fork.call(OpenCase.close)
        return fork.failure

    return failure_of(tasks[0]), failure_of(tasks[1])


def expected_seconds(setup: float, call: float) -> float:
    """Estimate the seconds of a block, from those of the case's set-up and of one call."""
    return setup + WARMING_CALLS * call + block_seconds(setup, call)


def block_seconds(setup: float, call: float) -> float:
    """Return how long a block's turns should last, given the seconds of set-up and of a call.

    They last as long as it took to get to them, which balances more blocks against better ones.
    """
    return min(max(setup, 2 * LEAST_CALLS * call, SHORTEST_BLOCK), LONGEST_BLOCK)


def _even_out(forks: Sequence[Fork]) -> tuple[int, float]:
    """Give both sides a like heap and the same core, and warm them up as `_warm_up` does."""
    faults, seconds = map(max, zip(*together(forks, page_faults), strict=True))
    if faults > FEW_FAULTS:
        together(forks, level_heap, random.getrandbits(32))
    core = psutil.Process(forks[0].pid).cpu_num()
    for pid in 0, *(fork.pid for fork in forks):
        os.sched_setaffinity(pid, {core})
    return (1, seconds) if seconds > SLOW_CALL else _warm_up(forks, 1)


def _warm_up(order: Sequence[Fork], unit: int) -> tuple[int, float]:
    """Warm both sides up, and return the calls that make a turn and that turn's seconds.

    The calls are a multiple of `unit`. Both sides make the same calls, to stay in step.
    """
    calls = unit
    for _ in range(WARMING_TURNS):
        seconds = max(fork.call(turn, calls).elapsed for fork in order)
        calls = unit * max(1, round(SLICE / seconds / unit))
        if seconds * unit > LONG_TURN:
            break
    return calls, calls * seconds


def _take_turns(
    forks: Sequence[Fork],
    order: Sequence[Fork],
    calls: int,
    turns: int,
    seconds: float,
    parallel: bool,
) -> TimedPair:
    """Let base and head take turns of so many `calls` for `seconds`, and sum their times up.

    `order` has the same forks, and is reversed at each turn. A sample is so many `turns`, which
    make up a whole burst.
    """
    faults = [tree_faults(fork.pid) for fork in forks]
    deadline = clock.now() + seconds
    samples: list[list[float]] = []
    while len(samples) < (LEAST_WITH_WORKERS if parallel else 1) or clock.now() < deadline:
        samples.append([0.0, 0.0])
        for _ in range(turns):
            order = order[::-1]
            taken = {fork: fork.call(turn, calls) for fork in order}
            # One clock for both, or the side that waited would be charged for the machine's noise.
            by_wall = parallel or not all(one.undisturbed for one in taken.values())
            for index, one in enumerate(taken[fork] for fork in forks):
                samples[-1][index] += (one.wall if by_wall else one.undisturbed or 0) / turns
    base, head = (
        max(0, tree_faults(fork.pid) - before) / (calls * turns * len(samples))
        for fork, before in zip(forks, faults, strict=True)
    )
    return TimedPair(*summarize(samples, parallel), faults=(base, head), parallel=parallel)


def summarize(samples: Sequence[Sequence[float]], parallel: bool) -> tuple[float, Pair[float]]:
    """Return head's mean time over the base's, and both means.

    No turn is left out, so a rare stall counts.
    """
    count = len(samples)
    # What is prefetched in one turn is used in the next. These weights fit a line to the running
    # total, which makes little of the queue at either end.
    weights = [(index + 1) * (count - index) if parallel else 1 for index in range(count)]
    base, head = map(float, np.average(samples, axis=0, weights=weights))
    return max(head, LEAST_TIME) / max(base, LEAST_TIME), (base, head)
