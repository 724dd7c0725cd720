"""Measure `compare` against its targets, on a project's clone, which is only read.

    python -m scripts.gate_targets FILE KIND --clone CLONE --edit FILE.py:FUNCTION[,...] ...
    python -m scripts.gate_targets FILE

CLONE is experanto, or has an asv suite of its own. Each --edit names the functions that one trial
changes, and the runs take them in turn. KIND is one of:

    outside   a new notebook
    beside    one harmless line more, on a base that was never examined, and then `asv continuous`
    harmless  one harmless line more
    planted   5 % more CPU time in the function
    bursts    the same, all in every 32nd call: reading the clock would slow a short function more
    other     30 % more, only where the benchmark that follows an @ in --edit calls the function
    workers   in a loader's workers alone, the function adds to all of their CPU time

Each trial is added to FILE as it ends, and the same command resumes. With no KIND, it only prints
the table. Run it with nothing else running, once the packages and recordings are in the cache.
"""

import argparse
import ast
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from loaderbench import clock, markup
from loaderbench.gate.suites import configuration
from loaderbench.git import git, resolve
from loaderbench.history import calibration, jsonl
from loaderbench.history.workspace import Workspace
from loaderbench.project import Project, library, own

# Each goes around a function's body, in place of `pass`.
HARMLESS = "unused = None\npass"
# By the CPU time of all threads: a compiled kernel runs in one of its own.
SLOWED = """
import time as clock
began = clock.process_time()
try:
    pass
finally:
    until = began + 1.05 * (clock.process_time() - began)
    while clock.process_time() < until:
        pass
"""
SLOWED_FOR_ONE = """
import sys as system, time as clock
began = system._getframe(1).f_code.co_name == "CALLER" and clock.process_time()
try:
    pass
finally:
    if began:
        until = began + 1.3 * (clock.process_time() - began)
        while clock.process_time() < until:
            continue
"""
SLOWED_IN_BURSTS = """
global planted_calls
try:
    planted_calls += 1
except NameError:
    planted_calls = 1
began = planted_calls % 32 == 0 and __import__("time").perf_counter()
try:
    pass
finally:
    if began:
        clock = __import__("time").perf_counter
        until = began + (1 + 32 * 0.05) * (clock() - began)
        while clock() < until:
            continue
"""
SLOWED_IN_WORKERS = """
import time as clock, torch.utils.data as loading
if loading.get_worker_info():
    now = clock.process_time()
    until = now + 0.1 * (now - getattr(clock, "spun", now))
    while clock.process_time() < until:
        continue
    clock.spun = clock.process_time()
pass
"""
AROUND = {
    "beside": HARMLESS,
    "harmless": HARMLESS,
    "planted": SLOWED,
    "other": SLOWED_FOR_ONE,
    "bursts": SLOWED_IN_BURSTS,
    "workers": SLOWED_IN_WORKERS,
}
KINDS = "outside", *AROUND


@dataclass(frozen=True)
class Trial(jsonl.Entry):
    """The result of one run of `compare` on a planted edit."""

    library: str
    machine: str
    kind: str
    run: int
    edit: str
    status: int
    seconds: float  # of the whole command
    spent: dict[str, float]
    reached: int
    timed: int
    flagged: dict[str, str]  # by case
    asv_seconds: float | None = None


def wrap(file: Path, name: str, around: str) -> None:
    """Put the code around the body of the function with this qualified name."""
    function: Any = (tree := ast.parse(file.read_bytes()))
    for step in name.split("."):
        function = [node for node in function.body if getattr(node, "name", "") == step][-1]
    start = 1 if ast.get_docstring(function) else 0
    outer = ast.parse(around)
    blocks: Any = (getattr(node, "body", None) for node in ast.walk(outer))
    block = next(one for one in blocks if one and isinstance(one[-1], ast.Pass))
    block[-1:] = function.body[start:]
    function.body[start:] = outer.body
    file.write_text(ast.unparse(tree))


