"""One case on one checkout, as the fork that runs it sees it."""

import contextlib
import os
import random
import re
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import psutil

import harness
from harness import system
from harness.batches import arrays
from harness.errors import Skip
from harness.workloads.cases import timed_cases
from harness.workloads.operation import Operation
from loaderbench.runner import heap
from loaderbench.runner.messages import Task
from loaderbench.runner.profiler import Profile, Profiler


class Turn(NamedTuple):
    """Seconds a call."""

    wall: float
    undisturbed: float | None


class RunningCase:
    """The server calls its public methods."""

    operation: Operation

    def __init__(self, task: Task, checkout: str, scratch: str) -> None:
        self._padding = heap.pad()
        self._task = task
        sys.path.append(checkout)
        os.mkdir(scratch)
        tempfile.tempdir = scratch
        os.chdir(scratch)

    def start(self, seed: int) -> int:
        """Set the case up. Both revisions get one seed, so that they draw the same items."""
        random.seed(seed)
        np.random.seed(seed)
        sys.modules["torch"].default_generator.manual_seed(seed)  # the server has imported it
        benchmark, params = timed_cases()[self._task.case]
        self.operation = benchmark.build(params, self._task.data)
        return self.operation.burst

    def turn(self, calls: int) -> Turn:
        start = system.read_clocks()
        seconds = self.operation.time(calls)
        own = system.read_clocks().undisturbed_since(start)
        return Turn(seconds, own / calls if own and not self.operation.prepare else None)

    def parallel(self) -> bool:
        """Whether other threads or processes take part. It may take a run to find out."""

        def elsewhere() -> float:
            return time.process_time() - time.thread_time() + sum(os.times()[2:4])

        if _has_children():
            return True
        before = elsewhere()
        self.turn(self.operation.burst)
        helped = elsewhere() - before > 1e-4
        return helped or len(os.listdir("/proc/self/task")) > 1 or _has_children()

    def faults(self) -> tuple[int, float]:
        """The page faults of one call, and its seconds."""
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = self.turn(1).wall
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, seconds

    def level(self, offset: int) -> None:
        heap.level(offset)

    def slow_down(self, share: float, parallel: bool) -> None:
        """For calibration: after each call, spin for a share of its time, with workers stopped."""
        call = self.operation.call
        workers = psutil.Process().children() if share and _has_children() else []

        def tell_workers(signal: Callable[[psutil.Process], None]) -> None:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    signal(worker)

        now, owed = time.perf_counter if parallel else system.UndisturbedClock(), 0.0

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

        self.operation = replace(self.operation, call=slowed)

    def save_output(self, file: str) -> None:
        if self.operation.output:
            found: dict[str, Any] = arrays(self.operation.output())
            for place, array in found.items():
                if array.dtype.hasobject:  # the command cannot import the library's classes
                    found[place] = np.asarray(re.sub(r" at 0x\w+", "", repr(array.tolist())))
            np.savez(file, **found)

    def stages(self) -> dict[str, float]:
        """Seconds a batch in each stage itself, for a case that has a loader."""
        if not self.operation.loader:
            return {}
        report = harness.diagnose(self.operation.loader(), n_batches=16, n_warmup=4)
        # Waiting for a worker is the effect of its stages.
        return {name: stage.own for name, stage in report.stages.items() if name != "wait"}

    def profile(self, seed: int, seconds: float) -> Profile:
        """In place of `start`: the profiler follows only the workers that start after it."""
        with Profiler() as profiler:
            self.start(seed)
            case = self.operation
            case.warm_up(0)
            profile = profiler.run(case.call, seconds, case.prepare, case.burst)
        started = (row[1] for function, row in profile.stats.items() if "fork_exec" in function[2])
        if sum(started) >= profile.calls:
            raise Skip("it runs a new program, which cProfile cannot see. Try python -X importtime")
        return profile


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
