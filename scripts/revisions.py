"""Check that each benchmark still measures what it did when its revision was recorded.

    python -m scripts.revisions [--record] [--bench REGEX]

It exits with 1, and names the revisions to raise, if a case's data, calls, output or conditions
differ from benchmarks/revisions.json. `--record` takes in new cases and raised revisions.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from loaderbench.folders import SUITE
from loaderbench.process import thread_limits
from loaderbench.project.library import ChosenLibrary

RECORDED = SUITE / "benchmarks/revisions.json"
Cases = dict[str, dict[str, int | str]]  # each case's revision, and a digest of each aspect


def observed(pattern: str) -> Cases:
    """Run the matching cases, and return their digests.

    They run with the bundled library's pinned packages, so that no upgrade changes a digest.
    """
    python, environment = ChosenLibrary().interpreter()
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, str(Path(__file__).with_name("observe_cases.py")), pattern]
        subprocess.run(command, cwd=scratch, env=environment | thread_limits(), check=True)
        return json.loads(Path(scratch, "cases.json").read_bytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--bench", default="", metavar="REGEX")
    options = parser.parse_args()
    recorded: Cases = json.loads(RECORDED.read_bytes())
    if not (cases := observed(options.bench)):
        sys.exit(f"no case with a declared revision matches {options.bench!r}")

    changed: dict[tuple[str, int], set[str]] = defaultdict(set)
    new = []
    for case, now in cases.items():
        before = recorded.get(case)
        if before is None or int(now["revision"]) > int(before["revision"]):
            new.append(case)
        elif now != before:
            aspects = {aspect for aspect in now if now[aspect] != before[aspect]}
            changed[case.partition("(")[0], int(before["revision"])] |= aspects
    for (benchmark, revision), aspects in changed.items():
        what = ", ".join(sorted(aspects))
        print(f"Raise the revision of {benchmark} to {revision + 1}. Changed: {what}.")
    if new and options.record:
        recorded |= {case: cases[case] for case in new}
        lines = (f"  {json.dumps(case)}: {json.dumps(recorded[case])}" for case in sorted(recorded))
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    elif new:
        print(f"Not recorded: {', '.join(new)}. Run: python -m scripts.revisions --record")
    print(f"{len(cases)} cases checked.")
    return int(bool(changed or (new and not options.record)))


if __name__ == "__main__":
    sys.exit(main())
