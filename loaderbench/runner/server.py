"""The server, on the socket whose number is its argument, and the calls that need no turns.

It holds only third-party imports. Every case runs in a fork of it, so no revision inherits a
memory layout that another lacks.
"""

import contextlib
import ctypes
import gc
import random
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

from harness import process
from harness.workloads.cases import timed_cases
from loaderbench.runner.case import RunningCase
from loaderbench.runner.forks import Stopped, forked, reap
from loaderbench.runner.messages import Failure, Task, serve
from loaderbench.runner.profiler import Profile

Times = dict[str, float]  # seconds by name


def preload() -> None:
    process.preload()
    process.die_with_parent(signal.SIGTERM)  # to unwind
    if sys.platform == "linux":  # adopt the workers of a fork that dies, to end them all
        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    with contextlib.suppress(Exception):  # what every fork would otherwise spend its time on
        import_module("torchvision.transforms.v2")
    timed_cases()
    gc.freeze()


def extend_path(folders: list[str]) -> None:
    sys.path += folders


def revisions() -> dict[str, int]:
    """Every timed case, with its revision."""
    return {name: benchmark.revision for name, (benchmark, _) in timed_cases().items()}


def profile(task: Task, checkout: str, seconds: float) -> tuple[Profile | None, Failure | None]:
    reap()
    with forked(task, [checkout]) as [fork], contextlib.suppress(Stopped):
        return fork.call(RunningCase.profile, 0, seconds), None
    return None, fork.failure


def explain(task: Task, checkouts: Sequence[str]) -> tuple[list[Times], list[Times]]:
    """Each revision's time by function and by stage, as far as they can be had."""
    reap()
    functions: list[Times] = [{}, {}]
    stages: list[Times] = [{}, {}]
    seed = random.getrandbits(32)
    with forked(task, checkouts) as forks, contextlib.suppress(Stopped):
        functions = [fork.call(RunningCase.profile, seed, 0.5).own_times() for fork in forks]
        stages = [fork.call(RunningCase.stages) for fork in forks]
    return functions, stages


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    process.die_with_parent(signal.SIGTERM)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as ending:
        ending.callback(reap)
        serve(Connection(int(sys.argv[1])))
