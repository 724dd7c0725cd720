"""Timing: one pair of fresh processes, which take turns at one case."""

import contextlib
import math
import os
import random
import resource
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import psutil

from loaderbench import clock
from loaderbench.family import tree_faults
from loaderbench.gate.worker import heap
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, forked, together
from loaderbench.gate.worker.messages import Failure, Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.timing.epochs import Seen
from loaderbench.undisturbed import UndisturbedClock, read_clocks

SLICE = 0.002  # seconds in a turn, at least: so short that both sides meet the same noise
LONG_TURN = 0.005  # seconds. Beyond this, one warm-up is enough and the order hardly matters
SLOW_CALL = 0.025  # seconds. Beyond this, the calls that probe a case have warmed it up
SHORTEST_BLOCK = 0.1  # seconds of turns, so that a block has dozens
LONGEST_BLOCK = 1.5  # seconds of turns. Beyond this, another pair of processes tells more
WARMING_CALLS = 4  # about so many come before a block's turns, to probe the case and warm it up
LEAST_CALLS = 12  # in a block, where they fit: a cost may come with every tenth call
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
    # A user's loader has the seconds of a later epoch in place of a call's, and also these.
    first_epoch: Pair[float] | None = None
    seen: Seen | None = None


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


def is_parallel(case: OpenCase) -> bool:
    """Tell whether other threads or processes take part. It may take a run to find out."""

    def elsewhere() -> float:
        """Return the CPU seconds so far of the other threads, and of children that have ended."""
        ended = os.times().children_user + os.times().children_system
        return clock.process_time() - clock.thread_time() + ended

    if _has_children():
        return True
    before = elsewhere()
    turn(case, case.operation.burst)
    helped = elsewhere() - before > HELP
    return helped or len(os.listdir("/proc/self/task")) > 1 or _has_children()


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


def block(tasks: Pair[Task], added: Pair[float] | None) -> TimedPair | Pair[Failure | None]:
    """Time a case in one new pair of processes, or return what stopped each side.

    For calibration, `added` has the shares by which head is slowed, without workers and with them.
    """
    began, cores = clock.now(), os.sched_getaffinity(0)
    with forked(tasks) as forks:
        (base, head), order = forks, random.sample(forks, 2)
        try:
            burst = max(together(order, OpenCase.start, random.getrandbits(32)))
            parallel = any(together(order, is_parallel))
            reap()
            if added:
                base.call(slow_down, 0, parallel)
                head.call(slow_down, added[1] if parallel else added[0], parallel)
            calls, length = _warm_up(order, burst) if parallel else _even_out(order)
            # Who goes second finds the same data in the cache, so a sample has both orders.
            turns = max(math.ceil(burst / calls), 2 if length < LONG_TURN else 1)
            seconds = block_seconds(clock.now() - began, length / calls)
            measured = _take_turns(forks, order, calls, turns, seconds, parallel)
            together(order, OpenCase.close)
            return measured
        except Stopped:
            for fork in forks:  # whether the other one works decides the verdict
                with contextlib.suppress(Stopped):
                    if not fork.failure:
                        fork.call(turn, 1)
            return base.failure, head.failure
        finally:
            os.sched_setaffinity(0, cores)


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
    while not samples or clock.now() < deadline:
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
