"""Timing a user's loader: one pair of fresh processes, which take turns at whole epochs.

A side that waits has nothing under way, so its workers' waits for storage count in full.
"""

import os
import random
from statistics import fmean
from typing import NamedTuple

import psutil

from loaderbench import clock
from loaderbench.gate.instruments.timing import LONGEST_BLOCK, SHORTEST_BLOCK, TimedPair
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, answers, forked, together
from loaderbench.gate.worker.messages import Failures, Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.timing.epochs import Epochs, EpochTurn, share_that_fits
from loaderbench.undisturbed import read_clocks

LEAST_BLOCKS = 5  # that fit into the budget, if need be by sampling each epoch
LEAST_TURNS = 4  # in a block: a first and a later epoch on each side
_epochs: Epochs  # in a fork


class TimedEpoch(NamedTuple):
    """One side's turn at an epoch."""

    turn: EpochTurn
    undisturbed: float | None  # the share of its time that is left without other programs

    @property
    def seconds(self) -> float:
        return self.turn.epoch or self.turn.batch


def begin(case: OpenCase, seed: int) -> bool:
    """Set the loader up in this fork, and tell whether it has workers."""
    global _epochs
    case.start(seed)
    assert case.operation.epochs
    _epochs = case.operation.epochs().__enter__()  # for as long as this fork lives
    return _epochs.has_workers


def turn(_: OpenCase, seconds: float, share: float, seed: int) -> TimedEpoch:
    """Time this `share` of the loader's next epoch, for at most about `seconds`."""
    start = read_clocks()
    found = _epochs.time(None, seconds, share, seed)
    end = read_clocks()
    own = end.undisturbed_since(start)
    return TimedEpoch(found, own and min(1, own / (end.wall - start.wall)))


def block(tasks: Pair[Task], expected: float, budget: float) -> TimedPair | Failures:
    """Time the first epoch and some later ones in a pair of processes, or say why they failed.

    `expected` is the seconds that two whole epochs take on both sides together.
    """
    began, room, seed = clock.now(), budget / LEAST_BLOCKS, random.getrandbits(32)
    share = share_that_fits(expected, room)
    reap()
    with forked(tasks) as forks:
        order = random.sample(forks, 2)

        def pair() -> list[TimedEpoch]:
            """Give each side a turn, in the opposite order from last time.

            The base's result is first.
            """
            order.reverse()
            taken = {fork: fork.call(turn, room / LEAST_TURNS, share, seed) for fork in order}
            return [taken[fork] for fork in forks]

        try:
            has_workers = any(together(order, begin, seed))
            first = pair()
            parallel = has_workers or not all(one.undisturbed for one in first)
            if not parallel:
                _share_a_core(forks)
            now = clock.now()
            deadline = now + min(max(now - began, SHORTEST_BLOCK), LONGEST_BLOCK)
            later = [pair()]
            while clock.now() + 2 * sum(one.seconds for one in later[0]) < deadline:
                later += [pair(), pair()]
        except Stopped:
            answers(forks, turn, room / LEAST_TURNS, share, seed)  # the other side may be behind
            return forks[0].failure, forks[1].failure
    base, head = map(fmean, zip(*map(_seconds, later), strict=True))
    seen = min((one.turn.seen for one in later[0]), key=lambda seen: seen.share or 0)
    return TimedPair(
        head / base, (base, head), None, has_workers, _seconds(first), seen, in_turns=False
    )


def _share_a_core(forks: list[Fork]) -> None:
    """Keep both sides to one core, since cores differ in speed."""
    core = psutil.Process(forks[0].pid).cpu_num()
    for fork in forks:
        os.sched_setaffinity(fork.pid, {core})


def _seconds(pair: list[TimedEpoch]) -> Pair[float]:
    """Return both sides' seconds by the same clock, for an epoch or else for a batch."""
    by_epoch = all(one.turn.epoch for one in pair)
    by_cpu = all(one.undisturbed for one in pair)

    def seconds(one: TimedEpoch) -> float:
        wall = one.seconds if by_epoch else one.turn.batch
        return wall * one.undisturbed if by_cpu and one.undisturbed else wall

    return seconds(pair[0]), seconds(pair[1])
