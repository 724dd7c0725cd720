"""A benchmark's `setup_cache`, run once on a side, in a process of its own as under asv."""

import os
import pickle
import shutil
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from loaderbench.cases import Variables
from loaderbench.errors import Skip, explain
from loaderbench.folders import digest
from loaderbench.gate import tracer
from loaderbench.gate.suites import Place


def loaded(benchmark: Any, place: Place, small: bool, variables: Variables) -> Any:
    """Return the value of a benchmark's `setup_cache`, which is run if no case has done so yet.

    The current folder becomes the one in which it ran and wrote its files.
    """
    key = digest(benchmark.setup_cache_key, small, variables)
    home = place.side.root / ".loaderbench-setup" / key
    home.parent.mkdir(exist_ok=True)
    outcome, cwd = home / "outcome.pickle", home / "cwd"
    with FileLock(f"{home}.lock"):
        if not outcome.exists():
            shutil.rmtree(home, ignore_errors=True)  # of a process that was killed
            cwd.mkdir(parents=True)
            _run(benchmark, place, home)
    # What it ran of the library counts for every case that uses its value.
    tracer.include(home / tracer.LOG)
    os.chdir(cwd)
    value, error = pickle.loads(outcome.read_bytes())
    if error:
        raise error
    return value


def _run(benchmark: Any, place: Place, home: Path) -> None:
    """Run `setup_cache` in a traced fork, which leaves its outcome in the folder `home`."""
    child = os.fork()
    if child == 0:
        try:
            os.chdir(home / "cwd")
            (home / tracer.LOG).parent.mkdir()
            tracer.start_everywhere(str(place.side.folder), str(home / tracer.LOG))
            (home / "partial").write_bytes(_outcome(benchmark))
            (home / "partial").rename(home / "outcome.pickle")
        finally:
            sys.settrace(None)
            os._exit(0)
    os.waitpid(child, 0)
    if not (home / "outcome.pickle").exists():
        raise RuntimeError("setup_cache crashed")


def _outcome(benchmark: Any) -> bytes:
    """Run `setup_cache`, and pickle its value and its error, of which one is None."""
    try:
        return pickle.dumps((benchmark.do_setup_cache(), None))
    except NotImplementedError as error:
        return pickle.dumps((None, Skip(str(error) or "its setup_cache skips it")))
    except (Exception, SystemExit) as error:
        return pickle.dumps((None, RuntimeError(f"setup_cache failed: {explain(error)}")))
