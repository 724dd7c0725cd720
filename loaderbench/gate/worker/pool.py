"""Running several cases at once, each in a fork of a process that has imported its module.

The command says what is to run next, so the pool has no queue of its own. It only keeps the forks
from filling the memory together.
"""

import gc
import os
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any, NamedTuple

from loaderbench import clock
from loaderbench.counts import is_alone
from loaderbench.gate import observer
from loaderbench.gate.worker import pythons
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import Fork, forked
from loaderbench.gate.worker.messages import Call, Failure, Reply, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.memory import available_memory

STEPS = 10  # times a step's time-out, for all steps of a case. Each has its own alarm too
MOST_PARENTS = 12  # that are kept. Each holds its module's data, and an open file in later forks
POLL_SECONDS = 0.05  # between two readings of the free memory. A case can take 250 MB in that time
_OWN_FILES = {"inputs", observer.FOLDER}  # in a scratch folder, which no import has written


class NoRoom(Exception):
    """Two processes that must be alive together do not fit in memory."""


class Finished(NamedTuple):
    """How a job has ended."""

    number: int
    reply: Any  # or its Failure. It is None if the job gave way to another, and must run alone
    fired: list[int]  # the probes, which are known even if its process was killed


@dataclass
class _Job:
    number: int
    task: Task
    call: Call[Any]
    generation: int = 0  # of the suite's data, when it began
    is_a_repeat: bool = False
    ending: ExitStack = field(default_factory=ExitStack)  # which ends its fork


@dataclass
class _Parent:
    """A process that imports a module once for all its cases."""

    task: Task
    ending: ExitStack
    fork: Fork
    is_loading: bool = True
    is_usable: bool = False
    waiting: list[_Job] = field(default_factory=list)


_running: dict[Fork, _Job] = {}
_parents: OrderedDict[object, _Parent] = OrderedDict()  # the one used last comes last
_finished: deque[Finished] = deque()
_reserve = 0  # bytes that must stay free


def begin(reserve: int) -> None:
    """Start afresh. From now on, jobs run side by side only while `reserve` bytes stay free."""
    global _reserve
    clear()
    _reserve = reserve


def clear() -> None:
    """End all jobs, parents and Pythons."""
    while _running:
        _running.popitem()[1].ending.close()
    while _parents:
        _parents.popitem()[1].ending.close()
    _finished.clear()
    pythons.end_all()


def start(number: int, task: Task, call: Call[Any], loading: Call[Any] | None) -> None:
    """Start a job. With `loading`, it is a fork of a parent that has made that call."""
    job = _Job(number, task, call)
    prepare([task])
    parent = _parent_for(task, loading) if loading else None
    if parent and parent.is_loading:
        parent.waiting.append(job)
    else:
        _launch(job, parent)


def wait() -> Finished:
    """Wait until one of the jobs has ended."""
    while not _finished:
        _poll()
    return _finished.popleft()


def each(
    tasks: Sequence[Task], calls: Call[Any] | Sequence[Call[Any]], loading: Call[Any] | None = None
) -> list[Any]:
    """Run a job for each task, beside any that are under way, and return each reply or Failure."""
    jobs = [
        (-1 - at, task, calls if isinstance(calls, Call) else calls[at])
        for at, task in enumerate(tasks)
    ]
    replies: dict[int, Any] = {}

    def collect(numbers: Sequence[int]) -> None:
        while not {one.number for one in _finished}.issuperset(numbers):
            _poll()
        for one in [one for one in _finished if one.number in numbers]:
            _finished.remove(one)
            replies[one.number] = one.reply

    if available_memory() > _reserve:
        for job in jobs:
            start(*job, loading)
        collect([number for number, _, _ in jobs])
    for job in jobs:
        while replies.get(job[0]) is None:
            while _running:
                _poll()
            start(*job, loading)
            collect([job[0]])
    return [replies[number] for number, _, _ in jobs]


def with_room(forks: Sequence[Fork], call: Call[Reply]) -> list[Reply]:
    """Make a call in these forks at once, and raise NoRoom if the memory runs low meanwhile."""
    for fork in forks:
        fork.send(call)
    replies, waiting = {}, list(forks)
    while waiting:
        ready = connection.wait([fork.connection for fork in waiting], POLL_SECONDS)
        for fork in [
            one for one in waiting if one.connection in ready or clock.monotonic() > one.deadline
        ]:
            waiting.remove(fork)
            with suppress(Stopped):
                replies[fork] = fork.receive(call)
        if not ready and available_memory() < _reserve:
            raise NoRoom
    if len(replies) < len(forks):
        raise Stopped
    return [replies[fork] for fork in forks]


