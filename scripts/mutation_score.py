"""How many one-line bugs the gate stops, with no timing and at the smoke size.

    python -m scripts.mutation_score FILE [--library CLONE] [--count N] [--seed N] [--skip FILE]

It plants each bug of a seeded sample in a copy of the clone, or else of the bundled library, and
adds the gate's decision to FILE. A run can be resumed. `--skip` leaves out another sample's bugs,
and `--count 0` only prints the score. A line of FILE may be given a reason as `equivalent`, where
the bug can change nothing that a user gets.
"""

import argparse
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench.folders import scratch_folder
from loaderbench.gate.engine import Gate
from loaderbench.gate.suites.asv import AsvSuite
from loaderbench.git import git
from loaderbench.project.library import ChosenLibrary, choose
from scripts import mutants
from scripts.mutants import Mutant

Row = dict[str, Any]
TIMEOUT = 10  # seconds for a step, times the gate's patience. Some bugs loop for ever


def decisions(gate: Gate, sample: Sequence[Mutant], patterns: Sequence[str]) -> Iterator[Row]:
    """Plant each bug in turn in the gate's clone, and yield the gate's decision on it.

    One case that is worse decides, so the likeliest go first: the one that stopped the last bug in
    the same class or function, then the scenarios, and then all that match.
    """
    clone, last = gate.repository.clone, dict[tuple[str, str], str]()
    base = git(clone, "rev-parse", "HEAD")
    with gate.sides(base):
        every = gate.cases(patterns, revisions=[base])
        scenarios = [name for name in every if gate.listed[name].is_scenario]
        for mutant in sample:
            file, owner = clone / mutant.file, (mutant.file, mutant.owner)
            original = file.read_bytes()
            file.write_bytes(mutant.content)
            try:
                stages = [[last[owner]]] if owner in last else []
                with gate.sides(base, None):
                    for names in [*stages, scenarios, *([every] if every != scenarios else [])]:
                        result = gate.compare(base, None, names, timing=False, enough=1)
                        if result.exit_code() == 1:
                            break
            finally:
                file.write_bytes(original)
            by = next((case.name for case in result.cases if case.worse), None)
            last |= {owner: by} if by else {}
            yield {"bug": mutant.name, "commit": base[:8], "decision": result.decision, "by": by}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--library", type=Path, metavar="CLONE")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip", type=Path, metavar="FILE")
    parser.add_argument("--bench", action="append", default=[], metavar="REGEX")
    options = parser.parse_args()
    os.environ["LOADERBENCH_SIZE"] = "smoke"
    done, skipped = ({row["bug"] for row in _read(file)} for file in (options.file, options.skip))
    if options.count:
        with scratch_folder() as folder:
            source = options.library.resolve() if options.library else ChosenLibrary().clone
            git(folder, "clone", "--quiet", "--shared", str(source), "clone")
            library = choose(folder / "clone")
            drawn = mutants.sample(library.clone, library.package, 10**6, options.seed)
            sample = [one for one in drawn if one.name not in skipped][: options.count]
            with library.gate() as gate, options.file.open("a") as file:
                assert isinstance(gate.suite, AsvSuite)
                gate = replace(gate, suite=replace(gate.suite, default_timeout=TIMEOUT))
                left = [one for one in sample if one.name not in done]
                for row in decisions(gate, left, options.bench):
                    print(json.dumps(row), file=file, flush=True)
    print(score(_read(options.file)))


if __name__ == "__main__":
    main()
