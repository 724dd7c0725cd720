"""A profile: a case's time by function, and by stage if it has a loader."""

import contextlib
import random
from collections.abc import Sequence

from loaderbench.errors import Skip
from loaderbench.gate.instruments.profiler import CallProfile, Profiler
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import forked
from loaderbench.gate.worker.messages import Failure, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.timing.diagnose import diagnose

BATCHES = 16  # that are diagnosed: enough to name the stage that grew, and quick
WARMUP = 4  # batches before those, while the workers start

Times = dict[str, float]  # seconds by name


def functions(case: OpenCase, seed: int, seconds: float) -> CallProfile:
    """Set the case up, and profile its calls for so many seconds.

    The case must not be started yet, since the profiler follows only the workers that start after
    it.
    """
    with Profiler() as profiler:
        case.start(seed)
        operation = case.operation
        operation.warm_up(0)
        profile = profiler.run(operation.call, seconds, operation.prepare, operation.burst)
    started = (row[1] for function, row in profile.stats.items() if "fork_exec" in function[2])
    if sum(started) >= profile.calls:
        raise Skip("it runs a new program, which cProfile cannot see. Try python -X importtime")
    return profile


def stages(case: OpenCase) -> Times:
    """Return the seconds a batch in each stage itself, or nothing if the case has no loader."""
    if not case.operation.loader:
        return {}
    report = diagnose(case.operation.loader(), n_batches=BATCHES, n_warmup=WARMUP)
    # Waiting for a worker is the effect of its stages.
    return {name: stage.own for name, stage in report.stages.items() if name != "wait"}


def of_one(task: Task, seconds: float) -> tuple[CallProfile | None, Failure | None]:
    """Profile a case in a new fork, and return its profile or else what stopped it."""
    reap()
    with forked([task]) as [fork], contextlib.suppress(Stopped):
        return fork.call(functions, 0, seconds), None
    return None, fork.failure


def of_both(tasks: Sequence[Task], seconds: float) -> tuple[list[Times], list[Times]]:
    """Return each side's time by function and by stage, as far as they can be had."""
    reap()
    by_function: list[Times] = [{}, {}]
    by_stage: list[Times] = [{}, {}]
    seed = random.getrandbits(32)
    with forked(tasks) as forks, contextlib.suppress(Stopped):
        by_function = [fork.call(functions, seed, seconds).own_times() for fork in forks]
        by_stage = [fork.call(stages) for fork in forks]
    return by_function, by_stage
