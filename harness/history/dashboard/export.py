"""Every stored result as CSV: other branches and earlier benchmark versions too."""

import csv
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from asv.results import iter_results

from harness import notes
from harness.history.dashboard.series import History, points_of, setup_of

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


def write(history: History, results: Path, benchmarks: Mapping[str, Any], file: Path) -> None:
    pull_requests = {commit.hash: commit.pull_request for commit in history.commits}
    with file.open("w", newline="", encoding="utf-8", errors="replace") as stream:
        table = csv.writer(stream)
        table.writerow(COLUMNS)
        for result in iter_results(str(results)):
            commit = result.commit_hash
            about = commit, _time(result.date), pull_requests.get(commit)
            common = [
                *map(_cell, (VERSION, *about, history.subjects.get(commit), *setup_of(result)))
            ]
            reasons = notes.read(notes.path(results, commit))
            for name in result.get_all_result_keys():
                run = _time(result.started_at[name]), name, result.benchmark_version[name]
                unit = benchmarks.get(name, {}).get("unit")
                for case, point in points_of(result, name, reasons):
                    table.writerow([*common, *map(_cell, (*run, case.label, unit, *point))])
