"""Every stored result as CSV: other branches and earlier benchmark versions too."""

import csv
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from loaderbench.results.history import History, every_point
from loaderbench.results.store import Store

VERSION = 1
COLUMNS = (
    *("format_version", "commit", "commit_date", "pull_request", "subject"),
    *("machine", "hardware", "environment", "measured", "benchmark", "benchmark_version"),
    *("parameters", "unit", "outcome", "value", "q25", "q75", "reason"),
)


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return "" if isinstance(value, float) and math.isnan(value) else value


def _time(milliseconds: float | None) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%FT%TZ}" if milliseconds else ""


def write(history: History, store: Store, subjects: Mapping[str, str], file: Path) -> None:
    pull_requests = {commit.hash: commit.pull_request for commit in history.commits}
    with file.open("w", newline="", encoding="utf-8", errors="replace") as stream:
        table = csv.writer(stream)
        table.writerow(COLUMNS)
        for row, case, point, _ in every_point(store):
            about = _time(row.date), pull_requests.get(row.commit), subjects.get(row.commit)
            run = *row.setup, _time(row.columns["started_at"])
            what = row.benchmark, row.columns["version"], case.label, case.unit
            cells = VERSION, row.commit, *about, *run, *what, *point
            table.writerow(map(_cell, cells))
