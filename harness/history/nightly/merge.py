"""Joining the results of shards. Everything is checked before anything is written."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import notes
from harness.errors import UserError
from harness.folders import write_atomically
from harness.history import record
from harness.history.nightly import folder, stored

_PER_BENCHMARK = ("params", "version", "started_at", "duration", "profile")


def merge(shards: Sequence[Path], results: Path) -> list[str]:
    """Add the shards' results folders to `results`, and say what was done."""
    for shard in shards:
        if not (record.read(shard, record.Origin) and (shard / "benchmarks.json").exists()):
            raise UserError(f"{shard} is not a --results folder of `loaderbench nightly`.")
        if damaged := folder.damaged(shard):
            raise UserError(f"{damaged[0]} is damaged. Run that shard again, which sets it aside.")
        for what, read in (("library or size", _origin), ("benchmarks", stored.suite)):
            if read(shard) != read(shards[0]):
                raise _conflict(shards[0], shard, f"the {what}")
    with folder.held(results, _origin(shards[0])) as said:
        folders = [results, *shards]
        commits = _commits(shards, results)
        files = _joined(folders, "*/machine.json") | _joined(folders, stored.RESULT_FILES)
        folder.claim(results, _origin(shards[0]), stored.suite(shards[0]))
        for file in (file for shard in shards for file in shard.glob("notes/*.jsonl")):
            notes.add(results / "notes" / file.name, notes.read(file))
        newest = max((f for f in folders if (f / "benchmarks.json").exists()), key=_last_marked)
        write_atomically(results / "benchmarks.json", (newest / "benchmarks.json").read_text())
        for name, text in files.items():
            write_atomically(results / name, text)
        record.write(results, record.Commit, commits)
        kind: Any
        for kind in (record.Confirmation, record.Alarm):
            record.write(results, kind, dict.fromkeys(_by_date(folders, kind)))
        marks = {mark.case: mark for mark in _by_date(folders, record.Mark)}
        record.write(results, record.Mark, marks.values())
        return [*said, f"Merged {len(shards)} folders into {results}: {len(files)} files changed."]


def _conflict(one: Path, other: Path, what: str) -> UserError:
    return UserError(
        f"conflict: {one} and {other} differ in {what}. Nothing was merged. Run every shard from "
        "the same results, suite and clone, and give unlike machines different names."
    )


def _origin(shard: Path) -> record.Origin:
    return record.read(shard, record.Origin)[0]


def _by_date(folders: Sequence[Path], kind: Any) -> list[Any]:
    return sorted((e for each in folders for e in record.read(each, kind)), key=lambda e: e.date)


def _last_marked(results: Path) -> float:
    return max((mark.date for mark in record.read(results, record.Mark)), default=0)


def _commits(shards: Sequence[Path], results: Path) -> list[record.Commit]:
    longest = max(shards, key=lambda shard: len(record.read(shard, record.Commit)))
    commits = record.read(longest, record.Commit)
    for shard in shards:
        if (line := record.read(shard, record.Commit)) != commits[: len(line)]:
            raise _conflict(longest, shard, "the library's history")
    old = record.read(results, record.Commit)
    return old if old[: len(commits)] == commits else commits


def _joined(folders: Sequence[Path], pattern: str) -> dict[Path, str]:
    """The new text of each file that changes in the first folder."""
    changed = {}
    for name in sorted({file.relative_to(each) for each in folders for file in each.glob(pattern)}):
        first, *others = [each / name for each in folders if (each / name).exists()]
        text = first.read_text()
        for other in others:
            if (theirs := other.read_text()) != text:
                try:
                    text = _join(text, theirs)
                except ValueError as what:
                    raise _conflict(first, other, str(what)) from None
        if first != folders[0] / name or text != first.read_text():
            changed[name] = text
    return changed


def _join(text: str, other_text: str) -> str:
    one, other = json.loads(text), json.loads(other_text)
    if "results" not in one or "results" not in other:
        if one != other:
            raise ValueError("the hardware")
        return text
    if any(one[key] != other[key] for key in ("params", "commit_hash", "result_columns")):
        raise ValueError("the machine or the packages")
    ours = stored.rows(one)
    for name, row in stored.rows(other).items():
        joined = list((_join_rows(name, ours[name], row) if name in ours else row).values())
        while joined[-1] is None:
            joined.pop()
        one["results"][name] = joined
    return json.dumps(one)


def _join_rows(name: str, *rows: dict[str, Any]) -> dict[str, Any]:
    """The newer row, with the cases that only the older one ran."""
    old, new = sorted(rows, key=lambda row: row["started_at"] or 0)
    if old["version"] != new["version"]:  # measured again after the benchmark changed
        return new
    theirs, ours = (stored.arguments(row["params"] or []) for row in (old, new))
    for index, case in enumerate(ours):
        if case not in theirs:
            continue
        source = theirs.index(case)
        before = old["result"][source] if old["result"] else None
        after = new["result"][index] if new["result"] else None
        if stored.is_nan(before) or before == after:
            continue
        if not stored.is_nan(after):
            raise ValueError(name + case)
        for column in new.keys() - _PER_BENCHMARK:
            if old[column] or new[column]:
                new[column] = new[column] or [None] * len(ours)
                new[column][index] = old[column][source] if old[column] else None
    return new
