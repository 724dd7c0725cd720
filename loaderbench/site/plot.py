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
from loaderbench.site.views import Site, View, runs
from loaderbench.units import times

GREY, LINE = "#7b8696", "#2f72c9"  # they read on a light page and on a dark one
COLOURS = {"slower": "#d64545", "faster": "#1f9d61", "undone": GREY, "open": "#c98a00"}
WIDE = (
    30  # the highest value over the lowest. Beyond this, a linear axis would flatten the low ones
)
MACHINES = 3  # the most machines in one graph, so that their lines can be told apart
_STYLE = {
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), GREY),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **{"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 10},
    **{"font.sans-serif": ["DejaVu Sans"], "ytick.major.size": 0, "grid.alpha": 0.2},
}


class Plotter:
    """Draws the graphs of one site, all on one figure, since making one is half of the cost."""

    def __init__(self, site: Site) -> None:
        self._site = site
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            self._figure = Figure((5, 2.4))
            self._axes = self._figure.add_axes((0.14, 0.12, 0.85, 0.85))
            self._axes.grid(axis="y")
            # The title and the labels are empty, but finding their places would be slow.
            self._axes.set_title("", y=1)
            self._axes.xaxis.set_label_coords(0, 0)
            self._axes.yaxis.set_label_coords(0, 0)
            _label_commits(self._axes, site)

    def draw(self, case: Case) -> Markup:
        """Return a case's graph as an SVG element."""
        axes, site = self._axes, self._site
        for earlier in (*axes.lines, *axes.patches, *axes.texts):
            earlier.remove()
        with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
            _shade_gaps(axes, site, case)
            heights = _lines(axes, site, case)
            _mark_steps(axes, site, case)
            _scale(axes, heights, case.unit)
            text = io.StringIO()
            blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            self._figure.savefig(text, format="svg", transparent=True, metadata=blank)
        return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _shade_gaps(axes: Axes, site: Site, case: Case) -> None:
    """Shade the commits at which a case failed or was skipped."""
    for gap in runs(range(len(site.measured)), lambda x: _outcome(site, case, x)):
        if gap["state"] in ("failed", "skipped"):
            colour = COLOURS["open"] if gap["state"] == "failed" else GREY
            ends = gap["places"][0] - 0.5, gap["places"][-1] + 0.5
            axes.axvspan(*ends, color=colour, alpha=0.15, linewidth=0)


def _lines(axes: Axes, site: Site, case: Case) -> list[float]:
    """Draw each machine's stored values as dots and its level as a line, and return all heights."""
    drawn, merged = list[float](), site.history.merged[case]
    machines, newest = site.history.machines[case], site.history.newest_machine(case)
    for setup in sorted(machines, key=lambda setup: setup == newest)[-MACHINES:]:
        values = {at: point.value for at, point in machines[setup].items() if point.outcome == "ok"}
        level = site.levels[case][setup]
        xs = [bisect_left(site.measured, place) for place in values]
        dots: View = {"color": GREY, "alpha": 0.45, "markersize": 3, "markeredgewidth": 0}
        axes.plot(xs, list(values.values()), "o", **dots)
        edges, heights = [], []
        for x, place in enumerate(site.measured):
            if place in level or (place in merged and merged[place].outcome != "ok"):
                edges += [x - 0.5, x + 0.5]
                heights += [level.get(place, math.nan)] * 2  # NaN breaks the line
        axes.plot(edges, heights, color=LINE, linewidth=2 if setup == newest else 0.8, gid="level")
        drawn += [*values.values(), *level.values()]
    return drawn


def _outcome(site: Site, case: Case, x: int) -> str:
    """Return how a case ended at the measured commit number `x`, or "" if it was not run."""
    point = site.history.merged[case].get(site.measured[x])
    return point.outcome if point else ""


def _mark_steps(axes: Axes, site: Site, case: Case) -> None:
    """Mark each step on the level: a triangle with its factor, or a diamond if it is open."""
    steps = [change for change in site.changes.get(case, ()) if change.status != "level"]
    levels = {setup: level for setup, level in site.levels[case].items() if level}
    level = levels.get(site.history.newest_machine(case)) or next(reversed(levels.values()), {})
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
    """Format a value for the axis, with a minus sign if it is negative."""
    return f"{'−' if value < 0 else ''}{amount(abs(value), unit)}" if value else "0"


def _scale(axes: Axes, values: Sequence[float], unit: str) -> None:
    """Fit the vertical axis to these values, with room above them for the steps' labels."""
    low, high = min(values), max(values)
    if 0 < WIDE * low < high:
        axes.set_ylim(low / 1.5, high * 2.5)
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    else:
        axes.set_yscale("linear")
        bottom, top = 1.2 * min(low, 0), 1.2 * max(high, 0)
        if bottom == top:  # all values are 0
            axes.set_ylim(-0.02, 1)
        else:
            margin = (top - bottom) / 60  # so that a line at 0 is not cut in half
            axes.set_ylim(bottom or -margin, top or margin)
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: _signed(value, unit))


def _label_commits(axes: Axes, site: Site) -> None:
    """Lay the measured commits along the horizontal axis, and name four of them."""
    count = len(site.measured)
    ticks = sorted({round(n * (count - 1) / 3) for n in range(4)})
    axes.set_xticks(ticks, [site.history.commits[site.measured[x]].hash[:7] for x in ticks])
    axes.get_xticklabels()[-1].set_horizontalalignment("right" if count > 5 else "center")
    axes.set_xlim(-0.5, count - 0.5)
