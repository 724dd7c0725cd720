import gc
import os
import shutil
import subprocess
from importlib.util import find_spec

import pytest
from hypothesis import settings

from tests.support.clock import fake_clock  # noqa: F401
from tests.support.forkserver import ForkServer, run_anew

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or each full garbage collection walks all that was imported, and stalls a test for long."""
    gc.collect()
    gc.freeze()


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


# What the fork servers import once. None of it may read a variable or a file that a test sets.
THE_COMMAND = (
    *("loaderbench.cli", "loaderbench.gate.engine", "loaderbench.project.own"),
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
