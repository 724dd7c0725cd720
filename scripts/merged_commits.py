"""What the gate says of the commits that a project really merged.

    python -m scripts.merged_commits FILE CLONE PACKAGE [--count N] [-- OPTIONS OF COMPARE]

It compares each of the latest commits that change the folder PACKAGE with its first parent, in a
copy of the clone at that commit, and adds the answer to FILE. A run can be resumed. A line of FILE
may be given `"harmless": true`, where the commit changes nothing for a user.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from loaderbench.folders import scratch_folder
from loaderbench.git import git
from scripts.as_a_user import compare, run_the_tests

Row = dict[str, Any]


def judged(clone: Path, commit: str, options: list[str]) -> Row:
    """Check a commit out, and compare it with its first parent."""
    git(clone, "checkout", "--quiet", "--force", "--detach", commit)
    return {"commit": commit[:8]} | compare(clone, "HEAD^", "HEAD", *options)


def summary(rows: list[Row]) -> str:
    decisions = Counter(row["decision"] for row in rows)
    harmless = [row["decision"] for row in rows if row.get("harmless")]
    return (
        f"{len(rows)} commits: {dict(decisions)}. Of {len(harmless)} harmless ones, "
        f"{harmless.count('do not merge')} are blocked. "
        f"The median takes {median(row['seconds'] for row in rows)} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("clone", type=Path)
    parser.add_argument("package")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("options", nargs="*")
    given = parser.parse_intermixed_args()
    given.file.touch()
    rows = [json.loads(line) for line in given.file.read_bytes().splitlines()]
    latest = "log", "--first-parent", "--format=%H", f"--max-count={given.count}"
    commits = git(given.clone, *latest, "--", f":(glob){given.package}/**/*.py").split()
    with scratch_folder() as folder, given.file.open("a") as file:
        git(folder, "clone", "--quiet", "--shared", str(given.clone.resolve()), "clone")
        for commit in commits:
            if all(row["commit"] != commit[:8] for row in rows):
                rows.append(judged(folder / "clone", commit, given.options))
                print(json.dumps(rows[-1]), file=file, flush=True)
        plain = run_the_tests(folder / "clone", given.package)
    if not rows:
        raise SystemExit(f"No commit of {given.clone} changes {given.package}.")
    print(summary(rows), f"A plain run of the tests takes {plain.seconds} s.")


if __name__ == "__main__":
    main()
