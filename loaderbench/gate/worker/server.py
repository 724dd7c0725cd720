"""The worker, on the socket whose number is its argument.

It holds only third-party imports. Every case runs in a fork of it, so no revision inherits a
memory layout that another lacks.
"""

import contextlib
import ctypes
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

from loaderbench import process
from loaderbench.gate.suites import Listing
from loaderbench.gate.worker import pool, sharing
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.forks import answers, forked
from loaderbench.gate.worker.messages import Failure, Task, serve
from loaderbench.gate.worker.processes import reap


def extend_path(folders: list[str]) -> None:
    """Let the worker import from these folders too."""
    sys.path += folders


def _listing(case: OpenCase, patterns: Sequence[str]) -> Listing:
    return replace(case.list_cases(patterns), heavy=sharing.heavy_modules())


def listings(tasks: Sequence[Task], patterns: Sequence[str]) -> list[Listing | Failure | None]:
    """List the suite's cases on each task's side, or say what stopped that."""
    with forked(tasks) as forks:
        found = answers(forks, _listing, patterns)
    reap()
    return [found.get(fork) or fork.failure for fork in forks]


def main() -> None:
    """Answer the command's calls until it goes away, and leave no process behind."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    process.die_with_parent(signal.SIGTERM)
    if sys.platform == "linux":  # adopt the workers of a fork that dies, to end them all
        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as ending:
        ending.callback(pool.clear)
        serve(Connection(int(sys.argv[1])))
