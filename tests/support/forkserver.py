"""Running a Python command line in a fork of a parent that has done the slow imports.

A new Python takes half a second to import the command, and seconds more for torch. A fork has its
own process, folder, variables and output, and takes a hundredth of a second.
"""

import atexit
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

# Python and the native libraries read these as they start, which a fork does not do again.
READ_AT_THE_START = "PYTHON", "OMP_", "MKL_", "OPENBLAS_", "LD_", "LC_", "LANG"


def _ours_and(env):
    return {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}


def _read_at_the_start(environment):
    return {
        name: value for name, value in environment.items() if name.startswith(READ_AT_THE_START)
    }


class ForkServer:
    """A Python that imports `modules` on first use, and then forks once for each command line."""

    def __init__(self, modules):
        self._modules, self._environment = modules, dict(os.environ)
        self._process = self._connection = None

    def run(self, arguments, cwd=None, env=None, timeout=600):
        """Like `subprocess.run([python, *arguments], capture_output=True, text=True)`.

        The arguments begin with a script, `-m MODULE` or `-c CODE`. `env` is added to our own.
        """
        arguments = [str(argument) for argument in arguments]
        environment = _ours_and(env)
        if _read_at_the_start(environment) != _read_at_the_start(self._environment):
            return run_anew(arguments, cwd, env, timeout)
        self._start()
        with tempfile.TemporaryDirectory() as folder:
            self._connection.send((arguments, os.path.abspath(cwd or "."), environment, folder))
            group = self._connection.recv()
            try:
                if not self._connection.poll(timeout):
                    raise subprocess.TimeoutExpired(arguments, timeout)
            except BaseException:
                os.killpg(group, signal.SIGKILL)
                raise
            finally:
                status = self._connection.recv()
            stdout, stderr = (Path(folder, name).read_text() for name in "12")
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def _start(self):
        if self._process is None:
            self._connection, theirs = Pipe()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, __file__, str(theirs.fileno()), *self._modules],
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                )

    def close(self):
        if self._process is not None:
            self._connection.close()
            self._process.wait()


def run_anew(arguments, cwd=None, env=None, timeout=600):
    """Run the command line in a new Python, where its start or its imports are the subject."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=_ours_and(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def _serve(connection):
    """Return a request in each fork. The parent never returns."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        if (child := os.fork()) == 0:
            connection.close()
            os.setsid()
            return request
        connection.send(child)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _enter(cwd, environment, folder):
    """Give this fork what a new process would have been started with."""
    for number in 1, 2:
        file = os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(file, number)
        os.close(file)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def _execute(arguments):
    sys.orig_argv = [sys.executable, *arguments]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.path[0], sys.argv = os.getcwd(), arguments[1:]
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.path[0], sys.argv = "", ["-c", *arguments[2:]]
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(arguments[0])
        sys.path[0], sys.argv = os.path.dirname(os.path.realpath(main.__file__)), arguments
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


def _status_of(arguments):
    try:
        _execute(arguments)
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _main():
    gc.disable()  # a tenth of the time of the imports
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    arguments, *surroundings = _serve(Connection(int(sys.argv[1])))
    _enter(*surroundings)
    status = _status_of(arguments)
    # All that Python does as it exits, but for taking its modules apart, which is slow with torch.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _main()
