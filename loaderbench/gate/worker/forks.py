"""Forks that each run one case, and are frozen with their workers except while they answer."""

import contextlib
import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from harness import process
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.messages import Call, Failure, Reply, Task, serve

Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate[OpenCase, Arguments], Reply]

_dying: list[int] = []  # process groups


class Stopped(Exception):
    """A fork cannot go on, and its `failure` says why."""


class Fork:
    def __init__(self, task: Task, scratch: Path) -> None:
        self.failure: Failure | None = None
        self.timeout, self.scratch = task.timeout, scratch
        self._hung = Failure("failed", f"it hung: no answer in {self.timeout:g} s", hung=True)
        self.connection, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                process.die_with_parent()
                case = OpenCase(task, scratch)
                serve(theirs, case, on_error=case.failure_of)
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        theirs.close()

    def call(
        self, method: Method[Arguments, Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Reply:
        self.send(call := Call(method, args, kwargs))
        return self.receive(call)

    def send(self, call: Call[Any], steps: int = 1) -> None:
        self.deadline = time.monotonic() + steps * self.timeout
        with contextlib.suppress(OSError):  # `receive` says how it died
            self.connection.send(call)
        os.killpg(self.pid, signal.SIGCONT)

    def receive(self, _: Call[Reply]) -> Reply:
        reply: Any = self._hung
        try:
            if self.connection.poll(max(0, self.deadline - time.monotonic())):
                reply = self.connection.recv()
        except (EOFError, OSError):
            reply = self._death()
        os.killpg(self.pid, signal.SIGSTOP)
        if isinstance(reply, Failure):
            self.failure = reply
            raise Stopped
        return reply

    def kill(self) -> None:
        """It takes a while to die, which it can do on any core while the next pair starts."""
        with contextlib.suppress(OSError, AttributeError):
            os.sched_setaffinity(self.pid, os.sched_getaffinity(0))
        os.killpg(self.pid, signal.SIGKILL)
        self.connection.close()
        _dying.append(self.pid)

    def _death(self) -> Failure:
        os.killpg(self.pid, signal.SIGKILL)
        ended: Any = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        if ended.si_code == os.CLD_EXITED:
            return Failure("failed", f"its process exited with status {ended.si_status}")
        if ended.si_status == signal.SIGALRM:
            return self._hung
        return Failure("failed", f"its process crashed: {signal.strsignal(ended.si_status)}")


def reap() -> None:
    while _dying:
        with contextlib.suppress(ChildProcessError):
            while True:  # its workers too, which we adopt
                os.waitpid(-_dying[-1], 0)
        _dying.pop()


@cache
def preload(packages: tuple[str, ...]) -> None:
    """Import what every fork needs. It takes seconds, so it waits until there is a case to run."""
    process.preload(packages)
    process.die_with_parent(signal.SIGTERM)  # to unwind
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    if "torchvision" in sys.modules:  # what every fork would otherwise spend its time on
        with contextlib.suppress(Exception):
            import_module("torchvision.transforms.v2")
    gc.freeze()


@contextlib.contextmanager
def forked(tasks: Sequence[Task], preloading: bool = True) -> Iterator[list[Fork]]:
    """A fork for each task, made in random order."""
    if preloading:
        preload(tasks[0].suite.preloaded)
    forks = {}
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as scratch:
        try:
            for index in random.sample(range(len(tasks)), len(tasks)):
                forks[index] = Fork(tasks[index], Path(scratch, str(index)))
            yield [forks[index] for index in sorted(forks)]
        finally:
            for fork in forks.values():
                fork.kill()


def answers(
    forks: Sequence[Fork],
    method: Method[Arguments, Reply],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> dict[Fork, Reply]:
    """Of those that still work, at once. Each is frozen as it answers, or it would prefetch."""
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
    """Like `answers`, where every fork must give one."""
    if len(replies := answers(forks, method, *args, **kwargs)) < len(forks):
        raise Stopped
    return [replies[fork] for fork in forks]
