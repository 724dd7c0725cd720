"""The measuring side of a comparison: two fresh processes take turns at one case.

This process holds only third-party imports. Both sides are its forks, so neither inherits a memory
layout that the other lacks. It serves the driver on the socket whose number is its argument.
"""

import contextlib
import ctypes
import gc
import math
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
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from harness import synthetic
from harness.fingerprint import fingerprint
from harness.timing import memory
from harness.workloads import cases, process

SLICE = 0.002  # seconds in a turn, unless one burst of calls takes longer
LONG_TURN = 0.005  # beyond this, one warm-up is enough and the order hardly matters
SLOW_CALL = 0.025  # beyond this, the calls that probe a case have warmed it up
SHORTEST_BLOCK, LONGEST_BLOCK = 0.1, 1.5  # seconds of turns
FEW_FAULTS = 800  # in a call: up to here, the heap is not being given back and taken again

_cases = cache(cases.timed)
_dying: list[int] = []  # process groups


class Stopped(Exception):
    """A side cannot go on, and its `trouble` says why."""


class Fork:
    """A side as its parent sees it. With its workers it is frozen, except while it answers."""

    def __init__(self, case: str, checkout: str, scratch: str, timeout: float) -> None:
        from harness.workloads.side import Side

        self.trouble: tuple[str, str] | None = None
        self.timeout = timeout
        self.link, theirs = Pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                Side(_cases()[case], checkout, scratch).serve(theirs)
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
def _pair(case: str, checkouts: Sequence[str], timeout: float) -> Iterator[list[Fork]]:
    """Base and head, forked in random order."""
    forks, cores = {}, os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for index in random.sample(range(2), 2):
                forks[index] = Fork(case, checkouts[index], f"{scratch}/{index}", timeout)
            yield [forks[0], forks[1]]
        finally:
            os.sched_setaffinity(0, cores)
            for fork in forks.values():
                fork.kill(cores)


def _together(forks: Sequence[Fork], method: str, *arguments: Any) -> list[Any]:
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


def block(
    case: str,
    checkouts: Sequence[str],
    timeout: float,
    outputs: Sequence[str],
    added: tuple[float, float] | None,
) -> dict[str, Any]:
    """Measure one pair of processes. With `outputs`, save theirs there and read their memory."""
    began = time.perf_counter()
    with _pair(case, checkouts, timeout) as forks:
        order = random.sample(forks, 2)
        try:
            burst = max(_together(order, "start", random.getrandbits(32)))
            parallel = any(_together(order, "parallel"))
            reap()
            if added:
                for fork, share in zip(forks, (0, added[parallel]), strict=True):
                    fork.ask("slow_down", share, parallel)
            calls, length = _warm_up(order, burst) if parallel else _even_out(order)
            # Who goes second finds the same data in the cache, so a sample has both orders.
            turns = max(math.ceil(burst / calls), 2 if length < LONG_TURN else 1)
            # Turns for as long as it took to get here: a balance of more blocks and better ones.
            seconds = min(max(time.perf_counter() - began, SHORTEST_BLOCK), LONGEST_BLOCK)
            found = _take_turns(forks, order, calls, turns, seconds, parallel)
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


def _even_out(forks: Sequence[Fork]) -> tuple[int, float]:
    """Warm up, with the same luck with the heap for both sides, and one core since cores differ."""
    faults, seconds = map(max, zip(*_together(forks, "faults"), strict=True))
    if faults > FEW_FAULTS:
        _together(forks, "level", random.getrandbits(32))
    core = psutil.Process(forks[0].pid).cpu_num()
    for pid in 0, *(fork.pid for fork in forks):
        os.sched_setaffinity(pid, {core})
    return (1, seconds) if seconds > SLOW_CALL else _warm_up(forks, 1)


def _warm_up(order: Sequence[Fork], unit: int) -> tuple[int, float]:
    """The calls in a turn, and its seconds. Both sides make the same calls, to stay in step."""
    calls = unit
    for _ in range(3):
        seconds = max(fork.ask("turn", calls).wall for fork in order)
        calls = unit * max(1, round(SLICE / seconds / unit))
        if seconds * unit > LONG_TURN:
            break
    return calls, calls * seconds


def _take_turns(
    forks: Sequence[Fork],
    order: Sequence[Fork],
    calls: int,
    turns: int,
    seconds: float,
    parallel: bool,
) -> dict[str, Any]:
    """A sample is so many `turns`, which make up a whole burst."""
    faults = [memory.tree_faults(fork.pid) for fork in forks]
    deadline = time.perf_counter() + seconds
    samples: list[list[float]] = []
    while not samples or time.perf_counter() < deadline:
        samples.append([0.0, 0.0])
        for _ in range(turns):
            order = order[::-1]
            taken = {fork: fork.ask("turn", calls) for fork in order}
            # One clock for both, or the side that waited would be charged for the machine's noise.
            by_wall = parallel or not all(turn.undisturbed for turn in taken.values())
            for index, turn in enumerate(taken[fork] for fork in forks):
                samples[-1][index] += (turn.wall if by_wall else turn.undisturbed) / turns
    ratio, typical = summarize(samples, parallel)
    return {
        "parallel": parallel,
        "ratio": ratio,
        "seconds": typical,
        "faults": [
            max(0, memory.tree_faults(fork.pid) - before) / (calls * turns * len(samples))
            for fork, before in zip(forks, faults, strict=True)
        ],
    }


def summarize(samples: Sequence[Sequence[float]], parallel: bool) -> tuple[float, list[float]]:
    """Head's time over base's, and the seconds a call of each."""
    sides, count = list(zip(*samples, strict=True)), len(samples)
    if parallel:
        # What is prefetched in one turn is used in the next, so none can be left out. These weights
        # fit a line to the running total, which makes little of the queue at either end.
        weights = [(index + 1) * (count - index) for index in range(count)]
        base, head = (statistics.fmean(side, weights) for side in sides)
        return head / base, [base, head]
    middle = sorted(head / base for base, head in samples)[count // 4 : count - count // 4]
    return statistics.geometric_mean(middle), [statistics.median(side) for side in sides]


def explain(case: str, checkouts: Sequence[str], timeout: float) -> dict[str, Any]:
    """Each side's seconds by function and by stage, as far as they can be had."""
    reap()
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
    with contextlib.suppress(Exception):  # what every fork would otherwise spend its time on
        import_module("torchvision.transforms.v2")
    for spec in synthetic.Session, synthetic.Sequence, synthetic.Screen, synthetic.Clip:
        fingerprint(spec)
    import_module("harness.workloads.side")
    _cases()
    gc.freeze()


def serve(driver: Connection) -> None:
    _preload()
    requests: dict[str, Any] = {
        "cases": lambda patterns: list(cases.timed(patterns)),
        "block": block,
        "explain": explain,
        "reap": reap,
    }
    with contextlib.suppress(EOFError), contextlib.ExitStack() as ending:
        ending.callback(reap)
        while True:
            name, arguments = driver.recv()
            driver.send(requests[name](*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
