"""Why a case was skipped or failed. asv stores only that it was, so the reasons lie beside it.

There is one file a commit, in the folder `notes` of the results, with one JSON object a line.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.errors import Skip
from harness.folders import write_atomically

VERSION = 1


@dataclass(frozen=True)
class Note:
    case: str  # module.Class(parameters): a benchmark's name without its method
    outcome: str  # "skipped" or "failed"
    reason: str

    def line(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}) + "\n"


def explain(error: BaseException) -> str:
    """The error in one line, without the paths of this machine."""
    text = str(error) if isinstance(error, Skip) else f"{type(error).__name__}: {error}"
    # torch puts a worker's whole traceback into the message; its last line is the cause.
    lines = text.strip().splitlines()
    line = lines[-1] if "Traceback (most recent" in text else " ".join(" ".join(lines).split())
    return re.sub(r"(?<![\w./])/(?!dev/shm)(?:[^/'\"\n:,()]+/)+", "", line)[:300]


def record(case: str, error: BaseException) -> None:
    """Hand the error to the asv plugin, if that is who runs the case."""
    if pending := os.environ.get("LOADERBENCH_NOTES"):
        outcome = "skipped" if isinstance(error, Skip) else "failed"
        with open(pending, "a") as file:
            file.write(Note(case, outcome, explain(error)).line())


def path(results: Path, commit: str) -> Path:
    return results / "notes" / f"{commit[:8]}.jsonl"


def read(file: Path) -> dict[str, Note]:
    """The latest note on each case. It holds only while the stored result is not a number."""
    found = {}
    for line in file.read_text(errors="replace").splitlines() if file.exists() else []:
        try:
            content = json.loads(line)
            if content.pop("version") == VERSION:
                found[content["case"]] = Note(**content)
        except (ValueError, TypeError, KeyError, AttributeError):
            continue  # cut short by a kill
    return found


def add(file: Path, new: Mapping[str, Note]) -> None:
    merged = {**read(file), **new}
    write_atomically(file, "".join(merged[case].line() for case in sorted(merged)))
