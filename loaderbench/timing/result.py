"""The base of every result: a frozen dataclass that also reads as a mapping and saves as JSON."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass(frozen=True, repr=False)
class Result(Mapping[str, Any]):
    """A frozen dataclass whose public fields read as a mapping, and save as JSON."""

    def __getitem__(self, key: str) -> Any:
        if key not in list(self):
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in fields(self) if not field.name.startswith("_"))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # IPython would print it as any other mapping

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain JSON values, with None for NaN."""
        return {"version": VERSION, **_plain(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON."""
        Path(path).write_text(json.dumps(self.to_dict(), indent=1) + "\n")


def _plain(value: Any) -> Any:
    """Turn nested results into dicts and lists, and NaN or infinity into None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
