"""Pairs of forks that are frozen, with their workers, except while they answer."""

import contextlib
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from harness.timing import memory
from harness.workloads.operation import Operation

Build = Callable[[], Operation]

_dying: list[int] = []  # process groups


class Stopped(Exception):
    """A side cannot go on, and its `trouble` says why."""


class Fork:
    """A side as its parent sees it."""

    def __init__(self, build: Build, checkout: str, scratch: str, timeout: float) -> None:
        from harness.workloads.side import Side

        self.trouble: tuple[str, str] | None = None
        self.timeout = timeout
        self.link, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                Side(build, checkout, scratch).serve(theirs)
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        theirs.close()

    def request(self, method: str, *arguments: Any) -> None:
        self._deadline = time.monotonic() + self.timeout
        with contextlib.suppress(OSError):  # `answer` says how it died
            self.link.send((method, arguments))
        os.killpg(self.pid, signal.SIGCONT)

    def answer(self) -> Any:
        try:
            if self.link.poll(max(0, self._deadline - time.monotonic())):
                outcome, value = self.link.recv()
            else:
                outcome, value = "failed", f"it hung: no answer in {self.timeout:g} s"
        except (EOFError, OSError):
            outcome, value = "failed", self._death()
        os.killpg(self.pid, signal.SIGSTOP)
        if outcome != "ok":
            self.trouble = outcome, value
            raise Stopped
        return value

    def ask(self, method: str, *arguments: Any) -> Any:
        self.request(method, *arguments)
        return self.answer()

    def peak_memory(self) -> int:
        """The PSS of the side and its workers, plus what the side itself has held and let go."""
        status = Path(f"/proc/{self.pid}/status").read_text().split()
        peak, now = (int(status[status.index(key) + 1]) for key in ("VmHWM:", "VmRSS:"))
        return memory.tree_pss(self.pid) + 1024 * (peak - now)

    def kill(self, cores: set[int]) -> None:
        """It takes a while to die, which it can do on any core while the next pair starts."""
        with contextlib.suppress(OSError):
            os.sched_setaffinity(self.pid, cores)
        os.killpg(self.pid, signal.SIGKILL)
        self.link.close()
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
def pair(build: Build, checkouts: Sequence[str], timeout: float) -> Iterator[list[Fork]]:
    """Base and head, forked in random order."""
    forks, cores = {}, os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for index in random.sample(range(2), 2):
                forks[index] = Fork(build, checkouts[index], f"{scratch}/{index}", timeout)
            yield [forks[0], forks[1]]
        finally:
            os.sched_setaffinity(0, cores)
            for fork in forks.values():
                fork.kill(cores)


def together(forks: Sequence[Fork], method: str, *arguments: Any) -> list[Any]:
    """For work that is not timed. Each is frozen as it answers, or it would prefetch."""
    for fork in forks:
        fork.request(method, *arguments)
    ready = wait([fork.link for fork in forks], forks[0].timeout)
    answers = []
    for fork in sorted(forks, key=lambda fork: fork.link not in ready):
        with contextlib.suppress(Stopped):
            answers.append(fork.answer())
    if len(answers) < len(forks):
        raise Stopped
    return answers
