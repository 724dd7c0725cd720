"""Joining the results of shards. Everything is checked before anything is written."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loaderbench.cases import brackets
from loaderbench.errors import UserError
from loaderbench.history.entries import (
    Baseline,
    CheckResults,
    Commit,
    Confirmation,
    ExactEvidence,
    Origin,
    ReportedFinding,
    joined,
)
from loaderbench.history.rows import ResultFile, Row
from loaderbench.history.store import LISTING, MACHINE_FILES, RESULT_FILES, Store

# The columns of asv's rows that have one value for a whole benchmark. The others have one a case.
_PER_BENCHMARK = ("params", "version", "started_at", "duration", "profile")


def merge(shards: Sequence[Store], target: Store, trusted: bool = False) -> list[str]:
    """Add the shards to `target`, and return sentences on what was done.

    With `trusted`, results in `target` that have no recorded origin are taken to be of the same.
    """
    first, stores = shards[0], [target, *shards]
    for shard in shards:
        if damaged := shard.damaged():
            file = shard.folder / damaged[0]
            raise UserError(f"{file} is damaged. Run that shard again, which sets it aside.")
        if not (shard.read(Origin) and shard.suite()):
            raise UserError(f"{shard.folder} is not a --results folder of `loaderbench nightly`.")
        if shard.read(Origin) != first.read(Origin):
            raise _conflict(first.folder, shard.folder, "the library or size")
        if shard.suite() != first.suite():
            raise _conflict(first.folder, shard.folder, "the benchmarks")
    with target.opened_for(origin := first.read(Origin)[0]) as said:
        commits = _commits(shards, target)
        files = _joined(stores, MACHINE_FILES) | _joined(stores, RESULT_FILES)
        target.claim(origin, first.suite(), trusted)
        for shard in shards:
            target.add(Row, shard.read(Row))
            for name in shard.names("notes/*.jsonl"):
                target.add_notes(name.stem, shard.notes(name.stem).values())
        target.save(LISTING, max(filter(Store.suite, stores), key=_last_checked).load(LISTING))
        for name, content in files.items():
            target.save(name, content)
        for shard in shards:
            target.add(Row, _replaced(shard, target))
        target.write(Commit, commits)
        for kind in Confirmation, ExactEvidence, CheckResults, ReportedFinding:
            target.write(kind, _by_date(stores, kind))
        target.write(Baseline, {each.case: each for each in _by_date(stores, Baseline)}.values())
    done = f"Merged {len(shards)} folders into {target.folder}: {len(files)} files changed."
    return [*said, done]


def _conflict(one: Path, other: Path, what: str) -> UserError:
    """Return the error for two folders or files that disagree in `what`."""
    return UserError(
        f"conflict: {one} and {other} differ in {what}. Nothing was merged. Run every shard from "
        "the same results, suite and clone, and give unlike machines different names."
    )


def _by_date(stores: Sequence[Store], kind: Any) -> list[Any]:
    """Return all the stores' entries of one kind, oldest first."""
    return sorted((entry for store in stores for entry in store.read(kind)), key=lambda e: e.date)


def _last_checked(store: Store) -> float:
    """Return when a store's baselines last moved, or 0 if it has none."""
    return max((baseline.date for baseline in store.read(Baseline)), default=0)


def _replaced(shard: Store, target: Store) -> Iterator[Row]:
    """Yield the shard's rows in whose place the target kept a row of another revision."""
    for name, result in shard.results():
        kept = ResultFile(**target.load(name)).rows
        for key, row in result.rows.items():
            if row.columns["version"] != kept[key].columns["version"]:
                yield row


def _commits(shards: Sequence[Store], target: Store) -> list[Commit]:
    """Return the target's commits joined with the shards', which must agree with each other."""
    longest = max(shards, key=lambda shard: len(shard.read(Commit)))
    commits, recorded = longest.read(Commit), target.read(Commit)
    for shard in shards:
        if (line := shard.read(Commit)) != commits[: len(line)]:
            raise _conflict(longest.folder, shard.folder, "the library's history")
    # Shards that began from an empty folder, with a shallow clone, know only the newest commits.
    whole = not recorded or commits[:1] == recorded[:1]
    return joined(recorded, commits, "" if whole else "unknown") if commits else recorded


def _joined(stores: Sequence[Store], pattern: str) -> dict[Path, dict[str, Any]]:
    """Join the stores' files that match `pattern`, and return those that change in the first."""
    changed = {}
    for name in sorted({name for store in stores for name in store.names(pattern)}):
        first, *others = [store for store in stores if store.load(name)]
        content = first.load(name)
        for other in others:
            try:
                content = _join(content, other.load(name))
            except ValueError as what:
                raise _conflict(first.folder / name, other.folder / name, str(what)) from None
        if content != stores[0].load(name):
            changed[name] = content
    return changed


def _join(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Join two versions of one of asv's files. A ValueError names what they disagree in."""
    if one == other:
        return one
    if "results" not in one:
        raise ValueError("the hardware")
    if any(one[key] != other[key] for key in ("params", "commit_hash", "result_columns")):
        raise ValueError("the machine or the packages")
    ours = ResultFile(**one).rows
    for name, row in ResultFile(**other).rows.items():
        values = list((_join_rows(ours[name], row) if name in ours else row.columns).values())
        while values[-1] is None:  # asv leaves out the empty columns at a row's end
            values.pop()
        one["results"][name] = values
    return one


def _tried(row: Row) -> dict[tuple[str, ...], float | None]:
    """Return the result of each case of a row that was run: a number, or None for a failure."""
    results = row.column("result").items()
    return {params: value for params, value in results if value is None or not math.isnan(value)}


def _join_rows(*rows: Row) -> dict[str, Any]:
    """Return the columns of the newer of two rows, with the cases that only the older one ran."""
    old, new = sorted(rows, key=lambda row: row.columns["started_at"] or 0)
    if old.columns["version"] != new.columns["version"]:  # measured again at a new revision
        return new.columns
    theirs, ours = _tried(old), _tried(new)
    for params in theirs.keys() & ours.keys():
        if theirs[params] != ours[params]:
            raise ValueError(new.benchmark + brackets(params))
    columns, added = dict(new.columns), theirs.keys() - ours.keys()
    for name in columns.keys() - _PER_BENCHMARK:
        before, after = old.column(name), new.column(name)
        values = [(before if params in added else after)[params] for params in after]
        columns[name] = values if any(value is not None for value in values) else None
    return columns
