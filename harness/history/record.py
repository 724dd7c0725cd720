"""Our own files in a results folder: commits, paired confirmations, alarms and marks.

They hold one JSON object a line and end in .jsonl, since asv takes every .json for a result.
Dates are in seconds since 1970, hashes are whole, and cases have asv's names.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from harness.errors import UserError
from harness.folders import write_atomically
from harness.history.choice import PINS
from harness.history.git import git

VERSION = 1
_CODE = (*PINS, "configs", ":!*.md", ":!*.rst")
_PULL_REQUEST = re.compile(r"^Merge pull request #([0-9]{1,9})\b|\(#([0-9]{1,9})\)\s*$")


@dataclass(frozen=True)
class Origin:
    """What every number in the folder was measured on."""

    FILE: ClassVar = "origin.jsonl"
    library: str
    size: str


@dataclass(frozen=True)
class Commit:
    """They are stored in first-parent order, oldest first."""

    FILE: ClassVar = "commits.jsonl"
    hash: str
    date: int  # the author's, as in asv's results
    pull_request: int | None
    passed_over: bool  # the library's code and configs are those of its parent


@dataclass(frozen=True)
class Confirmation:
    """One case of a paired comparison. The ratio is head / base, and None if there is none.

    Of two on the same commits and case, the later one holds.
    """

    FILE: ClassVar = "confirmations.jsonl"
    base: str
    head: str
    case: str
    ratio: float | None
    low: float | None
    high: float | None
    verdict: str  # as in `loaderbench compare`
    output_changed: bool
    machine: str
    date: int


@dataclass(frozen=True)
class Alarm:
    """A case that got worse after `base`, by `head`. Once recorded it is known."""

    FILE: ClassVar = "alarms.jsonl"
    base: str
    head: str
    case: str
    kind: str  # "slower", "output changed", "failed", "stopped" or "wrong"
    ratio: float | None
    machine: str
    date: int


@dataclass(frozen=True)
class Mark:
    """The commit up to which a case has been checked: the base of its next comparison."""

    FILE: ClassVar = "marks.jsonl"
    case: str
    commit: str
    value: float | None  # None if it gave no number there
    date: float


Entry = TypeVar("Entry", Origin, Commit, Confirmation, Alarm, Mark)
KINDS: tuple[Any, ...] = (Origin, Commit, Confirmation, Alarm, Mark)


def _fits(value: object, wanted: Any) -> bool:
    return isinstance(value, wanted) or (isinstance(value, int) and isinstance(0.0, wanted))


def _parse(kind: type[Entry], line: str, file: Path) -> Entry | None:
    try:
        content = json.loads(line)
        if content.pop("version") > VERSION:
            raise UserError(f"{file} was written by a newer loaderbench. Upgrade to read it.")
        types = kind.__annotations__
        if all(_fits(value, types[name]) for name, value in content.items()):
            return kind(**content)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    return None


def lines(results: Path, kind: type[Entry]) -> list[Entry | None]:
    """Every line of a file, with None for one that is damaged."""
    file = results / kind.FILE
    text = file.read_text("utf-8", errors="replace") if file.exists() else ""
    return [_parse(kind, line, file) for line in text.splitlines()]


def read(results: Path, kind: type[Entry]) -> list[Entry]:
    return [entry for entry in lines(results, kind) if entry]


def write(results: Path, kind: type[Entry], entries: Iterable[Entry]) -> None:
    text = "".join(json.dumps({"version": VERSION, **asdict(entry)}) + "\n" for entry in entries)
    write_atomically(results / kind.FILE, text)


def add(results: Path, kind: type[Entry], entries: Iterable[Entry]) -> None:
    present = read(results, kind)
    merged = list(dict.fromkeys(present + list(entries)))
    if merged != present:
        write(results, kind, merged)


def commits_of(clone: Path) -> list[Commit]:
    """The first-parent history of the clone's HEAD, oldest first."""
    log = "log", "--first-parent", "--no-show-signature", "--reverse"
    changed = set(git(clone, *log, "--format=%H", "HEAD", "--", *_CODE).split())
    commits = []
    for line in git(clone, *log, "--format=%H %at %s", "HEAD", "--").split("\n"):
        commit, date, subject = line.split(" ", 2)
        number = _PULL_REQUEST.search(subject)
        pull_request = int(number[1] or number[2]) if number else None
        commits.append(Commit(commit, int(date), pull_request, commit not in changed))
    return commits


def save_commits(results: Path, clone: Path) -> list[Commit]:
    """Record the clone's history. What lies before a shallow clone's first commit is kept."""
    commits, old = commits_of(clone), read(results, Commit)
    header = git(clone, "cat-file", "commit", commits[0].hash).partition("\n\n")[0]
    if parent := re.search(r"^parent (\w+)", header, re.MULTILINE):  # it was cut off here
        hashes = [commit.hash for commit in old]
        if commits[0].hash in hashes:
            commits = old[: hashes.index(commits[0].hash) + 1] + commits[1:]
        elif parent[1] in hashes:
            commits = old[: hashes.index(parent[1]) + 1] + commits
        else:
            present = {commit.hash for commit in commits}
            commits = [commit for commit in old if commit.hash not in present] + commits
    if commits != old:
        write(results, Commit, commits)
    return commits
