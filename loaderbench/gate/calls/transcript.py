"""A transcript holds the snapshots of some calls of one run, on the disk, to be compared later."""

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

MOST_BYTES = 2_000_000_000  # in one transcript. Later snapshots count as unread


class Entry(NamedTuple):
    """Names one snapshot in a run."""

    site: str
    call: int  # counted from 0 at each site
    part: str  # "result", "state", "printed", "files" or "item"
    item: int = 0  # the position of an iterator's item


class Unread:
    """Stands for a value that was too large to be read, or could not be."""


class Transcript:
    """A database of snapshots, so that a million of them take no memory."""

    def __init__(self, file: str) -> None:
        self._file, self._bytes = file, 0
        self._database = sqlite3.connect(file)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS "
            "snapshots (site, call, part, item, content, PRIMARY KEY (site, call, part, item))"
        )

    def add(self, entry: Entry, content: bytes) -> None:
        self._bytes += len(content)
        row = *entry, content if self._bytes <= MOST_BYTES else b""
        self._database.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?, ?)", row)

    def close(self) -> None:
        self._database.commit()
        self._database.close()

    def content(self, entry: Entry) -> bytes | None:
        """Return a snapshot's bytes, or None if this run has no such entry."""
        query = "SELECT content FROM snapshots WHERE (site, call, part, item) = (?, ?, ?, ?)"
        row = self._database.execute(query, entry).fetchone()
        return row[0] if row else None

    def entries(self, site: str) -> Iterator[tuple[Entry, bytes]]:
        """Yield a site's entries call by call, each with its bytes."""
        query = "SELECT * FROM snapshots WHERE site = ? ORDER BY call, part, item"
        for *entry, content in self._database.execute(query, [site]):
            yield Entry(*entry), content

    def items(self, entry: Entry) -> list[Any]:
        """Return the items that were taken from the iterator which is this entry's result."""
        query = "SELECT content FROM snapshots WHERE (site, call, part) = (?, ?, 'item')"
        rows = self._database.execute(f"{query} ORDER BY item", entry[:2])
        return [loaded(content) for (content,) in rows]


def loaded(content: bytes) -> Any:
    """Return the value in a snapshot, or the class `Unread`."""
    try:
        return pickle.loads(content)
    except Exception:
        return Unread
