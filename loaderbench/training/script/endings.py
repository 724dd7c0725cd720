"""Hearing of a signal that would end the process, without the script noticing.

A handler of Python's would not do. It runs only once the main thread is back from compiled code,
which a rank that waits for another never is. And a framework such as Lightning would find it, and
call it from its own. faulthandler's is installed below `signal.getsignal`, and writes to a pipe at
once. A handler that the script installs simply takes its place.
"""

import faulthandler
import os
import select
import signal
import threading
from contextlib import suppress

SIGNALS = signal.SIGTERM, signal.SIGHUP

_pipes: dict[int, int] = {}  # the end that is read, for each signal
_forking = threading.local()


def listen() -> None:
    """Start to catch SIGTERM and SIGHUP, unless the script handles or ignores them."""
    for number in SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL and number not in _pipes:
            _pipes[number], writing = os.pipe()
            os.set_blocking(writing, False)
            faulthandler.register(number, writing, all_threads=True)


def heard(seconds: float) -> int | None:
    """Wait up to `seconds` for a signal that is caught. Return its number, or None."""
    poll, numbers = select.poll(), {pipe: number for number, pipe in list(_pipes.items())}
    for pipe in numbers:
        poll.register(pipe, select.POLLIN)
    return next((numbers[pipe] for pipe, _ in poll.poll(1000 * seconds)), None)


def stop_listening() -> None:
    """Let the signals end the process again."""
    for number in list(_pipes):
        if signal.getsignal(number) == signal.SIG_DFL:  # or this would undo the script's handler
            faulthandler.unregister(number)


def act(number: int) -> None:
    """Let a signal that was heard do what it would have done."""
    stop_listening()
    os.kill(os.getpid(), number)


def _before_fork() -> None:
    """Block the signals, or one that a new child gets would be taken for its parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _pipes)


def _after_fork() -> None:
    """Unblock the signals that were blocked for the fork."""
    with suppress(AttributeError):
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Make a forked child stop listening, since the pipes are its parent's."""
    stop_listening()
    _pipes.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
