"""The server, on the socket whose number is its argument, and the calls that need no turns.

It holds only third-party imports. Every case runs in a fork of it, so no revision inherits a
memory layout that another lacks.
"""

import contextlib
import random
import signal
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from harness import process
from harness.workloads.cases import Timed, compared_cases
from loaderbench.gate.instruments.profiler import Profile
from loaderbench.gate.worker.case import RunningCase
from loaderbench.gate.worker.forks import Stopped, forked, reap
from loaderbench.gate.worker.messages import Failure, Task, serve

Times = dict[str, float]  # seconds by name


def extend_path(folders: list[str]) -> None:
    sys.path += folders


def revisions(untimed: bool = False) -> dict[str, int]:
    """Every timed case with its revision, and on request the cases that only check output."""
    return {
        name: benchmark.revision
        for name, (benchmark, _) in compared_cases().items()
        if untimed or issubclass(benchmark, Timed)
    }


def profile(task: Task, checkout: str, seconds: float) -> tuple[Profile | None, Failure | None]:
    reap()
    with forked([(task, checkout)]) as [fork], contextlib.suppress(Stopped):
        return fork.call(RunningCase.profile, 0, seconds), None
    return None, fork.failure


def explain(task: Task, checkouts: Sequence[str]) -> tuple[list[Times], list[Times]]:
    """Each revision's time by function and by stage, as far as they can be had."""
    reap()
    functions: list[Times] = [{}, {}]
    stages: list[Times] = [{}, {}]
    seed = random.getrandbits(32)
    with forked([(task, each) for each in checkouts]) as forks, contextlib.suppress(Stopped):
        functions = [fork.call(RunningCase.profile, seed, 0.5).own_times() for fork in forks]
        stages = [fork.call(RunningCase.stages) for fork in forks]
    return functions, stages


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    process.die_with_parent(signal.SIGTERM)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as ending:
        ending.callback(reap)
        serve(Connection(int(sys.argv[1])))
