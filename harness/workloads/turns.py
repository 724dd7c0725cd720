"""The measuring side of a comparison: two fresh processes take turns at one case.

This process holds only third-party imports. Both sides are its forks, so neither inherits a memory
layout that the other lacks. It serves the driver on the socket whose number is its argument.
"""

import contextlib
import ctypes
import gc
import math
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import psutil

from harness.timing import memory
from harness.workloads import cases, process
from harness.workloads.forks import Fork, Stopped, pair, reap, together

SLICE = 0.002  # seconds in a turn, unless one burst of calls takes longer
LONG_TURN = 0.005  # beyond this, one warm-up is enough and the order hardly matters
SLOW_CALL = 0.025  # beyond this, the calls that probe a case have warmed it up
SHORTEST_BLOCK, LONGEST_BLOCK = 0.1, 1.5  # seconds of turns
FEW_FAULTS = 800  # in a call: up to here, the heap is not being given back and taken again

_cases = cache(cases.timed)


def block(
    case: str,
    checkouts: Sequence[str],
    timeout: float,
    outputs: Sequence[str],
    added: tuple[float, float] | None,
) -> dict[str, Any]:
    """Measure one pair of processes. With `outputs`, save theirs there and read their memory."""
    began = time.perf_counter()
    with pair(_cases()[case], checkouts, timeout) as forks:
        order = random.sample(forks, 2)
        try:
            burst = max(together(order, "start", random.getrandbits(32)))
            parallel = any(together(order, "parallel"))
            reap()
            if added:
                for fork, share in zip(forks, (0, added[parallel]), strict=True):
                    fork.ask("slow_down", share, parallel)
            calls, length = _warm_up(order, burst) if parallel else _even_out(order)
            # Who goes second finds the same data in the cache, so a sample has both orders.
            turns = max(math.ceil(burst / calls), 2 if length < LONG_TURN else 1)
            # Turns for as long as it took to get here: a balance of more blocks and better ones.
            seconds = min(max(time.perf_counter() - began, SHORTEST_BLOCK), LONGEST_BLOCK)
            found = _take_turns(forks, order, calls, turns, seconds, parallel)
            if outputs:
                found["memory"] = [fork.peak_memory() for fork in forks]
                for fork, file in zip(forks, outputs, strict=True):
                    fork.ask("save_output", file)
            return found
        except Stopped:
            for fork in forks:  # whether the other side works decides the verdict
                with contextlib.suppress(Stopped):
                    if not fork.trouble:
                        fork.ask("turn", 1)
            return {"trouble": [fork.trouble for fork in forks]}


def _even_out(forks: Sequence[Fork]) -> tuple[int, float]:
    """Warm up, with the same luck with the heap for both sides, and one core since cores differ."""
    faults, seconds = map(max, zip(*together(forks, "faults"), strict=True))
    if faults > FEW_FAULTS:
        together(forks, "level", random.getrandbits(32))
    core = psutil.Process(forks[0].pid).cpu_num()
    for pid in 0, *(fork.pid for fork in forks):
        os.sched_setaffinity(pid, {core})
    return (1, seconds) if seconds > SLOW_CALL else _warm_up(forks, 1)


def _warm_up(order: Sequence[Fork], unit: int) -> tuple[int, float]:
    """The calls in a turn, and its seconds. Both sides make the same calls, to stay in step."""
    calls = unit
    for _ in range(3):
        seconds = max(fork.ask("turn", calls).wall for fork in order)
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
) -> dict[str, Any]:
    """A sample is so many `turns`, which make up a whole burst."""
    faults = [memory.tree_faults(fork.pid) for fork in forks]
    deadline = time.perf_counter() + seconds
    samples: list[list[float]] = []
    while not samples or time.perf_counter() < deadline:
        samples.append([0.0, 0.0])
        for _ in range(turns):
            order = order[::-1]
            taken = {fork: fork.ask("turn", calls) for fork in order}
            # One clock for both, or the side that waited would be charged for the machine's noise.
            by_wall = parallel or not all(turn.undisturbed for turn in taken.values())
            for index, turn in enumerate(taken[fork] for fork in forks):
                samples[-1][index] += (turn.wall if by_wall else turn.undisturbed) / turns
    ratio, typical = summarize(samples, parallel)
    return {
        "parallel": parallel,
        "ratio": ratio,
        "seconds": typical,
        "faults": [
            max(0, memory.tree_faults(fork.pid) - before) / (calls * turns * len(samples))
            for fork, before in zip(forks, faults, strict=True)
        ],
    }


def summarize(samples: Sequence[Sequence[float]], parallel: bool) -> tuple[float, list[float]]:
    """Head's time over base's, and the seconds a call of each."""
    sides, count = list(zip(*samples, strict=True)), len(samples)
    if parallel:
        # What is prefetched in one turn is used in the next, so none can be left out. These weights
        # fit a line to the running total, which makes little of the queue at either end.
        weights = [(index + 1) * (count - index) for index in range(count)]
        base, head = (statistics.fmean(side, weights) for side in sides)
        return head / base, [base, head]
    middle = sorted(head / base for base, head in samples)[count // 4 : count - count // 4]
    return statistics.geometric_mean(middle), [statistics.median(side) for side in sides]


def explain(case: str, checkouts: Sequence[str], timeout: float) -> dict[str, Any]:
    """Each side's seconds by function and by stage, as far as they can be had."""
    reap()
    found: dict[str, Any] = {}
    seed = random.getrandbits(32)
    with pair(_cases()[case], checkouts, timeout) as forks, contextlib.suppress(Stopped):
        found["functions"] = [fork.ask("functions", seed) for fork in forks]
        found["stages"] = [fork.ask("stages") for fork in forks]
    return found


def _preload() -> None:
    process.preload()
    # Unwind when the driver dies, and adopt the workers of a side that dies, to end them all.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    process.die_with_parent(signal.SIGTERM)
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    with contextlib.suppress(Exception):  # what every fork would otherwise spend its time on
        import_module("torchvision.transforms.v2")
    import_module("harness.workloads.side")
    _cases()
    gc.freeze()


def serve(driver: Connection) -> None:
    _preload()
    requests: dict[str, Any] = {
        "cases": lambda patterns: list(cases.timed(patterns)),
        "block": block,
        "explain": explain,
        "reap": reap,
    }
    with contextlib.suppress(EOFError), contextlib.ExitStack() as ending:
        ending.callback(reap)
        while True:
            name, arguments = driver.recv()
            driver.send(requests[name](*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
