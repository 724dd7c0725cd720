"""Gathering the exact evidence of many cases on all cores, as it needs no quiet machine."""

import gc
import os
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import NamedTuple

from loaderbench import clock, system
from loaderbench.counts import is_alone
from loaderbench.gate import tracer
from loaderbench.gate.instruments import inputs, reach
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.worker import messages
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, forked
from loaderbench.gate.worker.messages import Call, ProgressLine, Task
from loaderbench.gate.worker.processes import Stopped, reap

AT_ONCE = 2  # cases at their full size: as in a pair of timed processes, there is room for them
BRIEF_AT_ONCE = 8  # cases at a suite's small size, which need little memory
STEPS = 10  # times a step's time-out, for all steps of a case. Each has its own alarm too


class _Running(NamedTuple):
    number: int  # of its task
    generation: int  # of the suite's data, when it began
    ending: ExitStack  # which ends its fork


def gather(tasks: Sequence[Task], doing: str, call: Call[Evidence]) -> dict[int, Evidence]:
    """Make the call in a fork for each task, and return the evidence by each task's index.

    `doing` begins each line of progress. After a task has hung, no further one begins.
    """
    found: dict[int, Evidence] = {}
    waiting, running = deque(range(len(tasks))), dict[Fork, _Running]()

    def may_start(task: Task) -> bool:
        """Tell whether a task has room, and no running one shares its `setup_cache`'s folder."""
        others = (tasks[one.number] for one in running.values())
        shares = any(
            (other.case.setup_cache, other.side) == (task.case.setup_cache, task.side)
            for other in others
        )
        cores = system.usable_cores()
        if task.is_brief and task.suite.small:  # one more, as each start takes a while
            room = len(running) < min(BRIEF_AT_ONCE, cores + 1)
        else:
            room = len(running) < min(AT_ONCE, cores)
        return room and not (task.case.setup_cache and shares)

    with _Modules(tasks) as modules, ExitStack() as all_forks:
        while waiting or running:
            while (index := next((one for one in waiting if may_start(tasks[one])), -1)) >= 0:
                waiting.remove(index)
                task, ending = tasks[index], all_forks.enter_context(ExitStack())
                messages.caller.send(
                    ProgressLine(f"{doing}: {len(found)} of {len(tasks)}. {task.case.name}")
                )
                [fork] = ending.enter_context(forked([task], parent=modules.parent_of(task)))
                running[fork] = _Running(index, task.suite.generation(), ending)
                fork.send(call, STEPS)
            reap()
            first = min(running, key=lambda fork: fork.deadline)
            ready = wait([fork.connection for fork in running], first.deadline - clock.monotonic())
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
            modules.keep_for(
                [tasks[one] for one in (*waiting, *(r.number for r in running.values()))]
            )
    return found


def start_tracing(case: OpenCase) -> None:
    """Note from now on which code the case runs, and what it reads if its evidence is kept."""
    # The first proof reads thousands of modules' paths, which the tracer would slow severalfold.
    case.prove_imports()
    if case.task.is_kept and not case.is_loaded:
        inputs.start(case)
    reach.start(case)


def _load(case: OpenCase) -> bool:
    """Import the case's module, and tell whether forks of this process are as good as new ones.

    They are not if the import left a file open, started a thread or a process, or wrote a file.
    """

    def files_and_threads() -> tuple[int, int]:
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before = files_and_threads()
    start_tracing(case)
    case.step(case.load)
    case.end_steps()
    gc.freeze()  # or the first collection in each fork copies every page
    written = set(os.listdir(case.scratch)) - {inputs.LOG, os.path.dirname(tracer.LOG)}
    return files_and_threads() == before and is_alone() and not written


def _module_of(task: Task) -> tuple[str, str]:
    """Return what a task imports: its module, which may read its variables as it loads."""
    return task.case.module, task.case.variant


class _Modules(ExitStack):
    """Holds a fork for each module of a brief pass, which imports it once for all its cases."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__()
        self._cases = Counter(_module_of(task) for task in tasks if task.is_brief)
        self._loaded: dict[tuple[str, str], tuple[Fork | None, ExitStack]] = {}

    def parent_of(self, task: Task) -> Fork | None:
        """Return the fork from which a task should be forked, or None for a plain Python."""
        module = _module_of(task)
        if self._cases[module] < 2:
            return None
        if module not in self._loaded:
            ending = self.enter_context(ExitStack())
            [fork] = ending.enter_context(forked([task]))
            self._loaded[module] = None, ending
            with suppress(Stopped):  # each case then meets the same fault, and reports it
                if fork.call(_load):
                    self._loaded[module] = fork, ending
        parent = self._loaded[module][0]
        return None if parent and parent.failure else parent

    def keep_for(self, tasks: Sequence[Task]) -> None:
        """End the forks of the modules that none of these tasks needs."""
        for module in self._loaded.keys() - set(map(_module_of, tasks)):
            self._loaded.pop(module)[1].close()