def loaded(tasks: Sequence[Task], loading: Call[Any] | None) -> list[Fork | None]:
    """Return for each task a parent that has made the call `loading`, if it can have one."""
    parents = [_parent_for(task, loading) for task in tasks] if loading else []
    while any(parent.is_loading for parent in parents):
        _poll()
    return [_usable(parent) for parent in parents]


def prepare(tasks: Sequence[Task]) -> None:
    """Start the tasks' Pythons and do their imports, and end the parents that other ones have."""
    _drop([key for key, one in _parents.items() if one.task.python != tasks[0].python])
    pythons.parents_of(tasks)


def _parent_for(task: Task, loading: Call[Any]) -> _Parent:
    """Return the parent for a task, and start it if there is none."""
    case, side = task.case, task.side
    key = (
        *(case.module, case.variant, side.folder, side.upgrades, bool(side.environment)),
        *(task.probes, task.records, task.is_small, task.is_kept, task.round, task.python),
    )
    if key not in _parents:
        _drop(_idle_parents()[: max(0, len(_parents) + 1 - MOST_PARENTS)])
        [fork] = (ending := ExitStack()).enter_context(forked([task]))
        _parents[key] = _Parent(task, ending, fork)
        fork.send(Call(_load, (loading,)), STEPS)
    _parents.move_to_end(key)
    return _parents[key]


def _load(case: OpenCase, loading: Call[Any]) -> bool:
    """Import the case's module, and tell whether forks of this process are as good as new ones.

    They are not if the import left a file open, started a thread or a process, or wrote a file.
    """

    def files_and_threads() -> tuple[int, int]:
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    case.observe()
    before = files_and_threads()
    loading.function(case, *loading.args)
    case.end_steps()
    gc.freeze()  # or the first collection in each fork copies every page
    written = set(os.listdir(case.scratch)) - _OWN_FILES
    return files_and_threads() == before and is_alone() and not written


def _usable(parent: _Parent | None) -> Fork | None:
    return parent.fork if parent and parent.is_usable and not parent.fork.failure else None


def _idle_parents() -> list[object]:
    """Return the keys of the parents that no job needs now, the longest unused first."""
    busy = {fork.parent for fork in _running}
    return [key for key, one in _parents.items() if not (one.is_loading or one.fork in busy)]


def _drop(keys: Sequence[object]) -> None:
    reap()
    for key in keys:
        _parents.pop(key).ending.close()


def _launch(job: _Job, parent: _Parent | None) -> None:
    try:
        [fork] = job.ending.enter_context(forked([job.task], [_usable(parent)]))
    except Stopped:  # its parent was killed
        [fork] = job.ending.enter_context(forked([job.task]))
    job.generation = job.task.suite.generation()
    _running[fork] = job
    fork.send(job.call, STEPS)


def _poll() -> None:
    """Wait briefly, and deal with each process that has answered or hung, and with low memory."""
    reap()
    loading = {one.fork: one for one in _parents.values() if one.is_loading}
    ready = connection.wait([fork.connection for fork in (*_running, *loading)], POLL_SECONDS)
    for fork in [*_running, *loading]:
        if fork.connection in ready or clock.monotonic() > fork.deadline:
            if fork in loading:
                _end_loading(loading[fork])
            else:
                _end_job(fork)
    if not ready and _running and available_memory() < _reserve:
        _drop(_idle_parents())
        if len(_running) > 1 and available_memory() < _reserve:
            _, youngest = _running.popitem()
            youngest.ending.close()
            _finished.append(Finished(youngest.number, None, []))


def _end_loading(parent: _Parent) -> None:
    parent.is_loading = False
    with suppress(Stopped):  # each case then meets the same fault, and reports it
        parent.is_usable = parent.fork.receive(Call(_load))
    if not parent.is_usable:
        parent.ending.close()
    while parent.waiting:
        _launch(parent.waiting.pop(0), parent)


def _end_job(fork: Fork) -> None:
    job = _running.pop(fork)
    with job.ending:
        try:
            reply = fork.receive(job.call)
        except Stopped:
            reply = fork.failure
        fired = observer.fired(str(fork.scratch / observer.FOLDER))
    if job.task.suite.generation() != job.generation and not job.is_a_repeat:
        job.is_a_repeat = True  # generating data takes memory too
        return _launch(job, None)
    was_killed = isinstance(reply, Failure) and reply.cause == "chance"
    _finished.append(Finished(job.number, None if was_killed and _running else reply, fired))
