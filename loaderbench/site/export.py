"""The findings as CSV, and every stored result: of other branches and earlier versions too."""

import csv
import math
from collections.abc import Iterator
from datetime import datetime, timezone

from loaderbench.history.series import every_point
from loaderbench.history.store import Store
from loaderbench.site.views import Site, label

VERSION = 1
COLUMNS = (
    *("format_version", "commit", "commit_date", "pull_request", "subject"),
    *("machine", "hardware", "environment", "measured", "benchmark", "benchmark_version"),
    *("parameters", "unit", "outcome", "value", "q25", "q75", "reason", "named_parameters"),
)
STEP_COLUMNS = (
    *("format_version", "commit", "benchmark", "parameters", "ratio", "low", "high", "status"),
    *("named_parameters", "base", "machine", "ratio_source"),
)
FINDING_COLUMNS = (
    *("format_version", "number", "commit", "base", "kind", "case", "ratio", "ratio_source"),
    *("stands", "undone_by", "text"),
)


def _cell(value: object) -> object:
    """Return a value as a spreadsheet should get it: NaN as empty, and text never as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return "" if isinstance(value, float) and math.isnan(value) else value


def _time(milliseconds: float | None) -> str:
    """Format one of asv's dates in ISO 8601, or return "" if it is missing."""
    if not milliseconds:
        return ""
    return f"{datetime.fromtimestamp(milliseconds / 1000, timezone.utc):%FT%TZ}"


def write(site: Site, store: Store) -> None:
    """Write results.csv, findings.csv and steps.csv into the site."""
    for name, columns, rows in (
        ("results.csv", COLUMNS, _results(site, store)),
        ("findings.csv", FINDING_COLUMNS, _findings(site)),
        ("steps.csv", STEP_COLUMNS, _steps(site)),
    ):
        with (site.folder / name).open("w", newline="", encoding="utf-8", errors="replace") as file:
            csv.writer(file).writerow(columns)
            csv.writer(file).writerows(map(_cell, (VERSION, *row)) for row in rows)


def _results(site: Site, store: Store) -> Iterator[tuple[object, ...]]:
    """Yield a row of results.csv for each stored result, as in COLUMNS less the first."""
    pull_requests = {commit.hash: commit.pull_request for commit in site.history.commits}
    subjects = site.about["subjects"]
    for row, case, point, _ in every_point(store):
        about = _time(row.date), pull_requests.get(row.commit), subjects.get(row.commit)
        run = *row.setup, _time(row.columns["started_at"])
        what = row.benchmark, row.columns["version"], case.label, case.unit
        yield row.commit, *about, *run, *what, *point, label(case)


def _findings(site: Site) -> Iterator[tuple[object, ...]]:
    """Yield a row of findings.csv for each finding, as in FINDING_COLUMNS less the first."""
    for number, one in enumerate(site.findings, 1):
        places = one.head, one.base, one.undone_at
        head, base, undoing = ("" if at is None else site.history.commits[at].hash for at in places)
        figure = _rounded(one.ratio), one.source
        yield number, head, base, one.kind, one.case.name, *figure, one.stands, undoing, one.text


def _steps(site: Site) -> Iterator[tuple[object, ...]]:
    """Yield a row of steps.csv for each step, as in STEP_COLUMNS less the first."""
    for finding in site.findings:
        if step := finding.step:
            base, head = (site.history.commits[place].hash for place in (step.base, step.head))
            found = _rounded(finding.ratio), step.low, step.high, step.status
            rest = label(step.case), base, step.paired and step.paired.machine, finding.source
            yield head, step.case.benchmark, step.case.label, *found, *rest


def _rounded(ratio: float | None) -> float | None:
    return ratio and float(f"{ratio:.5g}")
