"""The Pythons from which cases are forked: the worker itself, or a new one that it starts.

A side with packages of its own needs a new one. So does a case with variables of its own, since
many are read only at the start, and a measurement that must not share the worker's memory layout.
"""

import contextlib
import gc
import inspect
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from loaderbench import process
from loaderbench.cases import Variables, measured_in
from loaderbench.errors import UserError
from loaderbench.gate.sides import Package
from loaderbench.gate.worker import messages
from loaderbench.gate.worker.messages import Call, Task
from loaderbench.gate.worker.processes import ChildProcess, Stopped, reap

START_SECONDS = 600  # for a Python's imports, which may come from a slow network disk


class _Needs(NamedTuple):
    """What a task asks of its Python. The worker itself serves one that asks for nothing."""

    number: int
    packages: tuple[Package, ...]
    variables: Variables


_THE_WORKER = _Needs(0, (), ())
_running: dict[_Needs, "_Python"] = {}


def command(module: str, connection: Connection, python: str = sys.executable) -> list[str]:
    """Return the command line for a Python that runs a module's `main` on this connection.

    It does not use -m, which puts the current folder on the path. That may be a side's working
    tree.
    """
    code = f"import sys; sys.path = [*filter(None, sys.path)]; import {module} as m; m.main()"
    return [python, "-c", code, str(connection.fileno())]


def main() -> None:
    """Answer the worker's calls, in a Python that it has started."""
    process.die_with_parent()
    messages.serve(Connection(int(sys.argv[1])), None)


def _prove(_: None, packages: Sequence[Package]) -> None:
    """Raise an error if a package comes from elsewhere, as an editable install can make it."""
    for package in packages:
        for spec in filter(None, map(find_spec, package.modules)):
            if spec.has_location and not Path(str(spec.origin)).is_relative_to(package.folder):
                raise ImportError(f"{spec.name} would still come from {spec.origin}")


def preload(_: None, packages: tuple[str, ...]) -> None:
    """Import what every fork needs."""
    process.import_for_forks(packages)
    if numba := sys.modules.get("numba"):  # or every fork compiles the same kernels for seconds
        vars(numba).update(njit=partial(numba.njit, cache=True))
    if "torchvision" in sys.modules:  # what every fork would otherwise spend its time on
        with contextlib.suppress(Exception):
            import_module("torchvision.transforms.v2")
    # Every fork would do these again: two imports, and two calls that compile their regular
    # expressions on first use.
    import_module("numpy.ma")
    import_module("loaderbench.gate.instruments.exact")
    with contextlib.suppress(OSError):
        inspect.getsource(preload)
    measured_in("unit")
    gc.freeze()


@cache
def preload_the_worker(packages: tuple[str, ...]) -> None:
    """Import these packages in the worker itself, the first time that they are asked for."""
    preload(None, packages)
    process.die_with_parent(signal.SIGTERM)  # to unwind


class _Python(ChildProcess):
    """A new Python with the packages and the variables that a task needs."""

    def __init__(self, needs: _Needs) -> None:
        self.packages = needs.packages
        self.preloaded: set[tuple[str, ...]] = set()  # the lists of modules that it has imported
        environment = process.with_variables(os.environ, dict(needs.variables))
        paths = [*(str(package.folder) for package in self.packages), os.environ.get("PYTHONPATH")]
        paths.append(dict(needs.variables).get("ASV_PYTHONPATH"))
        connection, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                command(__name__, theirs),
                env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        super().__init__(self._popen.pid, connection, START_SECONDS)

    def kill(self) -> None:
        super().kill()
        self._popen.wait()


def parents_of(tasks: Sequence[Task]) -> list[ChildProcess | None]:
    """Return for each task a Python that has done the slow imports. None stands for the worker."""
    keys = [_Needs(task.python, task.side.upgrades, task.case.variables) for task in tasks]
    of_their_own = {key for key in keys if key != _THE_WORKER}
    if new := of_their_own - _running.keys():
        _end([key for key in _running if key.number != tasks[0].python])
        _running.update({key: _Python(key) for key in new})
        for python in (_running[key] for key in new):
            with _starting(python):
                python.ask(_prove, python.packages)
    modules = tasks[0].preloaded
    call = Call(preload, (modules,))
    cold = [_running[key] for key in of_their_own if modules not in _running[key].preloaded]
    for python in cold:  # they import at the same time as the worker
        python.send(call)
    if _THE_WORKER in keys:
        preload_the_worker(modules)
    for python in cold:
        with _starting(python):
            python.receive(call)
        python.preloaded.add(modules)
    return [_running.get(key) for key in keys]


@contextlib.contextmanager
def _starting(python: _Python) -> Iterator[None]:
    """Turn the failure of a Python that is starting into an error for the user."""
    try:
        yield
    except Stopped:
        names = ", ".join(map(str, python.packages)) or "your packages"
        reason = python.failure.reason if python.failure else ""
        end_all()
        raise UserError(
            f"Python cannot start the benchmarks with {names}: {reason}. Try another version."
        ) from None


def _end(keys: Sequence[_Needs]) -> None:
    reap()
    for key in keys:
        _running.pop(key).kill()


def end_all() -> None:
    """End every Python that the worker has started."""
    _end([*_running])
    reap()
