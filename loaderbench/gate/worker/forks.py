"""Forks, which each run one case on one side."""

import contextlib
import os
import random
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from multiprocessing import current_process, reduction
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Concatenate, ParamSpec

from loaderbench import process
from loaderbench.gate.sides.read_only import SHARED_MEMORY
from loaderbench.gate.worker import messages, pythons
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.messages import Call, Reply, Task
from loaderbench.gate.worker.processes import ChildProcess, Stopped

Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate[OpenCase, Arguments], Reply]


class Fork(ChildProcess):
    """A process that runs one task. It is forked from `parent`, or with none from the worker."""

    def __init__(self, task: Task, scratch: Path, parent: ChildProcess | None) -> None:
        self.scratch = scratch
        connection, theirs = Pipe()
        with theirs:
            if parent:
                parent.send(call := Call(_fork_for_the_worker, (task, scratch)))
                with contextlib.suppress(OSError):
                    reduction.send_handle(parent.connection, theirs.fileno(), parent.pid)
                pid = parent.receive(call)
            else:
                pid = _fork(None, task, scratch, theirs)
        super().__init__(pid, connection, task.timeout, parent)

    def call(
        self, method: Method[Arguments, Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Reply:
        """Run a function on the fork's open case, and return its result or raise `Stopped`."""
        self.send(call := Call(method, args, kwargs))
        return self.receive(call)


def _fork_for_the_worker(loaded: OpenCase | None, task: Task, scratch: Path) -> int:
    """Fork this process, with the connection that the worker sends next. Return the pid."""
    with Connection(reduction.recv_handle(messages.caller)) as connection:
        return _fork(loaded, task, scratch, connection)


def _fork(loaded: OpenCase | None, task: Task, scratch: Path, connection: Connection) -> int:
    """Fork a process that serves the task on this connection, and return its pid.

    If this process has `loaded` the case's module on its side, the fork goes on from there.
    """
    pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            process.die_with_parent()
            vars(current_process())["_config"]["semprefix"] = f"/{_semaphores_of(os.getpid())}"
            with contextlib.suppress(OSError):  # if memory runs out, the kernel ends a case first
                Path("/proc/self/oom_score_adj").write_text("1000")
            case = loaded.continued(task, scratch) if loaded else OpenCase(task, scratch)
            messages.serve(connection, case, on_error=case.failure_of)
        finally:
            os._exit(1)
    os.setpgid(pid, pid)
    return pid


def _semaphores_of(pid: int) -> str:
    """Return how the names of a fork's semaphores begin.

    The process that multiprocessing starts to remove them is killed with the fork, so we do that.
    """
    return f"loaderbench-{pid}"


@contextlib.contextmanager
def forked(tasks: Sequence[Task], loaded: Sequence[Fork | None] = ()) -> Iterator[list[Fork]]:
    """Yield a fork for each task, and kill them after the block. They are made in random order.

    `loaded` may give for each task a fork that has imported its module, to be its parent.
    """
    plain = pythons.parents_of(tasks)
    parents = [one or other for one, other in zip_longest(loaded, plain)]
    forks = {}
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as scratch:
        try:
            for index in random.sample(range(len(tasks)), len(tasks)):
                forks[index] = Fork(tasks[index], Path(scratch, str(index)), parents[index])
            yield [forks[index] for index in sorted(forks)]
        finally:
            for fork in forks.values():
                fork.kill()
                for left in SHARED_MEMORY.glob(f"sem.{_semaphores_of(fork.pid)}-*"):
                    left.unlink(missing_ok=True)


def answers(
    forks: Sequence[Fork],
    method: Method[Arguments, Reply],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> dict[Fork, Reply]:
    """Run a function at once in all forks that still work, and return the replies that come.

    Each fork is frozen as it answers, or it would prefetch.
    """
    call, replies = Call(method, args, kwargs), {}
    working = [fork for fork in forks if not fork.failure]
    for fork in working:
        fork.send(call)
    ready = wait([fork.connection for fork in working], forks[0].timeout if working else 0)
    for fork in sorted(working, key=lambda fork: fork.connection not in ready):
        with contextlib.suppress(Stopped):
            replies[fork] = fork.receive(call)
    return replies


def together(
    forks: Sequence[Fork],
    method: Method[Arguments, Reply],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> list[Reply]:
    """Run a function in all forks at once, and return their replies. Any failure stops it."""
    if len(replies := answers(forks, method, *args, **kwargs)) < len(forks):
        raise Stopped
    return [replies[fork] for fork in forks]
