"""The measuring side of a comparison: two fresh processes take turns at one case.

This process holds only third-party imports. Both sides are its forks, so neither inherits a memory
layout that the other lacks. It serves the driver on the socket whose number is its argument.
"""

import contextlib
import ctypes
import gc
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil

from harness.timing import memory
from harness.workloads import cases, process

SLICE = 0.005  # seconds in a turn, unless one burst of calls takes longer
LEAST_SECONDS = 0.05  # of turns in a block

_cases = cache(cases.timed)


class Stopped(Exception):
    """A side cannot go on. The arguments are "failed" or "skipped", and the reason."""


class Fork:
    """A side as its parent sees it. With its workers it is frozen, except while it answers."""

    def __init__(self, case: str, checkout: str, scratch: str, timeout: float) -> None:
        from harness.workloads.side import Side

        self.trouble: tuple[str, str] | None = None
        self._timeout = timeout
        self._link, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                Side(_cases()[case], checkout, tempfile.mkdtemp(dir=scratch)).serve(theirs)
            finally:
                os._exit(1)
        os.setpgid(self.pid, self.pid)
        theirs.close()

    def request(self, method: str, *arguments: Any) -> None:
        self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # `answer` says how it died
            self._link.send((method, arguments))
        os.killpg(self.pid, signal.SIGCONT)

    def answer(self) -> Any:
        try:
            if self._link.poll(max(0, self._deadline - time.monotonic())):
                outcome, value = self._link.recv()
            else:
                outcome, value = "failed", f"it hung: no answer in {self._timeout:g} s"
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

    def end(self) -> None:
        os.killpg(self.pid, signal.SIGKILL)
        self._link.close()
        with contextlib.suppress(ChildProcessError):
            while True:  # its workers too, which we adopt
                os.waitpid(-self.pid, 0)

    def _death(self) -> str:
        os.killpg(self.pid, signal.SIGKILL)
        ended: Any = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        if ended.si_code == os.CLD_EXITED:
            return f"its process exited with status {ended.si_status}"
        return f"its process crashed: {signal.strsignal(ended.si_status)}"


@contextlib.contextmanager
def _pair(case: str, checkouts: Sequence[str], timeout: float) -> Iterator[list[Fork]]:
    """Base and head, forked in random order."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        forks = {}
        for index in random.sample(range(2), 2):
            forks[index] = Fork(case, checkouts[index], scratch, timeout)
            stack.callback(forks[index].end)
        yield [forks[0], forks[1]]


def _together(forks: Sequence[Fork], method: str, *arguments: Any) -> list[Any]:
    """For work that is not timed."""
    for fork in forks:
        fork.request(method, *arguments)
    answers = []
    for fork in forks:
        with contextlib.suppress(Stopped):
            answers.append(fork.answer())
    if len(answers) < len(forks):
        raise Stopped
    return answers


def block(
    case: str,
    checkouts: Sequence[str],
    timeout: float,
    outputs: Sequence[str] | None,
    slowdown: float | None,
) -> dict[str, Any]:
    """Measure one pair of processes. With `outputs`, save theirs there and read their memory."""
    began = time.perf_counter()
    with _pair(case, checkouts, timeout) as forks:
        order = random.sample(forks, 2)
        try:
            burst = max(_together(order, "start", random.getrandbits(32)))
            times, parallel = zip(*_together(order, "first_turn"), strict=True)
            if slowdown is not None:
                for fork, share in zip(forks, (0, slowdown), strict=True):
                    fork.ask("slow_down", share)
            if not any(parallel):  # cores differ from moment to moment, so share one
                for fork in forks:
                    os.sched_setaffinity(fork.pid, {psutil.Process(order[0].pid).cpu_num()})
            calls = _warm_up(order, burst, max(times))
            seconds = max(LEAST_SECONDS, min(time.perf_counter() - began, 1.0))
            found = _take_turns(forks, order, calls, seconds, any(parallel))
            if outputs:
                found["memory"] = [fork.peak_memory() for fork in forks]
                for fork, file in zip(forks, outputs, strict=True):
                    fork.ask("save_output", file)
            return found
        except Stopped:
            for fork in forks:  # whether the other side works decides the verdict
                with contextlib.suppress(Stopped):
                    if not fork.trouble:
                        fork.ask("turn", 1)
            return {"trouble": [fork.trouble for fork in forks]}


def _warm_up(order: Sequence[Fork], burst: int, seconds: float) -> int:
    """The calls in a turn. Both sides make the same calls, so their queries stay in step."""
    calls = burst
    for _ in range(3):
        if seconds * burst > 4 * SLICE:
            break
        seconds = max(fork.ask("turn", calls) for fork in order)
        calls = burst * max(1, round(SLICE / seconds / burst))
        if calls == burst:
            break
    return calls


def _take_turns(
    forks: Sequence[Fork], order: Sequence[Fork], calls: int, seconds: float, parallel: bool
) -> dict[str, Any]:
    faults = [memory.tree_faults(fork.pid) for fork in forks]
    deadline = time.perf_counter() + seconds
    turns: list[list[float]] = []
    while not turns or time.perf_counter() < deadline:
        times = {fork: fork.ask("turn", calls) for fork in order}
        turns.append([times[fork] for fork in forks])
    sides = list(zip(*turns, strict=True))
    means = [statistics.fmean(side) for side in sides]
    return {
        "turns": turns,
        "calls": calls,
        "parallel": parallel,
        "overhead": seconds,  # TUNING
        # What workers prefetch in one turn is used in the next, so there only the total counts.
        "ratio": means[1] / means[0]
        if parallel
        else statistics.median_low(h / b for b, h in turns) ** 0.5
        * statistics.median_high(h / b for b, h in turns) ** 0.5,
        "seconds": means if parallel else [statistics.median(side) for side in sides],
        "faults": [
            max(0, memory.tree_faults(fork.pid) - before) / (calls * len(turns))
            for fork, before in zip(forks, faults, strict=True)
        ],
    }


def explain(case: str, checkouts: Sequence[str], timeout: float) -> dict[str, Any]:
    """Each side's seconds by function and by stage, as far as they can be had."""
    found: dict[str, Any] = {}
    seed = random.getrandbits(32)
    with _pair(case, checkouts, timeout) as forks, contextlib.suppress(Stopped):
        found["functions"] = [fork.ask("functions", seed) for fork in forks]
        found["stages"] = [fork.ask("stages") for fork in forks]
    return found


def _preload() -> None:
    process.preload()
    # Unwind when the driver dies, and adopt the workers of a side that dies, to end them all.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    import_module("harness.workloads.side")
    _cases()
    gc.freeze()


def serve(driver: Connection) -> None:
    _preload()
    requests: dict[str, Any] = {
        "cases": lambda patterns: list(cases.timed(patterns)),
        "block": block,
        "explain": explain,
    }
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = driver.recv()
            driver.send(requests[name](*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
