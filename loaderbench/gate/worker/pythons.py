"""The Pythons from which cases are forked: the worker itself, or a new one that it starts.

A side with packages of its own needs a new one. So does a measurement that must not share the
worker's memory layout.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

from harness import process
from harness.errors import UserError
from loaderbench.gate.sides import Package
from loaderbench.gate.worker import messages
from loaderbench.gate.worker.messages import Call, Task
from loaderbench.gate.worker.processes import Process, Stopped, reap

START_SECONDS = 600
_running: dict[tuple[int, tuple[Package, ...]], "_Python"] = {}  # by `Task.python` and packages


def command(module: str, connection: Connection, python: str = sys.executable) -> list[str]:
    """Not -m, which puts the current folder on the path. That may be a side's working tree."""
    code = f"import sys; sys.path = [*filter(None, sys.path)]; import {module} as m; m.main()"
    return [python, "-c", code, str(connection.fileno())]


def main() -> None:
    process.die_with_parent()
    messages.serve(Connection(int(sys.argv[1])), None)


def preload(_: None, packages: tuple[str, ...]) -> None:
    """Import what every fork needs."""
    process.preload(packages)
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    if "torchvision" in sys.modules:  # what every fork would otherwise spend its time on
        with contextlib.suppress(Exception):
            import_module("torchvision.transforms.v2")
    gc.freeze()


@cache
def _preload_the_worker(packages: tuple[str, ...]) -> None:
    preload(None, packages)
    process.die_with_parent(signal.SIGTERM)  # to unwind


class _Python(Process):
    def __init__(self, packages: Sequence[Package]) -> None:
        self.packages = packages
        paths = [*(str(package.folder) for package in packages), os.environ.get("PYTHONPATH")]
        connection, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                command(__name__, theirs),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        super().__init__(self._popen.pid, connection, START_SECONDS)

    def kill(self) -> None:
        super().kill()
        self._popen.wait()


def parents_of(tasks: Sequence[Task], preloading: bool = True) -> list[Process | None]:
    """For each task, a Python that has done the slow imports. None stands for the worker."""
    keys = [(task.python, task.side.upgrades) for task in tasks]
    preloaded = tasks[0].preloaded if preloading else ()
    new = {key for key in keys if any(key)} - _running.keys()
    if new:
        _end([key for key in _running if key not in keys])
    for key in new:
        _running[key] = _Python(key[1])
        _running[key].send(Call(preload, (preloaded,)))
    if preloading and not all(map(any, keys)):
        _preload_the_worker(preloaded)
    for key in new:
        try:
            _running[key].receive(Call(preload))
        except Stopped:
            message = _cannot_start(_running[key])
            _end([*new])
            raise UserError(message) from None
    return [_running.get(key) for key in keys]


def prepare(tasks: Sequence[Task]) -> None:
    """Have their Pythons ready, so that the imports do not count as a case's time."""
    parents_of(tasks)


def _cannot_start(python: _Python) -> str:
    names = ", ".join(map(str, python.packages)) or "your packages"
    reason = python.failure.reason if python.failure else ""
    return f"the benchmarks' imports fail with {names}: {reason}. Try another version."


def _end(keys: Sequence[tuple[int, tuple[Package, ...]]]) -> None:
    reap()
    for key in keys:
        _running.pop(key).kill()


def end_all() -> None:
    _end([*_running])
    reap()
