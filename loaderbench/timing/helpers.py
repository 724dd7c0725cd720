"""Following a thread that waits into the thread or process that it waits for.

Another thread's stack is read directly. A child process has to publish its own, in a small file.
`loaderbench run` arranges that for the children that `multiprocessing` starts.
"""

import json
import multiprocessing
import os
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from loaderbench import clock
from loaderbench.timing.stacks import Frame, Stack, stack_of

_PAUSE = 0.05  # seconds between two samples of a child process, about its parent's pace
_POOL_DEPTH = 5  # outermost frames of a thread, among which a pool's own loop lies
_WAITING = "threading", "queue", "selectors", "concurrent", "multiprocessing"
_POOLS = "concurrent.futures", "multiprocessing.pool"
_choose = random.Random().choice

folder: Path | None = None  # where child processes publish their stacks


class Helper(NamedTuple):
    """A thread or a process that works for a waiting thread."""

    stack: Stack
    thread: int | None  # the system's id, if it is in this process


def helper_of(waiter: Stack) -> Helper | None:
    """Pick at random one of the helpers that a thread with this stack waits for, if any."""
    if not _waits(waiter):
        return None
    waiting = list(takewhile(lambda frame: frame.package in _WAITING, reversed(waiter)))
    call = waiting[-1]  # that the thread's own code made
    found = []
    if call.module.startswith(_POOLS):
        found = [one for one in _threads() if _is_in_a_pool(one.stack)]
    elif call.module == "threading" and call.function.endswith("join"):
        found = _threads()
    elif call.package != "multiprocessing":
        found = [one for one in _threads() if _hands_over(one.stack)]
    if not found and call.package in ("concurrent", "multiprocessing"):
        found = _processes()
    return _choose(found) if found else None


def _waits(stack: Stack) -> bool:
    """Return whether a thread waits for a helper or for work.

    A wait for a DataLoader's workers does not count, since they have their own samplers.
    """
    if not stack or stack[-1].package not in _WAITING:
        return False
    caller = next((frame for frame in reversed(stack) if frame.package not in _WAITING), stack[0])
    return not caller.module.startswith(("torch.utils.data.dataloader", "loaderbench.loaders"))


def _is_in_a_pool(stack: Stack) -> bool:
    return any(frame.module.startswith(_POOLS) for frame in stack[:_POOL_DEPTH])


def _hands_over(stack: Stack) -> bool:
    """Return whether the user's code on this stack may wake another thread."""
    return any(frame.hands_over and not (frame.is_standard or frame.is_ours) for frame in stack)


def _threads() -> list[Helper]:
    """List the threads of this process that are at work, without our own."""
    others = (thread for thread in threading.enumerate() if thread.name != clock.OUR_THREADS)
    found = [Helper(stack_of(thread.ident or 0), clock.native_id(thread)) for thread in others]
    return [one for one in found if one.stack and not _waits(one.stack)]


def _processes() -> list[Helper]:
    """List the child processes that are at work, by the stacks that they have published."""
    found = []
    for file in folder.glob(f"{os.getpid()}-*.stack") if folder else ():
        with suppress(OSError, ValueError):  # it is being written
            try:
                os.kill(int(file.stem.partition("-")[2]), 0)
            except ProcessLookupError:
                file.unlink()
            if frames := json.loads(file.read_bytes().partition(b"\n")[0]):
                found.append(Helper(tuple(Frame(*frame) for frame in frames), None))
    return found


def publish(is_wanted: Callable[[], bool]) -> None:
    """Keep this process's stack where its parent reads it, while `is_wanted`.

    It blocks, so call it on a thread of its own.
    """
    shown: Stack = ()
    while folder and is_wanted():
        clock.sleep(_PAUSE)
        stack = stack_of(threading.main_thread().ident or 0)
        # What lies outside the process's start is the parent's, which a fork has too.
        own = list(takewhile(lambda frame: not _starts_a_process(frame), reversed(stack)))
        if any(frame.function == "_worker_loop" for frame in own):
            return
        if (parent := multiprocessing.parent_process()) is None or len(own) == len(stack):
            continue
        stack = () if _waits(stack) else tuple(reversed(own))
        if stack != shown:
            shown, file = stack, folder / f"{parent.pid}-{os.getpid()}.stack"
            with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as out:
                out.write(json.dumps(stack).encode() + b"\n")


def _starts_a_process(frame: Frame) -> bool:
    return frame.module == "multiprocessing.process" and frame.function.endswith("_bootstrap")
