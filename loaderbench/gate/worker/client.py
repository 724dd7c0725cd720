"""Starting, calling and ending the worker."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import ParamSpec

from loaderbench.errors import UserError
from loaderbench.folders import scratch_folder
from loaderbench.gate.worker import pythons, server
from loaderbench.gate.worker.messages import Call, Failure, ProgressLine, Reply
from loaderbench.process import thread_limits
from loaderbench.progress import Progress, silent

Arguments = ParamSpec("Arguments")
ENDING_SECONDS = 10  # for the worker to end its forks in good order, before it is killed


@dataclass(frozen=True)
class Worker:
    """The command's end of the connection to the worker process."""

    connection: Connection
    log: Path
    progress: Progress

    def call(
        self,
        function: Callable[Arguments, Reply],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Reply:
        """Run a function in the worker, pass its progress on, and return its result."""
        try:
            self.connection.send(Call(function, args, kwargs))
            while isinstance(reply := self.connection.recv(), ProgressLine):
                self.progress(reply)
        except (EOFError, OSError):
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            reply = Failure("failed", last or "it was killed")
        if isinstance(reply, Failure):
            raise UserError(
                reply.for_user
                or f"the measuring process stopped: {reply.reason}. Check the free memory."
            )
        return reply


@contextmanager
def started(
    python: str, environment: dict[str, str], for_cases: bool = True, progress: Progress = silent
) -> Iterator[Worker]:
    """Start a worker in this Python and environment, and end it after the block.

    Unless it is `for_cases`, the worker keeps the user's threads and prints to the terminal.
    """
    connection, theirs = Pipe()
    with scratch_folder("lb-") as scratch, connection:
        worker = Worker(connection, scratch / "log", progress)
        if for_cases:
            environment = {"PYTHONHASHSEED": "0"} | environment  # so that sets keep their order
            environment |= thread_limits() | {"NUMBA_CACHE_DIR": f"{scratch}/numba"}
            programs = [os.path.dirname(python), *os.get_exec_path(environment)]
            environment["PATH"] = os.pathsep.join(programs)  # as under asv
        with theirs, worker.log.open("wb") as log:
            process = subprocess.Popen(
                pythons.command(server.__name__, theirs, python),
                env=environment | {"TMPDIR": str(scratch)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log if for_cases else None,
                stderr=log if for_cases else None,
                start_new_session=True,  # Ctrl-C reaches only us, and we end it in good order
            )
        try:
            yield worker
        finally:
            process.terminate()
            try:
                process.wait(ENDING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
