"""Forks that each run one case, and are frozen with their workers except while they answer."""

import contextlib
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from harness.system import tree_pss
from loaderbench.runner.case import RunningCase
from loaderbench.runner.messages import Call, Failure, Reply, Task, serve

Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate[RunningCase, Arguments], Reply]

_dying: list[int] = []  # process groups


class Stopped(Exception):
    """A fork cannot go on, and its `failure` says why."""


class Fork:
    def __init__(self, task: Task, checkout: str, scratch: str) -> None:
        self.failure: Failure | None = None
        self.timeout = task.timeout
        self.connection, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                serve(theirs, RunningCase(task, checkout, scratch))
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        theirs.close()

    def call(
        self, method: Method[Arguments, Reply], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Reply:
        self.send(call := Call(method, args, kwargs))
        return self.receive(call)

    def send(self, call: Call[Any]) -> None:
        self._deadline = time.monotonic() + self.timeout
        with contextlib.suppress(OSError):  # `receive` says how it died
            self.connection.send(call)
        os.killpg(self.pid, signal.SIGCONT)

    def receive(self, _: Call[Reply]) -> Reply:
        reply: Any = Failure("failed", f"it hung: no answer in {self.timeout:g} s")
        try:
            if self.connection.poll(max(0, self._deadline - time.monotonic())):
                reply = self.connection.recv()
        except (EOFError, OSError):
            reply = Failure("failed", self._death())
        os.killpg(self.pid, signal.SIGSTOP)
        if isinstance(reply, Failure):
            self.failure = reply
            raise Stopped
        return reply

    def peak_memory(self) -> int:
        """The PSS of the fork and its workers, plus what the fork itself has held and let go."""
        status = Path(f"/proc/{self.pid}/status").read_text().split()
        peak, now = (int(status[status.index(key) + 1]) for key in ("VmHWM:", "VmRSS:"))
        return tree_pss(self.pid) + 1024 * (peak - now)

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
        return f"its process crashed: {signal.strsignal(ended.si_status)}"


def reap() -> None:
    while _dying:
        with contextlib.suppress(ChildProcessError):
            while True:  # its workers too, which we adopt
                os.waitpid(-_dying[-1], 0)
        _dying.pop()


@contextlib.contextmanager
def forked(task: Task, checkouts: Sequence[str]) -> Iterator[list[Fork]]:
    """A fork for each checkout, made in random order."""
    forks = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for index in random.sample(range(len(checkouts)), len(checkouts)):
                forks[index] = Fork(task, checkouts[index], f"{scratch}/{index}")
            yield [forks[index] for index in sorted(forks)]
        finally:
            for fork in forks.values():
                fork.kill()


def together(
    forks: Sequence[Fork],
    method: Method[Arguments, Reply],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> list[Reply]:
    """For work that is not timed. Each is frozen as it answers, or it would prefetch."""
    call, replies = Call(method, args, kwargs), {}
    for fork in forks:
        fork.send(call)
    ready = wait([fork.connection for fork in forks], forks[0].timeout)
    for fork in sorted(forks, key=lambda fork: fork.connection not in ready):
        with contextlib.suppress(Stopped):
            replies[fork] = fork.receive(call)
    if len(replies) < len(forks):
        raise Stopped
    return [replies[fork] for fork in forks]
