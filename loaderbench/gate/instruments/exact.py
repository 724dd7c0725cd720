"""Exact evidence: one untimed run of a case, under every instrument that needs no clock."""

import contextlib
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import NamedTuple

from harness import system
from harness.errors import Skip
from harness.timing.outputs import Reading
from harness.workloads.counts import Work
from loaderbench.gate.instruments import batches, counts, inputs, memory, output, reach
from loaderbench.gate.instruments.inputs import Input
from loaderbench.gate.instruments.memory import Usage
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, Stopped, forked, reap
from loaderbench.gate.worker.messages import Call, Failure, Reply, Task

AT_ONCE = 2  # cases, as in a pair of timed processes, so that there is room for them
STEPS = 10  # times a step's time-out, for all steps of a case


@dataclass(frozen=True)
class Evidence:
    trace: Trace
    failure: Failure | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of each check's output
    work: Work | None = None
    usage: Usage | None = None
    setup: float = 0  # seconds, roughly
    reading: Reading | None = None  # of a user's loader
    inputs: list[Input] = field(default_factory=list)


def observe(case: OpenCase) -> Evidence:
    inherited, began = memory.held(), time.perf_counter()
    if case.task.is_kept:
        inputs.start(case)
    reach.start(case)
    _step(case, case.start_seeded)
    setup = time.perf_counter() - began
    digests = _digests(case, _step(case, lambda: case.first_checks))
    reading = _step(case, batches.read, case)
    work = usage = None
    if case.task.case.uses_resources:
        # Before any calls whose number depends on the clock, so that both sides count the same.
        work = _step(case, counts.measure, case, case.operation)
        _step(case, reach.exercise, case)
        with reach.paused():
            usage, work_alone = _resources(case, inherited, length=1)
        work = work_alone or work
    digests |= _digests(case, _step(case, lambda: case.last_checks))
    _step(case, case.close)
    signal.alarm(0)
    trace = reach.finish(case)
    if reading and reading.extent and reading.extent.seen.how != "whole":
        trace = replace(trace, blind=True)  # the other batches may take other paths
    return Evidence(trace, None, digests, work, usage, setup, reading, inputs.read(case))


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


def _resources(case: OpenCase, inherited: int, length: int) -> tuple[Usage, Work | None]:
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


class _Running(NamedTuple):
    number: int
    generation: int
    ending: ExitStack


def gather(tasks: Sequence[Task], memory_length: int = 0) -> list[Evidence]:
    """Observe each task, or only its memory. After one has hung, the list ends early."""
    call = Call(observe_memory, (memory_length,)) if memory_length else Call(observe)
    found: dict[int, Evidence] = {}
    waiting, running = deque(range(len(tasks))), dict[Fork, _Running]()

    def may_start(task: Task) -> bool:
        """Cases with one `setup_cache` share a folder, in which asv would run one at a time."""
        others = (tasks[one.number] for one in running.values())
        shares = any(
            (other.case.setup_cache, other.side) == (task.case.setup_cache, task.side)
            for other in others
        )
        room = len(running) < min(AT_ONCE, system.usable_cores())
        return room and not (task.case.setup_cache and shares)

    with ExitStack() as all_forks:
        while waiting or running:
            reap()
            while waiting and may_start(tasks[waiting[0]]):
                index, ending = waiting.popleft(), all_forks.enter_context(ExitStack())
                [fork] = ending.enter_context(forked([tasks[index]]))
                running[fork] = _Running(index, tasks[index].suite.generation(), ending)
                fork.send(call, STEPS)
            first = min(running, key=lambda fork: fork.deadline)
            ready = wait([fork.connection for fork in running], first.deadline - time.monotonic())
            fork = next((fork for fork in running if fork.connection in ready), first)
            index, generation, ending = running.pop(fork)
            if tasks[index].suite.generation() != generation and index not in found:
                waiting.append(index)  # generating data takes memory too, so it runs again
            with ending:
                try:
                    found[index] = fork.receive(call)
                except Stopped:
                    found[index] = Evidence(reach.read(fork.scratch), fork.failure)
            if fork.failure and fork.failure.hung:
                waiting = deque(index for index in waiting if index in found)
    return [found[index] for index in sorted(found)]
