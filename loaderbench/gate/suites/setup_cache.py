"""A benchmark's `setup_cache`, run once on a side, in a process of its own as under asv."""

import os
import pickle
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from loaderbench.cases import Variables
from loaderbench.errors import Skip, explain
from loaderbench.folders import digest
from loaderbench.gate import observer
from loaderbench.gate.suites import Place

_OUTCOME = "outcome.pickle"


def loaded(benchmark: Any, place: Place, variables: Variables) -> Any:
    """Return the value of a benchmark's `setup_cache`, which is run if no case has done so yet.

    The current folder becomes the one in which it ran and wrote its files.
    """
    key = digest(benchmark.setup_cache_key, place.is_small, variables)
    runs = place.side.root / ".loaderbench-setup" / key
    runs.mkdir(parents=True, exist_ok=True)
    with FileLock(runs / "lock"):
        done = sorted(runs.glob(f"{place.run or '*'}/{_OUTCOME}"))  # any will do for a plain run
        home = done[0].parent if done else runs / (place.run or "plain")
        if not done:
            shutil.rmtree(home, ignore_errors=True)  # of a process that was killed
            (home / "cwd").mkdir(parents=True)
            _run(benchmark, home)
    os.chdir(home / "cwd")
    value, error = pickle.loads((home / _OUTCOME).read_bytes())
    # What it ran of the library counts for every case that uses its value.
    for probe in observer.fired(str(home / observer.FOLDER)) if place.run else ():
        observer.fire(probe)
    if error:
        raise error
    if place.recorder:
        place.recorder.note("what setup_cache made", value, home / "cwd")
    return value


def _run(benchmark: Any, home: Path) -> None:
    """Run `setup_cache` in a fork, which leaves its outcome in the folder `home`."""
    child = os.fork()
    if child == 0:
        try:
            os.chdir(home / "cwd")
            if observer.is_started():
                observer.go_on_in(str(home / observer.FOLDER))
            (home / "partial").write_bytes(_outcome(benchmark))
            (home / "partial").rename(home / _OUTCOME)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    if not (home / _OUTCOME).exists():
        raise RuntimeError("setup_cache crashed")


def _outcome(benchmark: Any) -> bytes:
    """Run `setup_cache`, and pickle its value and its error, of which one is None."""
    try:
        return pickle.dumps((benchmark.do_setup_cache(), None))
    except NotImplementedError as error:
        return pickle.dumps((None, Skip(str(error) or "its setup_cache skips it")))
    except (Exception, SystemExit) as error:
        return pickle.dumps((None, RuntimeError(f"setup_cache failed: {explain(error)}")))
