"""The report on a training job, as one page that needs no network."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from loaderbench import markup
from loaderbench.folders import write_named_file
from loaderbench.timing import render
from loaderbench.timing.advice import loading_by_cost
from loaderbench.timing.report import stage_rows
from loaderbench.timing.watch import text, verdict
from loaderbench.timing.watch.account import Loop
from loaderbench.timing.watch.activities import ACTIVITIES, DATA, START
from loaderbench.timing.watch.findings import ProcessFindings

_FLAME_DEPTH = 12  # levels that are shown at once. More would be too thin to read
_DARK = "#0072b2", "#444"  # the colours on which white text has more contrast than black
_HUES = "#0072b2 #d55e00 #e69f00 #cc79a7 #009e73 #8e6bbf #56b4e9 #7b8696 #b8bfc9"
COLOURS = dict(zip((*ACTIVITIES, START), _HUES.split(), strict=True))


def write_page(runs: Sequence[ProcessFindings], file: Path) -> None:
    """Write the report on a job's processes to `file`, as HTML that holds its own scripts."""
    detailed = text.in_detail(runs)
    page = markup.page(
        Path(__file__).with_name("page.html"),
        verdict=verdict.verdict_on(runs),
        warnings=verdict.warnings_on(runs),
        caches=verdict.caches_of(runs),
        notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
        processes=text.shares_by_process(runs),
        detailed=detailed,
        several=len(runs) > 1,
        over_time=[_stall(run, run.loop) for run in runs if run.loop],
        flames=[_flame(run, run.loop) if run.loop else None for run in detailed],
        colours=COLOURS,
        plotly=get_plotlyjs(),
        place=render.place,
        stage_rows=stage_rows,
        described=text.described,
        extent_of=verdict.extent_of,
        start_of=verdict.start_of,
    )
    write_named_file(file, page.encode(errors="replace").decode())


def _stall(run: ProcessFindings, loop: Loop) -> dict[str, Any]:
    """Build the plotly line that shows the share of waiting for data in each interval."""
    shares = [interval.shares.get(DATA, 0) for interval in loop.over_time]
    return {
        "name": run.process.name,
        "x": list(accumulate((interval.seconds for interval in loop.over_time), initial=0)),
        "y": [*shares, *shares[-1:]],
        "mode": "lines",
        "line": {"shape": "hv"},
    }


def _flame(run: ProcessFindings, loop: Loop) -> dict[str, Any]:
    """Build the loop's flame graph, as a plotly icicle chart that grows upwards."""
    own = defaultdict[tuple[str, ...], float](float)
    for flame in loop.flames:
        own[(flame.activity, *flame.frames)] += flame.seconds
    for path, seconds in _waits(run, loop):
        own[(DATA, *path)] += seconds
    for name, part in loop.parts.items():  # what the saved stacks leave over
        shown = sum(seconds for path, seconds in own.items() if path[0] == name)
        own[name,] += max(0, part.seconds - shown)
    paths = sorted({path[:depth] for path in own for depth in range(len(path) + 1)})
    ids = {path: str(number) for number, path in enumerate(paths)}
    colours = [COLOURS.get(path[0], "#888") if path else "#444" for path in paths]
    inks = ["#fff" if colour in _DARK else "#000" for colour in colours]
    return {
        "type": "icicle",
        "ids": list(ids.values()),
        "parents": [ids[path[:-1]] if path else "" for path in paths],
        # plotly reads tags in a label.
        "labels": [escape(path[-1], quote=False) if path else "the loop" for path in paths],
        "values": [own.get(path, 0) for path in paths],
        "marker": {"colors": colours},
        "leaf": {"opacity": 1},  # plotly would fade the boxes that have none above them
        "maxdepth": _FLAME_DEPTH,
        "tiling": {"orientation": "v", "flip": "y"},
        "hovertemplate": "%{label}<br>%{percentRoot:.1%} of the loop<extra></extra>",
        "textfont": {"color": inks},
    }


def _waits(run: ProcessFindings, loop: Loop) -> Iterator[tuple[tuple[str, ...], float]]:
    """Divide the wait for DataLoaders by loader, stage and line. Yield each path and its time."""
    waited = [verdict.seconds_waited(report) for report in run.loaders]
    for number, (report, seconds) in enumerate(zip(run.loaders, waited, strict=True), 1):
        names = [name for name in loading_by_cost(report.stages) if name != "wrapper"]
        costs = {name: report.stages[name].cost for name in names if report.stages[name].cost}
        for name, cost in costs.items():
            part = loop.in_loaders * seconds / (sum(waited) or 1) * cost / sum(costs.values())
            profile = report.profile
            lines = profile.lines if profile and profile.stage == name else []
            for line in lines:
                where = f"{line.function} ({render.short(line.file)}:{line.line})"
                yield (f"loader {number}", name, where), part * line.share
            yield (f"loader {number}", name), part * max(0, 1 - sum(one.share for one in lines))
