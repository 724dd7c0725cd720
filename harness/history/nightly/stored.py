"""Reading asv's results, case by case."""

import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.history import names

RESULT_FILES = "*/" + "[0-9a-f]" * 8 + "-*.json"
# Commit, then case, then its number, or None if it failed or was skipped.
Values = dict[str, dict[str, float | None]]


@dataclass(frozen=True)
class Case:
    benchmark: str
    arguments: str  # in brackets, or empty
    version: str
    timed: bool
    unit: str

    @property
    def name(self) -> str:
        return self.benchmark + self.arguments

    @property
    def note(self) -> str:
        """Its name in the notes."""
        return self.benchmark.rpartition(".")[0] + self.arguments

    @property
    def pattern(self) -> str:
        return f"^{re.escape(self.name)}$"

    @property
    def control(self) -> bool:
        return names.is_control(self.benchmark)

    def shard(self, count: int) -> int:
        """From the name alone, so that adding a benchmark moves no other to another machine."""
        return zlib.crc32(self.benchmark.encode()) % count + 1


def load(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())


def arguments(params: Sequence[Sequence[str]]) -> list[str]:
    return [names.brackets(values) for values in itertools.product(*params)]


def suite(results: Path) -> list[Case]:
    return [
        Case(name, each, benchmark["version"], benchmark["type"] == "time", benchmark["unit"])
        for name, benchmark in load(results / "benchmarks.json").items()
        if name != "version"
        for each in arguments(benchmark["params"])
    ]


def rows(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each benchmark's columns, by name."""
    columns = result["result_columns"]
    return {
        name: dict(itertools.zip_longest(columns, row)) for name, row in result["results"].items()
    }


def cells(result: dict[str, Any]) -> Iterator[tuple[str, str, float | None]]:
    """Name, version and value of each case. None is a failure; NaN was skipped, or not run."""
    for name, row in rows(result).items():
        each = arguments(row["params"] or [])
        for brackets, value in zip(each, row["result"] or [None] * len(each), strict=True):
            yield name + brackets, row["version"], value


def is_nan(value: float | None) -> bool:
    return value is not None and math.isnan(value)
