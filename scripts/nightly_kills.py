"""Kill `loaderbench nightly` at random moments, and check that no finished commit is lost.

    python scripts/nightly_kills.py [--kills 20] [--seed 0]

It runs on the bundled library at the smoke size, in a temporary folder. Half of the kills hit the
command alone, and half all of its processes. Exits with 1 if a finished commit is lost or changed,
a file cannot be read, a process lives on, or the last run does not complete the history.
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from loaderbench import clock
from loaderbench.git import git
from loaderbench.history.commits import commits_of
from loaderbench.history.store import RESULT_FILES, Store
from loaderbench.project import packages
from loaderbench.project.library import ChosenLibrary

BENCH = r"TimeInterval.*\(False|Correctness.*'sequence linear'"
STEP = re.compile(r"^(Measuring|Comparing|Publishing)", re.MULTILINE)


def finished(results: Path) -> dict[str, bytes]:
    """Return the content of each stored result file, by its commit's short hash."""
    return {file.name[:8]: file.read_bytes() for file in results.glob(RESULT_FILES)}


def add_commit(clone: Path) -> None:
    with (clone / "refanto/utils.py").open("a") as file:
        file.write("# another commit\n")
    git(clone, "-c", "user.name=example", "-c", "user.email=", "commit", "-qam", "Add a comment")


def kill_after(
    command: list[str], steps: int, seconds: float, whole_tree: bool
) -> tuple[str, int] | None:
    """Kill a run `seconds` after it has begun so many `steps`, however slow the machine is.

    Returns what it had said and how many processes outlived it, or None if it ended first.
    """
    with tempfile.NamedTemporaryFile("a") as file:
        run, log = subprocess.Popen(command, stdout=file, stderr=file), Path(file.name)
        while run.poll() is None and len(STEP.findall(log.read_text())) < steps:
            clock.sleep(0.05)
        with contextlib.suppress(subprocess.TimeoutExpired):
            if run.wait(seconds) == 2:
                sys.exit(f"a run could not measure:\n{log.read_text()}")
            return None
        children = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        for child in children if whole_tree else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        run.wait()
        deadline = clock.monotonic() + 10
        while (alive := sum(map(is_alive, children))) and clock.monotonic() < deadline:
            clock.sleep(0.05)
        return log.read_text(), alive


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def trial(home: Path, kills: int, chance: random.Random) -> int:
    """Kill so many runs in a clone under `home`, finish one more, and count the faults."""
    clone, results = home / "clone", home / "history"
    git(home, "clone", "--quiet", str(ChosenLibrary().clone), str(clone))
    ChosenLibrary(clone).save(home)
    command = [
        sys.executable,
        "-m",
        "loaderbench",
        "nightly",
        "--bench",
        BENCH,
        f"--results={results}",
    ]
    packages.installed(ChosenLibrary().pins)
    faults = done = 0
    while done < kills:
        before, steps, seconds = finished(results), chance.randint(0, 2), chance.uniform(0, 4)
        if not (killed := kill_after(command, steps, seconds, whole_tree=done % 2 == 1)):
            add_commit(clone)  # the history is complete, so give the next run work
            continue
        (said, alive), after, done = killed, finished(results), done + 1
        # A commit is finished once the run has gone on to something else.
        last = "".join(said.splitlines()[-1:])
        announced = re.findall(r"^Measuring (\w+)", said.removesuffix(last + "\n"), re.MULTILINE)
        lost = sum(after.get(commit) != content for commit, content in before.items())
        lost += sum(commit not in after for commit in announced)
        unreadable = len(Store(results).damaged())
        faults += lost + unreadable + alive
        print(
            f"kill {done:2}: {len(after):2} stored, {lost} lost, {unreadable} unreadable, {alive} "
            f"left running; during {last if STEP.match(last) else 'start-up'}",
            flush=True,
        )
    before, status = finished(results), subprocess.run(command, capture_output=True).returncode
    wanted = {
        commit.hash[:8] for commit in commits_of(ChosenLibrary(clone)) if not commit.passed_over
    }
    after, aside = finished(results), len(list(results.rglob("*.damaged*")))
    whole = after.keys() == wanted and before.items() <= after.items()
    print(f"last run: exit {status}, {len(after)} of {len(wanted)} commits, {aside} set aside")
    if not before:
        sys.exit("no commit was finished before a kill, so nothing was shown. Raise --kills.")
    return faults + aside + (not whole) + (status == 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        # A killed process cannot remove its temporary files, so they go here too.
        os.environ.update(LOADERBENCH_HOME=home, LOADERBENCH_SIZE="smoke", TMPDIR=home)
        faults = trial(Path(home), options.kills, random.Random(options.seed))
    print(f"{options.kills} kills, {faults} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