@dataclass(frozen=True)
class Copy:
    """A temporary clone, with a home of its own."""

    home: Path
    clone: Path
    project: Project

    @classmethod
    def of(cls, original: Path, home: Path) -> "Copy":
        clone = home / "clone"
        git(home, "clone", "--quiet", "--shared", str(original), clone.name)
        os.environ["LOADERBENCH_HOME"] = str(home)
        os.chdir(clone)
        if found := configuration.find(None):
            return cls(home, clone, own.OwnSuite(found))
        (chosen := library.choose(clone)).save(home)
        return cls(home, clone, chosen)

    def commit(self) -> str:
        git(self.clone, "add", "--all")
        identity = "-c", "user.name=calibration", "-c", "user.email=calibration@example.invalid"
        git(self.clone, *identity, "commit", "--no-gpg-sign", "--allow-empty", "-m", "Plant")
        return resolve(self.clone, "HEAD")

    def pair(self, start: str, kind: str, edit: str) -> tuple[str, str]:
        """Commit a base after `start`, and a head with this kind of edit. Return both hashes."""
        git(self.clone, "checkout", "--quiet", "--detach", start)
        places = [place.split(":") for place in edit.split(",") if place]
        if kind == "beside":  # so that no evidence of it is kept
            with (self.clone / places[0][0]).open("a") as source:
                source.write(f"\n# {clock.date()}\n")
        base = self.commit()
        if kind == "outside":
            (self.clone / "new.ipynb").write_text("{}")
        for file, name in places:
            name, _, caller = name.partition("@")
            wrap(self.clone / file, name, AROUND[kind].replace("CALLER", caller))
        return base, self.commit()

    def compare(self, base: str, head: str) -> tuple[int, dict[str, Any]]:
        command = [sys.executable, "-P", "-m", "loaderbench", "compare", base, head, "--json"]
        done = subprocess.run(command, stdout=subprocess.PIPE)
        return done.returncode, json.loads(done.stdout)

    def asv_seconds(self, base: str, head: str) -> float:
        """Time `asv continuous`, with its environment made beforehand and nothing to build."""
        results = self.home / f"results-{head[:8]}"
        workspace = Workspace(self.home, self.project, results, self.home / "html")
        with workspace.log.open("w") as log:
            workspace.asv("setup", log=log)
            began = clock.monotonic()
            workspace.asv("continuous", base, head, log=log)
        if len(list(results.glob("*/*-*.json"))) != 2:
            raise SystemExit(f"asv did not measure both commits:\n{workspace.log.read_text()}")
        return round(clock.monotonic() - began, 1)


def flagged(case: dict[str, Any]) -> str:
    """Word all that a comparison reported of a case, or return the empty string."""
    words = [kind for kind in case["worse"] if kind != "time"]
    words += ["fix"] if case["right"] == "head" or case["verdict"] == "fixed" else []
    if case["verdict"] in ("slower", "faster"):
        words.append(f"{case['verdict']} {case['ratio']:.3f}")
    return ", ".join(words)


def run_trials(file: Path, kind: str, clone: Path, edits: Sequence[str], runs: int) -> None:
    """Make those of the runs that the file lacks, and add each to it as it ends."""
    trials = jsonl.read(file, Trial)
    with tempfile.TemporaryDirectory() as home:
        copy = Copy.of(clone, Path(home))
        name, _, _, machine = calibration.setting(copy.project)
        start = resolve(copy.clone, "HEAD")
        for run in range(runs):
            if any((one.library, one.kind, one.run) == (name, kind, run) for one in trials):
                continue
            edit = edits[run % len(edits)]
            base, head = copy.pair(start, kind, edit)
            began = clock.monotonic()
            status, result = copy.compare(base, head)
            cases = result["cases"]
            trial = Trial(
                library=name,
                machine=machine,
                kind=kind,
                run=run,
                edit=edit,
                status=status,
                seconds=round(clock.monotonic() - began, 1),
                spent={what: round(seconds, 1) for what, seconds in result["spent"].items()},
                reached=sum(case["reached"] for case in cases),
                timed=sum(bool(case["blocks"]) for case in cases),
                flagged={case["name"]: flagged(case) for case in cases if flagged(case)},
            )
            if kind == "beside":
                trial = replace(trial, asv_seconds=copy.asv_seconds(base, head))
            trials.append(trial)
            jsonl.write(file, Trial, trials)


def table(trials: Sequence[Trial]) -> str:
    """Sum the trials up as a Markdown table."""
    groups = defaultdict(list)
    for trial in trials:
        groups[trial.library, trial.kind, trial.edit if trial.asv_seconds else ""].append(trial)
    rows = []
    for (name, kind, edit), group in groups.items():
        seconds = [trial.seconds for trial in group]
        rows.append(
            [
                name,
                f"{kind} {edit}",
                f"{sum(trial.status == 1 for trial in group)} of {len(group)}",
                f"{median(seconds):.0f} ({min(seconds):.0f} to {max(seconds):.0f})",
                " ".join(f"{one.asv_seconds:.0f}" for one in group if one.asv_seconds),
                f"{sum(len(one.flagged) for one in group)} of {sum(one.timed for one in group)}",
            ]
        )
    columns = "Library", "Trials", "Exit 1", "Seconds", "asv's", "Cases flagged, of those timed"
    return f"On {trials[0].machine}.\n\n{markup.table(columns, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("kind", nargs="?", choices=KINDS)
    parser.add_argument("--clone", type=Path)
    parser.add_argument("--edit", action="append", default=[])
    parser.add_argument("--runs", type=int, help="[default: one for each --edit]")
    args = parser.parse_args()
    file, edits = args.file.resolve(), [""] if args.kind == "outside" else args.edit
    if args.kind:
        if not (args.clone and edits):
            parser.error("a KIND needs --clone and --edit")
        run_trials(file, args.kind, args.clone.resolve(), edits, args.runs or len(edits))
    if not (trials := jsonl.read(file, Trial)):
        raise SystemExit(f"{file} holds no trials. Name a kind to run.")
    print(table(trials))


if __name__ == "__main__":
    main()
