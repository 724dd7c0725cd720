"""Timing one pair of fresh processes, which take turns at one case."""

import contextlib
import math
import os
import random
import time
from collections.abc import Sequence

import numpy as np
import psutil

from harness.system import tree_faults
from loaderbench.gate.worker.case import RunningCase
from loaderbench.gate.worker.forks import Fork, Stopped, forked, reap, together
from loaderbench.gate.worker.messages import Block, Failure, Pair, Task

SLICE = 0.002  # seconds in a turn, unless one burst of calls takes longer
LONG_TURN = 0.005  # beyond this, one warm-up is enough and the order hardly matters
SLOW_CALL = 0.025  # beyond this, the calls that probe a case have warmed it up
SHORTEST_BLOCK, LONGEST_BLOCK = 0.1, 1.5  # seconds of turns
LEAST_CALLS = 12  # in a block, where they fit: a cost may come with every tenth call
FEW_FAULTS = 800  # in a call: up to here, the heap is not being given back and taken again


def block(
    task: Task, checkouts: Sequence[str], added: Pair[float] | None
) -> Block | Pair[Failure | None]:
    """Measure one pair of processes."""
    began, cores = time.perf_counter(), os.sched_getaffinity(0)
    with forked([(task, checkout) for checkout in checkouts]) as forks:
        (base, head), order = forks, random.sample(forks, 2)
        try:
            burst = max(together(order, RunningCase.start, random.getrandbits(32)))
            parallel = any(together(order, RunningCase.parallel))
            reap()
            if added:
                base.call(RunningCase.slow_down, 0, parallel)
                head.call(RunningCase.slow_down, added[parallel], parallel)
            calls, length = _warm_up(order, burst) if parallel else _even_out(order)
            # Who goes second finds the same data in the cache, so a sample has both orders.
            turns = max(math.ceil(burst / calls), 2 if length < LONG_TURN else 1)
            seconds = block_seconds(time.perf_counter() - began, length / calls)
            return _take_turns(forks, order, calls, turns, seconds, parallel)
        except Stopped:
            for fork in forks:  # whether the other one works decides the verdict
                with contextlib.suppress(Stopped):
                    if not fork.failure:
                        fork.call(RunningCase.turn, 1)
            return base.failure, head.failure
        finally:
            os.sched_setaffinity(0, cores)


def block_seconds(setup: float, call: float) -> float:
    """Turns for as long as it took to get to them: a balance of more blocks and better ones."""
    return min(max(setup, 2 * LEAST_CALLS * call, SHORTEST_BLOCK), LONGEST_BLOCK)


def _even_out(forks: Sequence[Fork]) -> tuple[int, float]:
    """Warm up, with the same luck with the heap for both sides, and one core since cores differ."""
    faults, seconds = map(max, zip(*together(forks, RunningCase.faults), strict=True))
    if faults > FEW_FAULTS:
        together(forks, RunningCase.level, random.getrandbits(32))
    core = psutil.Process(forks[0].pid).cpu_num()
    for pid in 0, *(fork.pid for fork in forks):
        os.sched_setaffinity(pid, {core})
    return (1, seconds) if seconds > SLOW_CALL else _warm_up(forks, 1)


def _warm_up(order: Sequence[Fork], unit: int) -> tuple[int, float]:
    """The calls in a turn, and its seconds. Both sides make the same calls, to stay in step."""
    calls = unit
    for _ in range(3):
        seconds = max(fork.call(RunningCase.turn, calls).wall for fork in order)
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
) -> Block:
    """A sample is so many `turns`, which make up a whole burst."""
    faults = [tree_faults(fork.pid) for fork in forks]
    deadline = time.perf_counter() + seconds
    samples: list[list[float]] = []
    while not samples or time.perf_counter() < deadline:
        samples.append([0.0, 0.0])
        for _ in range(turns):
            order = order[::-1]
            taken = {fork: fork.call(RunningCase.turn, calls) for fork in order}
            # One clock for both, or the side that waited would be charged for the machine's noise.
            by_wall = parallel or not all(turn.undisturbed for turn in taken.values())
            for index, turn in enumerate(taken[fork] for fork in forks):
                samples[-1][index] += (turn.wall if by_wall else turn.undisturbed or 0) / turns
    base, head = (
        max(0, tree_faults(fork.pid) - before) / (calls * turns * len(samples))
        for fork, before in zip(forks, faults, strict=True)
    )
    return Block(*summarize(samples, parallel), faults=(base, head), parallel=parallel)


def summarize(samples: Sequence[Sequence[float]], parallel: bool) -> tuple[float, Pair[float]]:
    """Head's mean time over base's, and each mean. No turn is left out, so a rare stall counts."""
    count = len(samples)
    # What is prefetched in one turn is used in the next. These weights fit a line to the running
    # total, which makes little of the queue at either end.
    weights = [(index + 1) * (count - index) if parallel else 1 for index in range(count)]
    base, head = map(float, np.average(samples, axis=0, weights=weights))
    return head / base, (base, head)
