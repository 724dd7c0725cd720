"""Running the gate and pytest in another project's clone, by the commands that its users type."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from loaderbench import clock


class PytestRun(NamedTuple):
    """Whether all tests passed, and how long they took."""

    passed: bool
    seconds: float


def run_the_tests(
    clone: Path, package: str, *options: str, timeout: float | None = None
) -> PytestRun:
    """Run pytest on the clone's own copy of the folder `package`."""
    # With no bytecode on the disk, an edit within the same second cannot go unseen.
    variables = {"PYTHONPATH": str((clone / package).parent), "PYTHONDONTWRITEBYTECODE": "1"}
    command, began = [sys.executable, "-m", "pytest", *options], clock.monotonic()
    done = subprocess.run(
        command, cwd=clone, env=os.environ | variables, capture_output=True, timeout=timeout
    )
    return PytestRun(done.returncode == 0, round(clock.monotonic() - began, 1))


def compare(clone: Path, *arguments: str) -> dict[str, Any]:
    """Run `loaderbench compare`, and return its decision, its seconds and its answer."""
    command = [sys.executable, "-P", "-m", "loaderbench", "compare", "--json", *arguments]
    began = clock.monotonic()
    done = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    result = json.loads(done.stdout or "{}")
    return {
        "decision": result.get("decision", "no answer"),
        "seconds": round(clock.monotonic() - began, 1),
        "answer": result.get("answer") or done.stderr.strip().splitlines()[-1],
    }
