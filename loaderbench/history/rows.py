"""asv's result files: a row for each benchmark, and in it a point for each case."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel

from loaderbench.cases import Case
from loaderbench.history.entries import Note
from loaderbench.history.jsonl import Entry
from loaderbench.history.variants import named

NO_REASON = "It timed out or crashed, and left no message."


def note_on(case: Case, notes: Mapping[str, Note]) -> Note | None:
    """Return the note that says why a case gave no number, if there is one.

    Our base classes write one note for a whole class, since all of its methods share one workload.
    """
    return notes.get(named(case.name_in_notes, case.variant)) or notes.get(case.name)


class Setup(NamedTuple):
    """A machine with one environment of packages. Numbers are comparable only within one."""

    machine: str
    hardware: str
    environment: str


class Point(NamedTuple):
    """The result of one case at one commit."""

    outcome: str  # "ok", "skipped" or "failed"
    value: float = math.nan
    low: float = math.nan  # the quartiles
    high: float = math.nan
    reason: str = ""


@dataclass(frozen=True)
class Row(Entry):
    """The results of one benchmark at one commit, as asv stores them.

    asv keeps only the latest version of a row, so those that it replaces go to `FILE`.
    """

    FILE: ClassVar = "superseded.jsonl"
    commit: str
    date: float | None  # asv's dates are in milliseconds
    setup: Setup
    benchmark: str
    columns: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)  # of asv's matrix

    def column(self, name: str) -> dict[tuple[str, ...], Any]:
        """Return one column's values, by the parameters of each case.

        In the column "result", None is a failure, and NaN is a case that was skipped or not
        selected.
        """
        cases = list(itertools.product(*self.columns["params"] or []))
        return dict(zip(cases, self.columns.get(name) or [None] * len(cases), strict=True))

    def points(
        self, notes: Mapping[str, Note], variant: str = ""
    ) -> Iterator[tuple[tuple[str, ...], Point]]:
        """Yield the parameters and the result of each case that was run.

        Only its note tells a skipped case from one that was not selected.
        """
        lows, highs = self.column("stats_q_25"), self.column("stats_q_75")
        for params, value in self.column("result").items():
            if value is not None and math.isfinite(value):
                low = value if lows[params] is None else lows[params]
                high = value if highs[params] is None else highs[params]
                yield params, Point("ok", value, low, high)
                continue
            outcome = "failed" if value is None else "skipped"
            note = note_on(Case(self.benchmark, params, variant=variant), notes)
            if note and note.outcome == outcome:
                yield params, Point(outcome, reason=sys.intern(note.reason))
            elif value is None:
                yield params, Point(outcome, reason=NO_REASON)


class ResultFile(BaseModel, extra="allow"):
    """One of asv's result files: one commit on one machine, in one environment."""

    commit_hash: str
    env_name: str
    date: int | float | None
    params: dict[str, Any]
    python: str
    requirements: dict[str, Any]
    env_vars: dict[str, str] = {}
    result_columns: list[str]
    results: dict[str, list[Any]]
    version: Literal[2]

    @property
    def rows(self) -> dict[str, Row]:
        """The file's rows, by the name of each benchmark."""
        about, names = self.params, self.result_columns
        hardware = about.get("cpu"), f"{about.get('num_cpu', '?')} cores", about.get("ram")
        setup = Setup(about["machine"], ", ".join(filter(None, hardware)), self.env_name)
        columns = {name: itertools.zip_longest(names, row) for name, row in self.results.items()}
        return {
            name: Row(self.commit_hash, self.date, setup, name, dict(pairs), self.env_vars)
            for name, pairs in columns.items()
        }
