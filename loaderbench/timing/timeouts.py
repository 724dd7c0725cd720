"""Turning a stuck loader and a dead worker into errors that say what to do."""

import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from loaderbench import clock
from loaderbench.errors import UserError
from loaderbench.memory import available_memory, available_shm
from loaderbench.timing import remedies
from loaderbench.units import size

Result = TypeVar("Result")

_SHM_SIGNS = "Bus error", "shared memory", "</torch_"  # in torch's errors, if /dev/shm is full
_DYING = 2  # seconds that the kernel may take to end a large worker and tell its parent


class WorkerDied(UserError, RuntimeError):
    """A loader's worker was lost. It is a RuntimeError, as torch's own report is."""


class Stuck(UserError, TimeoutError):
    """A loader gave no batch within the timeout."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"the loader gave no batch for {seconds:g} s. If it is only slow, raise the timeout. "
            "Otherwise look for a lock, a stalled read, or drop_last on a dataset shorter than "
            "one batch."
        )


class _TimeoutSignal(BaseException):
    """Interrupts the stuck call. It is no Exception, which a dataset might swallow."""


def within(seconds: float | None, work: Callable[[], Result]) -> Result:
    """Do `work`, or raise Stuck when it takes longer than `seconds`."""
    if seconds is None:
        return work()
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
        return _on_a_thread(seconds, work)

    def ring(*_: object) -> None:
        raise _TimeoutSignal

    handler = signal.signal(signal.SIGALRM, ring)
    started = clock.monotonic()
    theirs, interval = signal.getitimer(signal.ITIMER_REAL)  # a timer that is running already
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            return work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _TimeoutSignal as alarm:
        traceback.clear_frames(alarm.__traceback__)  # they would keep the workers alive
        raise Stuck(seconds) from alarm  # whose traceback shows where it was stuck
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if theirs:
            left = max(theirs - (clock.monotonic() - started), 1e-6)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def _on_a_thread(seconds: float, work: Callable[[], Result]) -> Result:
    """Do `work` on another thread, and leave it behind there if it is stuck.

    This is for callers outside the main thread, which alone gets signals.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="timed loader", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise Stuck(seconds)
    return outcome.result()


def dead_worker(error: BaseException | None) -> WorkerDied | None:
    """Return an error with cause and remedy, if `error` is torch's report of a lost worker."""
    text = f"{error} {error.__cause__}" if isinstance(error, RuntimeError) else ""
    out_of_shm = any(sign in text for sign in _SHM_SIGNS)
    if "DataLoader worker (pid" not in text and not (out_of_shm and "DataLoader worker" in text):
        return None
    memory = f"it ran out of memory ({size(available_memory())} is free now)"
    shm = (
        f"/dev/shm, which holds batches on their way, is full ({size(available_shm())} is free now)"
    )
    make_room = f"{remedies.MORE_MEMORY} {remedies.OTHER_PREFETCH} {remedies.FEWER_WORKERS}"
    if out_of_shm:
        cause = f"Most likely {shm}. {make_room}"
    elif "signal: Killed" in text:
        cause = f"Most likely {memory}. Caches and batches in /dev/shm count too. {make_room}"
    elif "killed by signal" in text or "exit code" in text:
        cause = (
            "It crashed or exited, which points to the dataset's code rather than to memory or "
            f"/dev/shm. One run with num_workers=0 shows where. {remedies.SPAWN}"
        )
    else:
        cause = (
            f"Perhaps {memory}. Or {shm}. If it crashed, one run with num_workers=0 shows the "
            f"error. {make_room}"
        )
    said = str(error).strip().splitlines()[-1]
    return WorkerDied(f"a loader worker died. {cause}\ntorch said: {said}")


def raise_for_a_dying_worker(error: OSError | EOFError) -> None:
    """Raise torch's report of a lost worker, if that is why this connection has broken.

    Such a worker breaks the connection before torch hears why. torch then raises from a signal
    handler, at whichever line is running, so the wait must lie within what catches that error.
    """
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    if "rebuild_storage_fd" not in frames:
        return
    clock.sleep(_DYING)
    # The handler's error is lost if it comes while a finalizer runs.
    iterator = frames["_try_get_data"].f_locals["self"] if "_try_get_data" in frames else None
    for worker in getattr(iterator, "_workers", ()):
        if worker.exitcode and worker.exitcode < 0:
            name = signal.strsignal(-worker.exitcode)
            raise RuntimeError(f"DataLoader worker (pid {worker.pid}) is killed by signal: {name}")
