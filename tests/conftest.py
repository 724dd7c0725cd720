import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.support.clock import fake_clock  # noqa: F401
from tests.support.forkserver import ForkServer, run_anew

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Idle threads of torch and NumPy would spin, and take the core from the test that runs beside.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # 2**4 cycles, the least that it takes

# A shell starts a background job with Ctrl-C ignored, which every child would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

GATE = "tests/loaderbench/gate/"
# These take longest. They start first, so that none is left to run alone at the end.
FIRST = GATE, "tests/benchmarks/", "tests/test_", "tests/loaderbench/training/test_tune.py"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Import the tests with no garbage collection, and keep their bytecode for the next run."""
    gc.disable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        try:
            return (yield)
        finally:
            gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in FIRST])


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keep each file in one process, and all of the gate's, since they share their workers."""
    from xdist.scheduler import LoadFileScheduling

    class GateTogether(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return GATE if nodeid.startswith(GATE) else super()._split_scope(nodeid)

    return GateTogether(config, log)


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_frozen():
    """Spare a file's garbage collections the walk through all that was imported before it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _left_workers_ended():
    """End the workers that a test leaves. For the garbage collector, torch takes 5 s over each."""
    before = set(multiprocessing.active_children())
    yield
    for worker in set(multiprocessing.active_children()) - before:
        torchs = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # which would raise an error
        worker.kill()
        worker.join()
        signal.signal(signal.SIGCHLD, torchs)


@pytest.fixture(scope="session")
def program():
    """Finds a system program. Without it the test is skipped, except in CI, where it fails."""

    def find(*names):
        for name in names:
            if path := shutil.which(name):
                return path
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{names[0]} is not installed")

    return find


# What the fork servers import once. None of it may read a variable or a file that a test sets,
# or import `harness`, since a user's code may have a module of that name.
THE_COMMAND = (
    *("loaderbench.cli", "loaderbench.gate.engine", "loaderbench.project.own"),
    *("loaderbench.training.command", "numpy.ma", "omegaconf"),
    *("pydantic", "rich.console", "rich.table"),
    *(("asv.config", "asv.environment") if find_spec("asv") else ()),  # the frameworks' lacks it
)
TORCH = "torch", "torch._dynamo"  # an optimizer imports the second, which takes as long again


@pytest.fixture(scope="session")
def python():
    """Runs a Python command line in a process of its own, and returns it finished.

    The process is a fork of one that has imported the command, and with `torch=True` torch too.
    With `anew=True` it is a new Python, for a test of how it starts or of what it imports.
    """
    servers = {False: ForkServer(THE_COMMAND), True: ForkServer([*THE_COMMAND, *TORCH])}

    def run(*args, cwd=None, env=None, timeout=600, torch=False, anew=False):
        return (run_anew if anew else servers[torch].run)(args, cwd, env, timeout)

    yield run
    for server in servers.values():
        server.close()


@pytest.fixture(scope="session")
def loaderbench(python):
    """Runs the command as `python` does, and holds it to never showing a traceback."""

    def run(*args, **options):
        done = python("-m", "loaderbench", *args, **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder of its own for the choice of library and the results, at the smoke size."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("LOADERBENCH_HOME", str(folder))
    monkeypatch.setenv("LOADERBENCH_SIZE", "smoke")
    return folder


@pytest.fixture
def clone(tmp_path):
    """A user's clone: the example history, in a path with a space."""
    from loaderbench.project.library import ChosenLibrary

    folder = tmp_path / "my clone"
    subprocess.run(
        ["git", "clone", "-q", "--no-hardlinks", ChosenLibrary().clone, folder], check=True
    )
    return folder


@pytest.fixture(scope="session")
def commit():
    """Commits all changes in a clone, and returns the hash."""

    def run(clone, subject="Change"):
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run([*git, "add", "-A"], check=True)
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", subject], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    return run
