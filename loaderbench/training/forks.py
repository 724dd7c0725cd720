"""Work that is done in a fork, so that nothing of it stays behind in the user's dataset."""

import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import psutil

from loaderbench import family
from loaderbench.errors import UserError, cause_of, frames_of
from loaderbench.process import die_with_parent, end_forks_with_us

Value = TypeVar("Value")
_ENDING = 2  # seconds for a fork to end its workers, which takes healthy ones a few milliseconds
_OMP_PAUSE_SOFT = 1  # OpenMP's own constant


class ForkFailed(RuntimeError):
    """The work raised an error. It is worded as torch words a worker's, which `cause_of` reads."""


class WaitingFork(AbstractContextManager["WaitingFork"]):
    """A copy of this process as it is now, which waits to call `work` once. It ends with `with`."""

    def __init__(self, work: Callable[..., Any]) -> None:
        multiprocessing.util.get_temp_dir()  # or each worker that is killed leaves one of its own
        self._connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        arguments = work, theirs, multiprocessing.get_start_method(True), _end_openmp_threads()
        self._process = context.Process(target=_serve, name=__name__, args=arguments)
        self._process.start()
        theirs.close()

    def result(self, *arguments: Any) -> Any:
        """Have the fork call its work with these arguments, and return the result."""
        self._connection.send(arguments)
        try:
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(_ENDING)
            raise ForkFailed(f"its process died, with status {self._process.exitcode}") from None
        self._process.join(_ENDING)
        if error:
            raise error
        return result

    def __exit__(self, *_: object) -> None:
        if self._process.is_alive():
            with suppress(psutil.Error):
                for member in family.members(self._process.pid):
                    with suppress(psutil.Error):
                        member.kill()
        self._process.join()
        self._connection.close()


def in_a_fork(work: Callable[[], Value]) -> Value:
    """Return what `work` gives in a fork of this process."""
    with WaitingFork(work) as fork:
        return fork.result()


def is_a_fork() -> bool:
    """Say whether this process is one of these forks, which cannot use CUDA."""
    return multiprocessing.current_process().name == __name__


def _end_openmp_threads() -> bool:
    """End torch's pool of threads, which a fork would wait for in vain. It starts anew when needed.

    Return False if this build of torch has no call for that.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and not pause(_OMP_PAUSE_SOFT)


def _serve(
    work: Callable[..., Any], connection: Any, start_method: str | None, may_use_threads: bool
) -> None:
    """Wait for the arguments, and send back the work's result or its error."""
    die_with_parent()
    end_forks_with_us()
    multiprocessing.set_start_method(start_method, force=True)  # the user's, for the workers
    gc.freeze()  # a collection would copy every page, and finalize the parent's garbage
    if not may_use_threads and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    with suppress(KeyboardInterrupt, EOFError):  # the parent has heard of it too
        arguments = connection.recv()
        try:
            answer: tuple[Any, Exception | None] = work(*arguments), None
        except UserError as error:
            answer = None, UserError(str(error))
        except Exception as error:
            frames = [
                f'  File "{one.file}", line {one.line}, in {one.function}'
                for one in frames_of(error)
            ]
            answer = None, ForkFailed("\n".join(["Original Traceback", *frames, cause_of(error)]))
        gc.collect()  # ends the workers
        connection.send(answer)
