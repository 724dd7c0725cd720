"""A benchmark with one set of parameters, as asv names it, and the patterns that select it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import UserError

LONGEST_PATTERN = 10_000


@dataclass(frozen=True, order=True)
class Case:
    benchmark: str  # module.Class.method
    params: tuple[str, ...] = ()  # as Python writes them
    param_names: tuple[str, ...] = ()
    version: str = ""
    unit: str = ""
    timed: bool = False

    @classmethod
    def listed(cls, entry: Mapping[str, Any], params: tuple[str, ...]) -> "Case":
        """From the benchmark's entry in benchmarks.json."""
        names, timed = tuple(entry.get("param_names", ())), entry["type"] == "time"
        return cls(entry["name"], params, names, entry["version"], entry["unit"], timed)

    @property
    def name(self) -> str:
        return self.benchmark + brackets(self.params)

    @property
    def group(self) -> str:
        return self.benchmark.rpartition(".")[0]

    @property
    def name_in_notes(self) -> str:
        return self.group + brackets(self.params)

    @property
    def label(self) -> str:
        return ", ".join(value.strip("'") for value in self.params)

    @property
    def settings(self) -> dict[str, str]:
        values = (value.strip("'") for value in self.params)
        return dict(zip(self.param_names, values, strict=False))

    @property
    def named_label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    @property
    def is_check(self) -> bool:
        """Any value above 0 is a fault."""
        return self.unit in ("error", "errors")

    @property
    def revision(self) -> int:
        """From 2 on, the version starts with it."""
        return int(later[1]) if (later := re.match(r"r(\d+)-", self.version)) else 1


def is_control(name: str) -> bool:
    """Whether a benchmark or case never calls the library."""
    return ".Control" in name


def is_count(name: str) -> bool:
    """Counts explain a step. They raise no alarm, since time can go the other way."""
    return name.startswith("work.")


def brackets(params: Sequence[str]) -> str:
    return f"({', '.join(params)})" if params else ""


def matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(re.search(pattern, name) for pattern in patterns)


def check_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if len(pattern) > LONGEST_PATTERN:
            raise UserError(f"a pattern is over {LONGEST_PATTERN:,} characters. Give several.")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(
                f"{pattern!r:.200} is not a regular expression ({error}). Put \\ before ( and )."
            ) from None
