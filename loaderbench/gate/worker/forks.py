"""Forks that each run one case, and are frozen with their workers except while they answer."""

import contextlib
import ctypes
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
from typing import Any, Concatenate, ParamSpec

from harness import process
from loaderbench.gate.worker.case import RunningCase, read_trace
from loaderbench.gate.worker.messages import HUNG, Call, Failure, Reply, Task, serve

Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate[RunningCase, Arguments], Reply]

_dying: list[int] = []  # process groups


class Stopped(Exception):
    """A fork cannot go on, and its `failure` says why."""


class Fork:
    def __init__(self, task: Task, checkout: str, scratch: str) -> None:
        self.failure: Failure | None = None
        self.timeout, self.trace = task.timeout, partial(read_trace, scratch)
        self._hung = f"{HUNG}: no answer in {self.timeout:g} s"
        self.connection, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                case = RunningCase(task, checkout, scratch)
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
        reply: Any = Failure("failed", self._hung)
        try:
            if self.connection.poll(max(0, self.deadline - time.monotonic())):
                reply = self.connection.recv()
        except (EOFError, OSError):
            reply = Failure("failed", self._death())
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

    def _death(self) -> str:
        os.killpg(self.pid, signal.SIGKILL)
        ended: Any = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        if ended.si_code == os.CLD_EXITED:
            return f"its process exited with status {ended.si_status}"
        if ended.si_status == signal.SIGALRM:
            return self._hung
        return f"its process crashed: {signal.strsignal(ended.si_status)}"


def reap() -> None:
    while _dying:
        with contextlib.suppress(ChildProcessError):
            while True:  # its workers too, which we adopt
                os.waitpid(-_dying[-1], 0)
        _dying.pop()


@cache
def preload() -> None:
    """Import what every fork needs. It takes seconds, so it waits until there is a case to run."""
    process.preload()
    process.die_with_parent(signal.SIGTERM)  # to unwind
    if sys.platform == "linux":  # adopt the workers of a fork that dies, to end them all
        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    with contextlib.suppress(Exception):  # what every fork would otherwise spend its time on
        import_module("torchvision.transforms.v2")
    gc.freeze()


@contextlib.contextmanager
def forked(jobs: Sequence[tuple[Task, str]]) -> Iterator[list[Fork]]:
    """A fork for each task and checkout, made in random order."""
    preload()
    forks = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for index in random.sample(range(len(jobs)), len(jobs)):
                forks[index] = Fork(*jobs[index], f"{scratch}/{index}")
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
