"""Measure `compare` against its targets, on the chosen clone of experanto, which is only read.

    python scripts/gate_targets.py FILE [KIND ...] [--runs 10] [--since REV]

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
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from loaderbench import markup
from loaderbench.git import first_parents, git, resolve
from loaderbench.history import calibration, jsonl
from loaderbench.history.workspace import Workspace
from loaderbench.project.library import ChosenLibrary, choose, chosen

KINDS = "outside", "screen", "commits", "planted", "workers", "identical"
INTERPOLATORS = "Screen", "TimeInterval", "PhaseShiftedSequence", "Spike", "Sequence"
# By the CPU time of all threads: a compiled kernel runs in one of its own.
SLOWED = """
import time as clock
began = clock.process_time()
try:
    pass
finally:
    until = began + {} * (clock.process_time() - began)
    while clock.process_time() < until:
        pass
"""
Outcome = tuple[int, list[dict[str, Any]]]  # the exit status and the cases


@dataclass(frozen=True)
class Trial(jsonl.Entry):
    library: str
    machine: str
    kind: str
    name: str
    status: int
    seconds: float  # of the whole command
    reached: int
    intervals: int  # cases that were timed long enough to be flagged
    flagged: dict[str, str]  # by case


@dataclass(frozen=True)
class Copy:
    """A temporary clone, chosen in a home of its own."""

    home: Path
    project: ChosenLibrary

    def compare(self, *arguments: str) -> Outcome:
        done = subprocess.run(
            [sys.executable, "-m", "loaderbench", "compare", *arguments, "--json"],
            env=os.environ | {"LOADERBENCH_HOME": str(self.home)},
            stdout=subprocess.PIPE,
        )
        return done.returncode, json.loads(done.stdout)["cases"]

    def commit(self, start: str, edit: Callable[[Path], object]) -> str:
        clone = self.project.clone
        git(clone, "checkout", "--quiet", "--detach", start)
        edit(clone)
        git(clone, "add", "--all")
        identity = "-c", "user.name=calibration", "-c", "user.email=calibration@example.invalid"
        git(clone, *identity, "commit", "--no-gpg-sign", "-m", "Plant a change")
        return resolve(clone, "HEAD")

    def slow_down(self, kind: str, factor: float, clone: Path) -> None:
        file = clone / self.project.package / "interpolators.py"
        tree = ast.parse(file.read_bytes())
        [owner] = (node for node in tree.body if getattr(node, "name", "") == f"{kind}Interpolator")
        nodes: Any = ast.walk(owner)
        [method] = (node for node in nodes if getattr(node, "name", "") == "interpolate")
        planted: Any = ast.parse(SLOWED.format(factor)).body
        planted[-1].body, method.body = method.body, planted
        file.write_text(ast.unparse(tree))

    def asv_continuous(self, base: str, head: str) -> Outcome:
        self._workspace.asv("continuous", base, head)
        if len(list(self.home.glob("results/*/*-*.json"))) != 2:
            raise SystemExit("asv did not measure both commits: see above.")
        return 0, []

    @property
    def _workspace(self) -> Workspace:
        return Workspace(self.home, self.project, self.home / "results", self.home / "html")

    def with_workers(self, commit: str) -> Outcome:
        with self.project.gate() as opened:
            names, added = opened.cases([calibration.WITH_WORKERS]), calibration.SLOWDOWNS
            result = opened.compare(
                commit, commit, names, 300, final=False, everything=True, added=added
            )
        return result.exit_code(), [asdict(case) for case in result.cases]

    def trials(
        self, kind: str, head: str, since: str, runs: int
    ) -> Iterator[tuple[str, Callable[[], Outcome]]]:
        if kind == "outside":
            edited = self.commit(head, lambda clone: (clone / "new.ipynb").write_text("{}"))
            yield "a notebook", partial(self.compare, head, edited)
        elif kind == "screen":
            edited = self.commit(head, partial(self.slow_down, "Screen", 1))
            yield "compare", partial(self.compare, head, edited)
            self._workspace.asv("setup")
            yield "asv continuous", partial(self.asv_continuous, head, edited)
        elif kind == "commits":
            line = first_parents(self.project.clone, f"{since}..{head}")
            for commit in reversed(line):
                if git(
                    self.project.clone, "diff", f"{commit}~", commit, "--", "experanto", "configs"
                ):
                    yield commit[:7], partial(self.compare, f"{commit}~", commit)
        for run in range(runs):
            if kind == "planted":
                where = INTERPOLATORS[run % len(INTERPOLATORS)]
                edited = self.commit(head, partial(self.slow_down, where, 1.05))
                yield f"{run + 1}: {where}", partial(self.compare, head, edited)
            elif kind == "workers":
                yield str(run + 1), partial(self.with_workers, head)
            elif kind == "identical":
                yield str(run + 1), partial(self.compare, head, head, "--all")


def flagged(case: dict[str, Any]) -> str:
    words = [kind for kind in case["worse"] if kind != "time"]
    words += ["fix"] if case["right"] == "head" or case["verdict"] == "fixed" else []
    if case["verdict"] in ("slower", "faster"):
        words.append(f"{case['verdict']} {case['ratio']:.3f}")
    return ", ".join(words)


def table(trials: list[Trial]) -> str:
    rows = []
    for kind in KINDS:
        own = [trial for trial in trials if trial.kind == kind]
        apart = kind in ("screen", "commits")
        for group in filter(None, [[trial] for trial in own] if apart else [own]):
            seconds = [trial.seconds for trial in group]
            rows.append(
                [
                    f"{kind}: {group[0].name}" if apart else kind,
                    " ".join(str(trial.status) for trial in group),
                    f"{median(seconds):.0f} ({min(seconds):.0f} to {max(seconds):.0f})",
                    f"{sum(len(t.flagged) for t in group)}",
                    f"{sum(t.intervals for t in group)}",
                ]
            )
    columns = "Trials", "Exit statuses", "Seconds", "Cases flagged", "Cases with an interval"
    return f"{trials[0].library}, on {trials[0].machine}.\n\n{markup.table(columns, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("kinds", nargs="*", help=", ".join(KINDS))
    parser.add_argument("--runs", type=int, default=10, help="of each kind that is repeated")
    parser.add_argument("--since", default="0f7599f", help="where the commits begin")
    args = parser.parse_args()
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(KINDS)}")
    trials = jsonl.read(args.file, Trial)
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as name:
            home, original = Path(name), chosen()
            library, _, _, machine = calibration.setting(original)
            git(home, "clone", "--quiet", "--shared", str(original.clone), "clone")
            copy = Copy(home, choose(home / "clone", original.added))
            copy.project.save(home)
            for label, run in copy.trials(
                kind, resolve(original.clone, "HEAD"), args.since, args.runs
            ):
                if any((trial.kind, trial.name) == (kind, label) for trial in trials):
                    continue
                began = time.monotonic()
                status, cases = run()
                seconds = round(time.monotonic() - began, 1)
                reached, timed = (sum(bool(c[key]) for c in cases) for key in ("reached", "low"))
                found = {case["name"]: flagged(case) for case in cases if flagged(case)}
                trials.append(
                    Trial(library, machine, kind, label, status, seconds, reached, timed, found)
                )
                jsonl.write(args.file, Trial, trials)
    if not trials:
        raise SystemExit(f"{args.file} holds no trials. Name the kinds to run.")
    print(table(trials))


if __name__ == "__main__":
    main()
