"""A results folder, read as one series of points for each case and machine."""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from asv.results import Results, iter_results

from harness import notes
from harness.history import names, record
from harness.history.choice import EXPERANTO_COMMITS, Choice
from harness.history.git import git

NO_REASON = "It timed out or crashed, and left no message."


class Case(NamedTuple):
    benchmark: str
    params: tuple[str, ...]  # as Python writes them

    @property
    def name(self) -> str:
        return self.benchmark + names.brackets(self.params)

    @property
    def group(self) -> str:
        """module.Class"""
        return self.benchmark.rpartition(".")[0]

    @property
    def label(self) -> str:
        return ", ".join(value.strip("'") for value in self.params)

    @property
    def is_control(self) -> bool:
        return names.is_control(self.benchmark)


class Setup(NamedTuple):
    """Numbers are comparable only within one of these."""

    machine: str
    hardware: str
    environment: str


class Point(NamedTuple):
    outcome: str  # "ok", "skipped" or "failed"
    value: float = math.nan
    low: float = math.nan  # the quartiles
    high: float = math.nan
    reason: str = ""


Series = dict[int, Point]  # by place in the list of commits, oldest first


@dataclass
class History:
    choice: Choice | None
    package: str
    benchmarks: Mapping[str, Any]
    commits: list[record.Commit]
    subjects: dict[str, str]  # empty without the clone
    confirmations: list[record.Confirmation]
    series: dict[tuple[Setup, Case], Series] = field(default_factory=dict)
    measured: dict[Setup, float] = field(default_factory=dict)  # when last, latest first

    @property
    def title(self) -> str:
        return self.choice.title if self.choice else self.package

    @cached_property
    def commit_url(self) -> str:
        recorded = EXPERANTO_COMMITS if self.package == "experanto" else "#"
        return self.choice.commit_url if self.choice else recorded

    @cached_property
    def places(self) -> dict[str, int]:
        return {commit.hash: place for place, commit in enumerate(self.commits)}

    @cached_property
    def merged(self) -> dict[Case, Series]:
        """All machines together, the latest winning: for what does not depend on their speed."""
        merged: dict[Case, Series] = defaultdict(dict)
        for setup, case in sorted(self.series, key=lambda key: self.measured[key[0]]):
            merged[case] |= self.series[setup, case]
        return {case: dict(sorted(points.items())) for case, points in merged.items()}


def setup_of(result: Results) -> Setup:
    about = result.params
    parts = about.get("cpu"), f"{about.get('num_cpu', '?')} cores", about.get("ram")
    return Setup(about["machine"], ", ".join(filter(None, parts)), result.env_name)


def points_of(result: Results, benchmark: str, reasons: Mapping[str, notes.Note]) -> Iterator[Any]:
    """Each case and its point. asv stores NaN for a skip and for a case that was not selected."""
    params = result.get_result_params(benchmark)
    values = result.get_result_value(benchmark, params)
    stats = result.get_result_stats(benchmark, params)
    for combination, value, spread in zip(itertools.product(*params), values, stats, strict=False):
        case = Case(benchmark, combination)
        if value is not None and math.isfinite(value):
            low, high = ((spread or {}).get(quartile, value) for quartile in ("q_25", "q_75"))
            yield case, Point("ok", value, low, high)
            continue
        outcome = "failed" if value is None else "skipped"
        note = reasons.get(Case(case.group, combination).name)
        if note and note.outcome == outcome:
            yield case, Point(outcome, reason=sys.intern(str(note.reason)))
        elif value is None:
            yield case, Point(outcome, reason=NO_REASON)


def load(
    choice: Choice | None, results: Path, benchmarks: Mapping[str, Any], wanted: Collection[str]
) -> History:
    """The results of today's benchmark versions, on those wanted commits that are on the branch."""
    origin = [entry.library for entry in record.read(results, record.Origin)] or ["experanto"]
    log = "log", "--first-parent", "--no-show-signature", "--format=%H %s", "HEAD", "--"
    lines = git(choice.clone, *log).split("\n") if choice else []
    history = History(
        choice,
        choice.package if choice else origin[0],
        benchmarks,
        record.read(results, record.Commit),
        {commit: subject for commit, _, subject in (line.partition(" ") for line in lines)},
        record.read(results, record.Confirmation),
    )
    series: dict[tuple[Setup, Case], Series] = defaultdict(dict)
    measured: dict[Setup, float] = defaultdict(float)
    for result in iter_results(str(results)):
        place, setup = history.places.get(result.commit_hash), setup_of(result)
        if place is None or result.commit_hash not in wanted:
            continue
        reasons = notes.read(notes.path(results, result.commit_hash))
        for benchmark in result.get_result_keys(benchmarks):
            measured[setup] = max(measured[setup], (result.started_at[benchmark] or 0) / 1000)
            for case, point in points_of(result, benchmark, reasons):
                series[setup, case][place] = point
    history.series = {key: dict(sorted(series[key].items())) for key in sorted(series)}
    history.measured = dict(sorted(measured.items(), key=lambda item: -item[1]))
    return history


def numbers(series: Series) -> Series:
    """The points that a ratio can be taken of."""
    return {place: point for place, point in series.items() if point.value > 0}
