"""Quick ways to run real asv, `nightly` and `publish`, whose time goes mostly to imports."""

import atexit
import itertools
import json
import shutil
import sys
from pathlib import Path

import pytest

from loaderbench.folders import cache_root
from loaderbench.project import packages
from loaderbench.project.library import ChosenLibrary
from tests.support.forkserver import ForkServer, run_anew

_SERVER = ForkServer(
    [
        "asv.main",
        "loaderbench.cli",
        "loaderbench.history.nightly.run",
        "loaderbench.plugin",
        "loaderbench.site.plot",
    ]
)
atexit.register(_SERVER.close)


def forked(*arguments, **options):
    """Run a Python command line in a fork of a process that has imported asv and the dashboard."""
    return _SERVER.run(arguments, **options)


def asv(*args, exits=0, anew=False):
    """Run asv, and return all that it said. Only a new Python imports the current folder's code."""
    done = run_anew(["-m", "asv", *args]) if anew else forked("-m", "asv", *args)
    assert done.returncode == exits, done.stdout + done.stderr
    return done.stdout + done.stderr


def stored(folder, commit):
    """Each case's stored value, by its name in the notes."""
    [file] = (folder / ".asv/results").glob(f"*/{commit[:8]}-*.json")
    found = {}
    for name, (values, params, *_) in json.loads(file.read_text())["results"].items():
        for index, case in enumerate(itertools.product(*params)):
            label = name.rpartition(".")[0] + (f"({', '.join(case)})" if case else "")
            found[label] = values and values[index]
    return found


@pytest.fixture(scope="session")
def loaderbench():
    """Stands in for the fixture of this name, for the commands that measure or publish."""

    def run(*arguments, **options):
        done = forked("-m", "loaderbench", *arguments, **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    return run


def cache_without_torch(tmp_path_factory):
    """Return a cache like the real one, but whose pinned packages lack torch.

    The bundled suite imports torch ahead of its cases if it is there, which takes seconds for each
    commit. The interpolators' cases never use it.
    """
    cache = tmp_path_factory.getbasetemp() / "cache-without-torch"
    if cache.exists():
        return cache
    library = ChosenLibrary()
    whole = packages.installed(library.pins)
    slim = cache / whole.relative_to(cache_root())
    shutil.copytree(whole, slim, symlinks=True, ignore=shutil.ignore_patterns("site-packages"))
    site = Path("lib/python{}.{}/site-packages".format(*sys.version_info))
    (slim / site).mkdir()
    for package in (whole / site).iterdir():
        if not package.name.startswith("torch"):
            (slim / site / package.name).symlink_to(package)
    for shared in library.clone.parent, cache_root() / "web":
        shared.mkdir(exist_ok=True)
        (cache / shared.name).symlink_to(shared)
    return cache


@pytest.fixture
def without_torch(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LOADERBENCH_CACHE", str(cache_without_torch(tmp_path_factory)))
