"""The worker's child processes. Each is frozen, with its own children, except while it answers."""

import contextlib
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from loaderbench import clock
from loaderbench.gate.worker import messages
from loaderbench.gate.worker.messages import Call, Failure, Reply

_dying: list["ChildProcess"] = []


class Stopped(Exception):
    """A process cannot go on, and its `failure` says why."""


class ChildProcess:
    """A process that answers calls, and leads a process group of its own.

    With no `parent`, it is a child of the worker itself.
    """

    def __init__(
        self, pid: int, connection: Connection, timeout: float, parent: "ChildProcess | None" = None
    ) -> None:
        self.pid, self.connection, self.timeout, self.parent = pid, connection, timeout, parent
        self.failure: Failure | None = None
        self._hung = Failure("failed", f"it hung: no answer in {timeout:g} s", cause="hung")

    def ask(self, function: Callable[..., Reply], *args: Any) -> Reply:
        """Run a function in the process, and return its result or raise `Stopped`."""
        self.send(call := Call(function, args))
        return self.receive(call)

    def send(self, call: Call[Any], steps: int = 1) -> None:
        """Send a call and wake the process. It has `steps` times its time-out to answer."""
        self.deadline = clock.monotonic() + steps * self.timeout
        with contextlib.suppress(OSError):  # `receive` says how it died
            self.connection.send(call)
        self._signal(signal.SIGCONT)

    def receive(self, _: Call[Reply]) -> Reply:
        """Wait for the reply and freeze the process. Raise `Stopped` if it failed, hung or died."""
        reply: Any = self._hung
        try:
            if self.connection.poll(max(0, self.deadline - clock.monotonic())):
                reply = messages.received(self.connection)
        except (EOFError, OSError):
            reply = self._death()
        self._signal(signal.SIGSTOP)
        if isinstance(reply, Failure):
            self.failure = reply
            raise Stopped
        return reply

    def kill(self) -> None:
        """Kill the process and its children, without waiting: `reap` does that.

        Dying takes a while, which it may do on any core while the next pair starts.
        """
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, os.sched_getaffinity(0))
        self._signal(signal.SIGKILL)
        self.connection.close()
        _dying.append(self)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def _death(self) -> Failure:
        """Find out how the process ended, once its connection has broken."""
        self._signal(signal.SIGKILL)
        try:
            kind, status = (
                self.parent.ask(_end_of, self.pid) if self.parent else _end_of(None, self.pid)
            )
        except Stopped:
            return Failure("failed", "its process was killed", cause="chance")
        if kind == os.CLD_EXITED:
            return Failure("failed", f"its process exited with status {status}")
        if status == signal.SIGALRM:
            return self._hung
        reason = f"its process crashed: {signal.strsignal(status)}"
        return Failure("failed", reason, cause="chance" if status == signal.SIGKILL else "")


def _end_of(_: object, child: int) -> tuple[int, int]:
    """Wait until a child has ended, and return how, with its exit status or signal."""
    ended: Any = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    return ended.si_code, ended.si_status


def _wait_for(_: object, group: int) -> None:
    """Wait until all children in this process group have ended."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


def reap() -> None:
    """Wait until all that were killed are gone. A parent comes before its children."""
    while _dying:
        process = _dying.pop()
        if process.parent and not process.parent.connection.closed:
            with contextlib.suppress(Stopped):
                process.parent.ask(_wait_for, process.pid)
        _wait_for(None, process.pid)  # the worker adopts whatever has lost its parent
