"""Running the gate's commands in the test's own process, on workers that all tests share.

A new worker takes half a second, and seconds more with torch. It runs every case in a fork and
keeps nothing of it, so the next comparison finds it as good as new.
"""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from loaderbench import cli
from loaderbench.gate.worker import client
from loaderbench.progress import silent

NOT_READ_BY_A_WORKER = "PYTEST_CURRENT_TEST", "LOADERBENCH_HOME"


class SharedWorkers(contextlib.ExitStack):
    """Starts one worker for each Python and set of variables, and ends them when it is closed."""

    def __init__(self):
        super().__init__()
        self._workers, self._start = {}, client.started

    @contextlib.contextmanager
    def in_use(self, purpose=""):
        """Have every gate that is opened take its worker from here. Each `purpose` has its own."""

        def started(python, environment, progress=silent):
            read = {key: environment[key] for key in environment if key not in NOT_READ_BY_A_WORKER}
            key = purpose, python, frozenset(read.items())
            if key not in self._workers:
                self._workers[key] = self.enter_context(self._start(python, read))
            return contextlib.nullcontext(replace(self._workers[key], progress=progress))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(client, "started", started)
            yield

    def run(self, *arguments, cwd=None, env=None):
        """Run the command, and return it finished, as the fixture `loaderbench` does."""
        arguments = [str(argument) for argument in arguments]
        stdout, stderr, status = io.StringIO(), io.StringIO(), 0
        with (
            pytest.MonkeyPatch.context() as patch,
            self.in_use("with torch" if "--loader" in arguments else ""),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
        ):
            patch.chdir(cwd or ".")
            for name, value in (env or {}).items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "argv", ["loaderbench", *arguments])
            handlers = {one: signal.getsignal(one) for one in (signal.SIGTERM, signal.SIGHUP)}
            try:
                cli.main()
            except SystemExit as ending:
                status = ending.code
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


@contextlib.contextmanager
def announcing(tmp_path):
    """Gives a line of Python that says that it has been reached and then hangs, and a way to wait.

    The line writes to a pipe in the folder `pipes`. The wait takes the process that should get
    there, and fails if that ends first.
    """
    (pipe := tmp_path / "pipes/reached").parent.mkdir()
    os.mkfifo(pipe)
    line = f"import time; open({str(pipe)!r}, 'wb', 0).write(b'!'); time.sleep(600)"

    def wait(process):
        with open(os.pidfd_open(process.pid)) as ended:
            assert reached in select.select([reached, ended], [], [])[0]

    with open(pipe, "r+b", 0) as reached:
        yield line, wait


def all_end(processes):
    """Wait until these processes have ended, though they are not our children."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(process.pid)) as ended:
            if not select.select([ended], [], [], 60)[0]:
                return False
    return True
