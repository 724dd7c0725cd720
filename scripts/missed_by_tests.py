"""How many of the one-line bugs that a project's tests miss are stopped by comparing their calls.

    python -m scripts.missed_by_tests FILE CLONE PACKAGE [--count N] [--seed N]

It plants each bug of a seeded sample in a copy of the clone, and runs pytest. Where that passes, it
adds the gate's decision, with no timing, to the bug's line in FILE. A run can be resumed. A line of
FILE may be given a reason as `equivalent`, where the bug can change nothing that a user gets.
"""

import argparse
import json
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

from loaderbench.folders import scratch_folder
from loaderbench.git import git
from scripts import mutants
from scripts.as_a_user import compare, run_the_tests
from scripts.mutants import Mutant

Row = dict[str, Any]
PATIENCE = 5  # times as long as the tests usually take. Some bugs loop for ever


def judged(clone: Path, package: str, bug: Mutant, seconds: float) -> Row:
    """Plant a bug, and say whether the tests, which usually take `seconds`, or the gate stop it."""
    row = {"bug": bug.name, "commit": git(clone, "rev-parse", "--short=8", "HEAD")}
    (clone / bug.file).write_bytes(bug.content)
    try:
        if not run_the_tests(clone, package, "-x", timeout=PATIENCE * seconds).passed:
            return row | {"own_tests": "fail"}
        return row | {"own_tests": "pass"} | compare(clone, "HEAD", "--no-timing")
    except subprocess.TimeoutExpired:
        return row | {"own_tests": "fail"}
    finally:
        git(clone, "checkout", "--quiet", "--", bug.file)


def summary(rows: list[Row]) -> str:
    missed = [row for row in rows if row["own_tests"] == "pass"]
    real = Counter(row["decision"] for row in missed if not row.get("equivalent"))
    return (
        f"The tests miss {len(missed)} of {len(rows)} bugs, of which "
        f"{len(missed) - real.total()} are equivalent. The others get {dict(real)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("clone", type=Path)
    parser.add_argument("package")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.file.touch()
    rows = [json.loads(line) for line in given.file.read_bytes().splitlines()]
    with scratch_folder() as folder, given.file.open("a") as file:
        clone = folder / "clone"
        git(folder, "clone", "--quiet", "--shared", str(given.clone.resolve()), clone.name)
        if not (usual := run_the_tests(clone, given.package)).passed:
            raise SystemExit(f"The tests of {given.clone} fail with no bug planted.")
        for bug in mutants.sample(clone, given.package, given.count, given.seed):
            if all(row["bug"] != bug.name for row in rows):
                rows.append(judged(clone, given.package, bug, usual.seconds))
                print(json.dumps(rows[-1]), file=file, flush=True)
    print(summary(rows))


if __name__ == "__main__":
    main()
