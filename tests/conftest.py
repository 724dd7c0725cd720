import gc
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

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


@pytest.fixture(scope="session")
def loaderbench():
    """Runs the command as a user does, and holds it to never showing a traceback."""

    def run(*args, cwd=None, env=None, timeout=600):
        done = subprocess.run(
            [sys.executable, "-m", "loaderbench", *map(str, args)],
            cwd=cwd,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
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
