"""Exact evidence: one untimed run of a case, under every instrument that needs no clock."""

import contextlib
import gc
import math
import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from loaderbench.counts import Work, is_alone
from loaderbench.errors import Skip
from loaderbench.gate import tracer
from loaderbench.gate.instruments import batches, counts, inputs, memory, outline, output, reach
from loaderbench.gate.instruments.inputs import Input
from loaderbench.gate.instruments.memory import MemoryUsage
from loaderbench.gate.instruments.outline import Outline
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.messages import Failure, Reply
from loaderbench.timing.outputs import EpochOutputs


@dataclass(frozen=True)
class Evidence:
    trace: Trace
    failure: Failure | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of each check's output
    work: Work | None = None
    usage: MemoryUsage | None = None
    setup: float = 0  # seconds, roughly
    reading: EpochOutputs | None = None  # of a user's loader
    inputs: list[Input] = field(default_factory=list)
    outline: Outline | None = None  # a brief look has this, and neither work nor usage
    glance: str = ""  # the digest of a value that may differ harmlessly


def observe(case: OpenCase) -> Evidence:
    inherited, began = memory.held(), time.perf_counter()
    _follow(case)
    _step(case, case.start_seeded)
    setup = time.perf_counter() - began
    digests = _digests(case, _step(case, lambda: case.first_checks))
    reading = _step(case, batches.read, case)
    glance = _step(case, output.glance, case)
    work = usage = sketch = None
    if case.task.is_brief and case.task.case.timed:
        sketch = _step(case, outline.measure, case, inherited)
    elif case.task.case.uses_resources and not case.task.is_brief:
        # Before any calls whose number depends on the clock, so that both sides count the same.
        work = _step(case, counts.measure, case, case.operation)
        sketch = _step(case, outline.measure, case, inherited)
        with reach.paused():
            usage, work_alone = _resources(case, inherited, length=1)
        work = work_alone or work
    digests |= _digests(case, _step(case, lambda: case.last_checks))
    _step(case, case.close)
    signal.alarm(0)
    trace = reach.finish(case)
    if reading and reading.extent and reading.extent.seen.how != "whole":
        trace = replace(trace, blind=True)  # the other batches may take other paths
    return Evidence(
        trace,
        digests=digests,
        work=work,
        usage=usage,
        setup=setup,
        reading=reading,
        inputs=inputs.read(case),
        outline=sketch,
        glance=glance,
    )


def load(case: OpenCase) -> bool:
    """Import the case's module. Returns whether forks of this process are as good as new ones."""

    def held() -> tuple[int, int]:
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before = held()
    _follow(case)
    _step(case, case.load)
    signal.alarm(0)
    gc.freeze()  # or the first collection in each fork copies every page
    written = set(os.listdir(case.scratch)) - {inputs.LOG, os.path.dirname(tracer.LOG)}
    return held() == before and is_alone() and not written


def _follow(case: OpenCase) -> None:
    if case.task.is_kept and not case.is_loaded:
        inputs.start(case)
    reach.start(case)


def observe_memory(case: OpenCase, length: int) -> Evidence:
    """The memory alone, over `length` times as many calls."""
    inherited = memory.held()
    reach.start(case)  # to learn which files it keeps in shared memory
    with reach.paused():
        _step(case, case.start_seeded)
        _digests(case, _step(case, lambda: case.first_checks))  # which fills any cache of them
        _step(case, batches.read, case)
        usage, _ = _resources(case, inherited, length)
    signal.alarm(0)
    return Evidence(Trace(), usage=usage)


def _step(case: OpenCase, work: Callable[..., Reply], *args: object) -> Reply:
    signal.alarm(math.ceil(case.task.timeout))  # which ends this process
    return work(*args)


def _digests(case: OpenCase, checks: Iterable[str]) -> dict[str, str]:
    digests, reasons = {}, []
    for name in checks:
        found = _step(case, output.read, case, name)
        digests[name] = found.digest
        reasons.append(found.skipped)
    if case.task.case.is_scenario and reasons and all(reasons):
        raise Skip(reasons[0])
    return digests


def _resources(case: OpenCase, inherited: int, length: int) -> tuple[MemoryUsage, Work | None]:
    """The memory and files. For a loader with workers, also the work of one with none."""
    usage = _step(case, memory.measure, case, case.operation, inherited, length)
    if case.operation.alone:
        with contextlib.suppress(Exception):  # the dataset may count on being in a worker
            if alone := _step(case, case.operation.alone):
                # Only here can the heap's books show a small leak, and the work be counted.
                exact = _step(case, memory.measure, case, alone, inherited, length)
                usage = replace(
                    usage,
                    growth=max(usage.growth, exact.growth),
                    file_growth=max(usage.file_growth, exact.file_growth),
                )
                return usage, _step(case, counts.measure, case, alone) if length == 1 else None
    return usage, None
