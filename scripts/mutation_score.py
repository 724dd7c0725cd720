"""How many one-line bugs the gate stops, with no timing.

    python -m scripts.mutation_score FILE [--library CLONE] [--count N] [--seed N] [--skip FILE]

It plants each bug of a seeded sample in a copy of the clone, or else of the bundled library, and
adds the gate's decision to FILE. A run can be resumed. `--skip` leaves out another sample's bugs,
and `--count 0` only prints the score. A line of FILE may be given a reason as `equivalent`, where
the bug can change nothing that a user gets.

Our suite runs at its smoke size. In a clone with an asv suite of its own, name the `--package`.
The bugs then lie in statements that the benchmarks run, and only output is compared.
"""

import argparse
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench import clock
from loaderbench.folders import scratch_folder
from loaderbench.gate.change import Change, Checkout
from loaderbench.gate.change.plan import HEAD
from loaderbench.gate.change.planner import plan_of
from loaderbench.gate.engine import Gate
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.suites import configuration
from loaderbench.gate.suites.asv import AsvSuite
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.messages import Call, Task
from loaderbench.git import git
from loaderbench.project import Project
from loaderbench.project.library import ChosenLibrary, choose
from loaderbench.project.own import OwnSuite
from scripts import mutants
from scripts.mutants import Mutant

Row = dict[str, Any]
Runners = Mapping[tuple[str, int], Sequence[str]]  # the cases that run each line of each file
TIMEOUT = 5  # seconds for a step, times the gate's patience. Some bugs loop for ever


def decisions(
    gate: Gate, sample: Sequence[Mutant], patterns: Sequence[str], runners: Runners | None = None
) -> Iterator[Row]:
    """Plant each bug in turn in the gate's clone, and yield the gate's decision on it.

    One case that is worse decides, so the likeliest goes first: the one that stopped the last bug
    in the same class or function. Then come all that run its line, if those are known, or else all.
    """
    clone, last = gate.repository.clone, dict[tuple[str, str], str]()
    base = git(clone, "rev-parse", "HEAD")
    with gate.sides(base):
        every = gate.cases(patterns, revisions=[base])
        for mutant in sample:
            file, owner = clone / mutant.file, (mutant.file, mutant.owner)
            cases = runners[mutant.file, mutant.line] if runners else every
            original = file.read_bytes()
            file.write_bytes(mutant.content)
            try:
                stages = [[last[owner]]] if last.get(owner) in cases and not runners else []
                with gate.sides(base, None):
                    for names in [*stages, cases]:
                        result = gate.compare(base, None, names, timing=False, enough=1)
                        if result.exit_code() == 1:
                            break
            finally:
                file.write_bytes(original)
            by = next((case.name for case in result.cases if case.worse), None)
            last |= {owner: by} if by else {}
            row = {"bug": mutant.name, "commit": base[:8], "decision": result.decision, "by": by}
            yield row | ({"gap": result.not_covered[0]} if result.not_covered and not by else {})


def runners_in(gate: Gate, package: str, patterns: Sequence[str]) -> Runners:
    """Run every case with a probe at each statement of the package, and return who runs what.

    A case's own calls count, and not the import of the library. Quick cases come first.
    """
    found: dict[tuple[str, int], list[str]] = defaultdict(list)
    with gate.sides("HEAD") as [side], scratch_folder() as folder:
        whole, without = Checkout(side), Checkout(side)
        without.files = {
            name: b"" if name.startswith(f"{package}/") and name.endswith(".py") else content
            for name, content in whole.files.items()
        }
        plan = plan_of(Change(without, whole))
        probes, call = plan.write(HEAD, folder), Call(exact.observe, ([OutputInstrument],))
        lines = {
            probe: (need.file, need.line)
            for need in plan.needs
            if "this changed line of" in need.words
            for probe in need.probes
        }
        ran: list[tuple[float, str, Evidence]] = []
        for name in gate.cases(patterns, revisions=["HEAD"]):
            task = Task(gate.suite, side, gate.listed[name], probes=probes, records=True)
            began = clock.now()
            [reply] = gate.worker.call(pool.each, [task], call, Call(exact.begin))
            if isinstance(reply, Evidence):
                ran.append((clock.now() - began, name, reply))
        gate.worker.call(pool.clear)
    for _, name, evidence in sorted(ran, key=lambda one: one[:2]):
        output = evidence.of(OutputInstrument)
        sites = [site for site in output.calls.values() if not site.at_import] if output else []
        for place in {lines[probe] for site in sites for probe in site.probes if probe in lines}:
            found[place].append(name)
    return found


def score(rows: Sequence[Row]) -> str:
    """Say how many of the bugs got each decision, without the equivalent ones."""
    real = [row for row in rows if not row.get("equivalent")]
    counts = Counter(row["decision"] for row in real)
    lines = [f"{len(rows)} bugs, of which {len(rows) - len(real)} are equivalent."]
    lines += [f"{name}: {count} ({count / len(real):.1%})" for name, count in counts.most_common()]
    if tested := [row["own_tests"] for row in real if "own_tests" in row]:
        lines.append(f"The library's own tests stop {tested.count('fail')} of {len(tested)}.")
    return "\n".join(lines)


def _read(file: Path | None) -> list[Row]:
    return [*map(json.loads, file.read_bytes().splitlines())] if file and file.exists() else []


def _plant_all(options: argparse.Namespace, clone: Path) -> None:
    """Add the decision on each bug of the sample that the file does not have yet."""
    done, skipped = ({row["bug"] for row in _read(file)} for file in (options.file, options.skip))
    own = configuration.find(clone) if options.package else None
    project: Project = OwnSuite(own) if own else choose(clone)
    package = options.package or project.name
    with project.gate() as gate, options.file.open("a") as file:
        assert isinstance(gate.suite, AsvSuite)
        if own:  # memory seldom shows such a bug, and takes as long again
            exact.INSTRUMENTS[:] = [OutputInstrument]
        runners = runners_in(gate, package, options.bench) if own else None
        gate = replace(gate, suite=replace(gate.suite, default_timeout=TIMEOUT))
        drawn = mutants.sample(clone, package, 10**6, options.seed, runners)
        sample = [one for one in drawn if one.name not in skipped][: options.count]
        left = [one for one in sample if one.name not in done]
        for row in decisions(gate, left, options.bench, runners):
            print(json.dumps(row), file=file, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=lambda name: Path(name).resolve())
    parser.add_argument("--library", type=Path, metavar="CLONE")
    parser.add_argument("--package")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=lambda name: Path(name).resolve(), metavar="FILE")
    parser.add_argument("--bench", action="append", default=[], metavar="REGEX")
    options = parser.parse_args()
    os.environ["LOADERBENCH_SIZE"] = "smoke"
    if options.count:
        with scratch_folder() as folder:
            source = options.library.resolve() if options.library else ChosenLibrary().clone
            git(folder, "clone", "--quiet", "--shared", str(source), "clone")
            os.chdir(folder / "clone")
            _plant_all(options, folder / "clone")
    print(score(_read(options.file)))


if __name__ == "__main__":
    main()
