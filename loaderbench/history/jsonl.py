"""Files with one versioned JSON object a line, each a frozen dataclass."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import TypeAdapter

from loaderbench.errors import UserError
from loaderbench.folders import write_atomically


@dataclass(frozen=True)
class Entry:
    """One line of such a file. A subclass adds the fields."""

    FILE: ClassVar[str]  # in a results folder, where asv would take any .json for a result
    VERSION: ClassVar = 1  # that of new lines. A field that older lines lack has a default

    def line(self) -> bytes:
        return json.dumps({"version": self.VERSION, **asdict(self)}).encode() + b"\n"


Kind = TypeVar("Kind", bound=Entry)
_adapter: Any = cache(TypeAdapter)


def _parsed(file: Path, kind: type[Kind]) -> list[tuple[bytes, Kind | None]]:
    """Return each line of a file with its entry, or with None if the line is damaged."""

    def parse(line: bytes) -> Kind | None:
        try:
            content = json.loads(line)
            if content["version"] > kind.VERSION:
                raise UserError(f"{file} was written by a newer loaderbench. Upgrade to read it.")
            return _adapter(kind).validate_python(content)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None

    lines = file.read_bytes().splitlines() if file.exists() else []
    return [(line + b"\n", parse(line)) for line in lines if line.strip()]


def read(file: Path, kind: type[Kind]) -> list[Kind]:
    """Return the entries on the sound lines. `is_damaged` tells whether there are others."""
    return [entry for _, entry in _parsed(file, kind) if entry]


def is_damaged(file: Path, kind: type[Entry]) -> bool:
    return not all(entry for _, entry in _parsed(file, kind))


def write(file: Path, kind: type[Kind], entries: Iterable[Kind]) -> None:
    """Replace a file's entries, leaving out repeats.

    An entry that is there already keeps its line as it is, even one in an older format.
    """
    present = {entry.line(): line for line, entry in _parsed(file, kind) if entry}
    content = b"".join(present.get(line, line) for line in dict.fromkeys(map(Entry.line, entries)))
    if content != (file.read_bytes() if file.exists() else b""):
        write_atomically(file, content.decode())
