"""The overview page: what each of its sections shows. The template only lays it out."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from loaderbench import markup
from loaderbench.cases import Case
from loaderbench.results import steps
from loaderbench.results.history import History, Series, numbers
from loaderbench.results.rows import Point, Setup

SHOWN = 40  # groups of changes, and reasons; asv's pages and the CSV have the rest
STAGES = ("read", "transform", "fetch", "batchify", "handover", "forward", "backward")
CHECKS = ("against_reference.Correctness", "dataloaders.EpochEnd")
View = dict[str, Any]


def write(history: History, site: Path, **about: object) -> None:
    measured = sorted({place for series in history.merged.values() for place in series})
    page = markup.page(
        Path(__file__).with_name("overview.html"),
        history=history,
        measured=measured,
        shown=SHOWN,
        stage_names=STAGES,
        changes=_changes(history),
        stages=_stages(history),
        floor=_floor(history),
        checks=_checks(history),
        altered=_altered(history),
        troubles=_troubles(history, measured),
        machines=_machines(history),
        graph=_graph,
        when=lambda seconds, form="%F": datetime.fromtimestamp(seconds, UTC).strftime(form),
        **about,
    )
    (site / "overview.html").write_text(page, encoding="utf-8", errors="replace")


def _graph(case: Case) -> str:
    names = [f"p-{name}" for name in case.param_names]
    query = urlencode(list(zip(names, case.params, strict=False)), quote_via=quote)
    return f"index.html#{quote(case.benchmark)}?{query}"


def _spark(values: dict[int, float], mark: int | None = None) -> View:
    """Points in a box of 100 by 24 that starts at zero, for up to 15 commits around the mark."""
    places = list(values)
    at = places.index(mark) if mark in values else len(places) - 1
    places = places[max(0, at - 15) : at + 16]
    top = max(values[place] for place in places)
    xs = [round(100 * n / max(1, len(places) - 1), 1) for n in range(len(places))]
    ys = [round(24 - 24 * values[place] / top, 1) for place in places]
    points = dict(zip(places, zip(xs, ys, strict=True), strict=True))
    return {"line": " ".join(f"{x},{y}" for x, y in points.values()), "dot": points.get(mark or -1)}


def _changes(history: History) -> list[View]:
    """Steps, gathered by the commits that may have caused them, newest first."""
    found = steps.find(history)
    by_case: dict[Case, list[steps.Step]] = defaultdict(list)
    for step in sorted(found, key=lambda step: step.head):
        by_case[step.case].append(step)
    latest = {case: series for (_, case), series in history.series.items()}
    groups: dict[tuple[int, ...], list[View]] = defaultdict(list)
    for step in sorted(found, key=lambda step: -abs(math.log(step.ratio))):
        series = numbers(history.series[step.setup, step.case] if step.setup else latest[step.case])
        # Undone when later steps the other way give back most of it.
        back = {other.head: other.ratio for other in by_case[step.case] if other.head > step.head}
        undone = math.log(math.prod(back.values())) / math.log(step.ratio) < -0.7
        span = range(step.base + 1, step.head + 1)
        suspects = [place for place in span if not history.commits[place].passed_over] or span
        values = {place: point.value for place, point in series.items()}
        row = {"step": step, "undone": undone, "spark": values and _spark(values, step.head)}
        groups[suspects[-1], suspects[0], len(suspects)].append(row)
    return [
        {"first": first, "last": last, "count": count, "rows": rows}
        for (last, first, count), rows in sorted(groups.items(), reverse=True)
    ]


def _spread(places: Sequence[int], count: int = 12) -> list[int]:
    """The latest few places and some evenly from all of them, newest first."""
    even = (places[n * (len(places) - 1) // (count - 1)] for n in range(count))
    return sorted({*even, *places[-4:]}, reverse=True)


def _stages(history: History) -> list[View]:
    """For each machine, a bar for each of some commits. The wait overlaps the loader's stages."""
    seconds: dict[Setup, dict[int, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for (setup, case), series in history.series.items():
        if case.group == steps.STAGES:
            for place, point in series.items():
                if point.outcome == "ok":
                    seconds[setup][place][case.label] = max(0.0, point.value)
    charts = []
    for setup in filter(seconds.__contains__, history.measured):
        bars: list[View] = []
        for place in _spread(sorted(seconds[setup])):
            times = seconds[setup][place]
            parts = {stage: times[stage] for stage in STAGES if stage in times}
            total = sum(parts.values())
            bars.append({"place": place, "parts": parts, "total": total, "wait": times.get("wait")})
        charts.append({"setup": setup, "bars": bars, "top": max(bar["total"] for bar in bars)})
    return [chart for chart in charts if chart["top"]]


def _floor(history: History) -> list[View]:
    """Each operation at the latest commit that it was tried on, furthest from the floor first."""
    rows: list[View] = [
        {"case": case, "place": max(series), "point": series[max(series)]}
        for case, series in history.merged.items()
        if case.group == "against_reference.Headroom"
    ]
    return sorted(rows, key=lambda row: -row["point"].value if row["point"].value > 0 else 0)


def _state(point: Point) -> str:
    if point.outcome != "ok":
        return point.outcome
    return "wrong" if point.value > 0 else "correct"


def _runs(places: Iterable[int], state: Callable[[int], object]) -> list[View]:
    """The stretches of neighbouring places that have one state."""
    return [{"state": key, "places": list(run)} for key, run in itertools.groupby(places, state)]


def _check(case: Case, series: Series) -> View:
    runs = _runs(series, lambda place: _state(series[place]))
    wrong = [run for run in runs if run["state"] == "wrong"]
    error = max((point.value for point in numbers(series).values()), default=0)
    return {"case": case, "runs": runs, "wrong": wrong, "now": runs[-1]["state"], "error": error}


def _checks(history: History) -> list[View]:
    rows = [_check(case, series) for case, series in history.merged.items() if case.group in CHECKS]
    return sorted(rows, key=lambda row: (row["now"] != "wrong", not row["wrong"], row["case"]))


def _altered(history: History) -> list[tuple[tuple[int, int], set[str]]]:
    """The cases whose output differed between two commits in a paired comparison."""
    cases = defaultdict(set)
    for run in history.confirmations:
        if run.output_changed and {run.base, run.head} <= history.places.keys():
            cases[history.places[run.base], history.places[run.head]].add(run.case)
    return sorted(cases.items(), reverse=True)


def _troubles(history: History, measured: list[int]) -> list[View]:
    """Failures and skips, gathered by reason: those that still hold first."""
    found: dict[tuple[str, str], View] = {}
    for case, series in history.merged.items():
        last = max(series)
        for place, point in series.items():
            if point.outcome != "ok":
                empty = {"point": point, "cases": set(), "places": set(), "now": set()}
                row = found.setdefault((point.outcome, point.reason), empty)
                row["cases"].add(case)
                row["places"].add(place)
                if place == last:
                    row["now"].add(case)
    rows = sorted(
        found.values(), key=lambda row: (row["point"].outcome, not row["now"], -max(row["places"]))
    )
    return [row | {"runs": _runs(measured, row["places"].__contains__)} for row in rows]


def _machines(history: History) -> list[View]:
    places: dict[Setup, set[int]] = defaultdict(set)
    for (setup, _), series in history.series.items():
        places[setup] |= series.keys()
    drifts = {s: {"drift": d.values(), "spark": _spark(d)} for s, d in steps.drift(history).items()}
    return [
        {"setup": setup, "last": last, "commits": len(places[setup]), **drifts.get(setup, {})}
        for setup, last in history.measured.items()
    ]
