"""Starting, asking and ending the process that measures."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.history.choice import Choice
from harness.history.packages import interpreter
from harness.workloads.process import thread_limits

Ask = Callable[..., Any]  # the name of a request in harness.workloads.turns, and its arguments


@contextmanager
def server(choice: Choice) -> Iterator[Ask]:
    if sys.platform != "linux":
        raise UserError("comparing in turns works only on Linux. Use `asv continuous` here.")
    python, environment = interpreter(choice)
    link, theirs = Pipe()
    with tempfile.TemporaryDirectory(prefix="lb-") as scratch, link:
        log = Path(scratch, "log")
        added = {"TMPDIR": scratch, "NUMBA_CACHE_DIR": f"{scratch}/numba"}
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                [python, "-m", "harness.workloads.turns", str(theirs.fileno())],
                env=environment | thread_limits() | added,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches only us, and we end it in good order
            )

        def ask(request: str, *arguments: Any) -> Any:
            try:
                link.send((request, arguments))
                return link.recv()
            except (EOFError, OSError):
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise UserError(
                    f"the measuring process ended: {last or 'it was killed'}. Check the free "
                    "memory, and that the files in benchmarks/ can be imported."
                ) from None

        try:
            yield ask
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
