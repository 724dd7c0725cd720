"""One case on one checkout, as the fork that runs it sees it."""

import contextlib
import json
import math
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import harness
from harness import library, system
from harness.errors import Skip
from harness.loaders.generators import seed_globally
from harness.workloads import checks, counts
from harness.workloads.cases import Timed, compared_cases
from harness.workloads.operation import Operation
from loaderbench.gate.instruments import heap, tracer, usage
from loaderbench.gate.instruments.outputs import Output
from loaderbench.gate.instruments.profiler import Profile, Profiler
from loaderbench.gate.sides.writes import Confinement
from loaderbench.gate.suites import users_loader
from loaderbench.gate.worker.messages import (
    REFERENCE,
    Evidence,
    Failure,
    Reply,
    Task,
    Trace,
    UsersLoader,
    failure_of,
)

LOG = "tracer/log"  # in a fork's scratch folder


class Turn(NamedTuple):
    """Seconds a call."""

    wall: float
    undisturbed: float | None


class RunningCase:
    """The server calls its public methods."""

    operation: Operation

    def __init__(self, task: Task, checkout: str, scratch: str) -> None:
        self._padding = heap.pad()
        self._task, self._checkout, self._scratch = task, checkout, scratch
        Path(scratch, LOG).parent.mkdir(parents=True)
        tempfile.tempdir = scratch
        self._build: Callable[[Any], Operation] = partial(users_loader.operation, Path(checkout))
        self._timed = True
        self._confinement: Confinement | None = None
        if isinstance(task.data, UsersLoader):
            self._confinement = Confinement(task.data, Path(checkout), Path(os.environ["TMPDIR"]))
            return
        benchmark, params = compared_cases()[task.case]
        self._build = partial(benchmark.operation_for, params)
        self._timed = issubclass(benchmark, Timed)
        if checkout == REFERENCE:
            os.environ["LOADERBENCH_PACKAGE"] = library.REFERENCE.package
        else:
            sys.path.append(checkout)
        os.chdir(scratch)

    def failure_of(self, error: BaseException) -> Failure:
        """A refused write is no fault of the revision, and shows nothing about it."""
        refusal = self._confinement and self._confinement.refusal(error)
        return Failure("skipped", refusal) if refusal else failure_of(error)

    def start(self, seed: int) -> int:
        """Set the case up. Both revisions get one seed, so that they draw the same items."""
        seed_globally(seed)
        self.operation = self._build(self._task.data)
        return self.operation.burst

    def observe(self, stretch: int) -> Evidence:
        """Run the case untimed. With a `stretch` above 1, only to see its memory again."""

        def step(work: Callable[..., Reply], *args: object) -> Reply:
            signal.alarm(math.ceil(self._task.timeout))  # which ends this process
            return work(*args)

        def digests(names: Iterable[str]) -> dict[str, str]:
            return {name: step(self.output, name).digest for name in names}

        inherited, began, work, used = usage.held(), time.perf_counter(), None, None
        tracer.start_everywhere(self._checkout, f"{self._scratch}/{LOG}")
        step(self.start, 0)
        setup, timed = time.perf_counter() - began, self._timed
        read = self.operation.outputs
        outputs = step(read) if read and stretch == 1 else None
        if timed and stretch == 1:
            work = step(counts.work, self.operation, self._checkout)
        found = digests(checks.of_queries(self.operation))  # which fills any cache of them
        if timed:
            files = read_trace(self._scratch).files
            used = step(usage.usage, self.operation, files, inherited, stretch)
        if used and self.operation.alone:
            with contextlib.suppress(Exception):  # the dataset may count on being in a worker
                if alone := step(self.operation.alone):
                    # Only here can the heap's books show a small leak, and the work be counted.
                    exact = step(usage.usage, alone, files, inherited, stretch)
                    growth, more_files = exact.growth, exact.file_growth
                    used = replace(used, growth=max(used.growth, growth))
                    used = replace(used, file_growth=max(used.file_growth, more_files))
                    work = step(counts.work, alone, self._checkout) if stretch == 1 else None
        if stretch == 1:
            found |= digests(outputs or step(lambda: self._other_checks))
        signal.alarm(0)
        trace = read_trace(self._scratch)
        return Evidence(
            replace(trace, blind=trace.blind or not sys.gettrace()), None, found, work, used, setup
        )

    @cached_property
    def _other_checks(self) -> checks.Checks:
        seed_globally(0)
        return checks.beside_queries(self.operation, self._build)

    def output(self, name: str) -> Output:
        if read := self.operation.outputs:
            return Output(read().get(name, {}))  # this side's batches may have no such part
        check = checks.of_queries(self.operation).get(name) or self._other_checks.get(name)
        seed_globally(0)
        return Output.of(check) if check else Output(error="it cannot be set up")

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


def read_trace(scratch: str) -> Trace:
    log, trace = Path(scratch, LOG), Trace()
    for kind, *about in map(json.loads, log.read_bytes().splitlines() if log.exists() else []):
        if kind == "line":
            file, function, line = about
            trace.lines.setdefault(file, {}).setdefault(function, []).append(line or 0)
        elif kind == "file" and about[0] not in trace.files:
            trace.files.append(about[0])
        elif kind == "blind":
            trace = replace(trace, blind=True)
    return trace


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
