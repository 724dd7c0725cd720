"""Measures: the time or the size that a `track_` benchmark reports, from one pair of processes.

As under asv, each process calls the benchmark once.
"""

import random

from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, answers, forked
from loaderbench.gate.worker.messages import Failures, Pair, Task
from loaderbench.gate.worker.processes import reap

# In seconds and in bytes. It is added to both values, so that 0 has a ratio, and so that a few
# bytes more than next to nothing are no regression.
FLOOR = {"time": 1e-9, "size": 640}


def read(case: OpenCase) -> float:
    """Call the benchmark once, and return the seconds or bytes that it reports."""
    value = case.operation.run(1)
    case.close()
    return value


def block(tasks: Pair[Task]) -> TimedPair | Failures:
    """Read the value on both sides, one after the other."""
    reap()
    with forked(tasks) as forks:
        order, values = random.sample(forks, 2), dict[Fork, float]()
        seed = random.getrandbits(32)
        for fork in order:
            answers([fork], OpenCase.start, seed)
            values |= answers([fork], read)
    if len(values) < 2:
        return forks[0].failure, forks[1].failure
    base, head = (values[fork] for fork in forks)
    floor = FLOOR[tasks[0].case.quantity or "time"]
    # The memory that a call adds can be negative, where it frees what was there before.
    return TimedPair((max(head, 0) + floor) / (max(base, 0) + floor), (base, head), in_turns=False)
