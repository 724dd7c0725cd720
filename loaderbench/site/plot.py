"""One case's graph, as SVG that needs no script."""

import io
import math
from bisect import bisect_left
from collections.abc import Sequence

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from loaderbench.cases import Case
from loaderbench.history.findings import amount
from loaderbench.history.steps import StoredChange
from loaderbench.site.views import Site, View, runs
from loaderbench.units import times

GREY, LINE = "#7b8696", "#2f72c9"  # they read on a light page and on a dark one
COLOURS = {"slower": "#d64545", "faster": "#1f9d61", "undone": GREY, "open": "#c98a00"}
WIDE = 30  # from the lowest value to the highest, beyond which the axis is logarithmic
MACHINES = 3
_STYLE = {
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **{"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10},
    **{"font.sans-serif": ["DejaVu Sans"], "ytick.major.size": 0, "grid.alpha": 0.2},
}


def draw(site: Site, case: Case) -> Markup:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((5, 2.4))
        axes = figure.add_axes((0.14, 0.12, 0.85, 0.85))
        _axes(axes, site, case, _lines(axes, site, case))
        text = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _lines(axes: Axes, site: Site, case: Case) -> list[float]:
    """Returns the values that were drawn."""
    drawn, merged = list[float](), site.history.merged[case]
    for gap in runs(range(len(site.measured)), lambda x: _outcome(site, case, x)):
        if gap["state"] in ("failed", "skipped"):
            colour = COLOURS["open"] if gap["state"] == "failed" else GREY
            ends = gap["places"][0] - 0.5, gap["places"][-1] + 0.5
            axes.axvspan(*ends, color=colour, alpha=0.15, linewidth=0)
    machines, newest = site.history.machines[case], site.newest(case)
    for setup in sorted(machines, key=lambda setup: setup == newest)[-MACHINES:]:
        values = {at: point.value for at, point in machines[setup].items() if point.outcome == "ok"}
        level = site.levels.get(case, {}).get(setup, {})
        line = values if case.is_count or case.is_check else level
        xs = [bisect_left(site.measured, place) for place in values]
        dots: View = {"color": GREY if level else LINE, "alpha": 0.45 if level else 0.9}
        axes.plot(xs, list(values.values()), "o", markersize=3, markeredgewidth=0, **dots)
        edges, heights = [], []
        for x, place in enumerate(site.measured):
            if place in line or (place in merged and merged[place].outcome != "ok"):
                edges += [x - 0.5, x + 0.5]
                heights += [line.get(place, math.nan)] * 2
        axes.plot(edges, heights, color=LINE, linewidth=2 if setup == newest else 0.8, gid="level")
        drawn += [*values.values(), *level.values()]
    _mark(axes, site, case, [c for c in site.changes.get(case, ()) if c.status != "level"])
    return drawn


def _outcome(site: Site, case: Case, x: int) -> str:
    point = site.history.merged[case].get(site.measured[x])
    return point.outcome if point else ""


def _mark(axes: Axes, site: Site, case: Case, steps: Sequence[StoredChange]) -> None:
    levels = site.levels.get(case, {})
    level = levels.get(site.newest(case)) or next(reversed(levels.values()), {})
    places = list(level)
    for step in steps:
        x = bisect_left(site.measured, step.head) - 0.5
        y = level[places[min(bisect_left(places, step.head), len(places) - 1)]]
        shape = "D" if step.status == "open" else "^" if step.ratio > 1 else "v"
        colour, filled = COLOURS[step.kind], "full" if step.confirmed else "none"
        axes.plot(x, y, shape, color=colour, fillstyle=filled, markersize=7, gid=step.status)
        label = times(max(step.ratio, 1 / step.ratio)) if step.confirmed else "?"
        falls = step.confirmed and step.ratio < 1  # then the line comes down from above
        beside: View = {"xytext": (4 * falls, 6), "ha": "left" if falls else "center"}
        axes.annotate(
            label, (x, y), color=colour, weight="bold", textcoords="offset points", **beside
        )


def _signed(value: float, unit: str) -> str:
    return f"{'−' if value < 0 else ''}{amount(abs(value), unit)}" if value else "0"


def _axes(axes: Axes, site: Site, case: Case, values: Sequence[float]) -> None:
    low, high, count = min(values), max(values), len(site.measured)
    if 0 < WIDE * low < high:
        axes.set(yscale="log", ylim=(low / 1.5, high * 2.5))
        axes.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    else:
        bottom, top = 1.2 * min(low, 0), 1.2 * max(high, 0)
        axes.set_ylim(bottom or -top / 60 or -0.02, top or -bottom / 60 or 1)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: _signed(value, case.unit))
    axes.grid(axis="y")
    ticks = sorted({round(n * (count - 1) / 3) for n in range(4)})
    axes.set_xticks(ticks, [site.history.commits[site.measured[x]].hash[:7] for x in ticks])
    axes.get_xticklabels()[-1].set_horizontalalignment("right" if count > 5 else "center")
    axes.set_xlim(-0.5, count - 0.5)
