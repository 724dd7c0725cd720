"""Making asv's own pages agree with ours: its list, its regressions and its feed."""

import html
import itertools
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

from asv import feed, util
from asv.config import Config
from asv.plugins.summarylist import SummaryList

from loaderbench.cases import Case
from loaderbench.history import steps
from loaderbench.history.findings import factor, why
from loaderbench.history.variants import variant_in
from loaderbench.site.views import Site, runs


def align(
    site: Site, conf: Config, listing: Any, graphs: Any, revisions: Mapping[str, int]
) -> None:
    """asv has looked for steps in the stored times. Ours take their place."""
    known = site.history.places
    numbered = dict(sorted((known[name], at) for name, at in revisions.items() if name in known))
    places, rows = {revision: place for place, revision in numbered.items()}, {}
    varying = [name for name, values in graphs.get_params().items() if len(values) > 1]
    by_file = {util.sanitize_filename(name): entry for name, entry in listing.items()}
    for file, graph in graphs:
        entry = by_file.get(Path(file).name)
        variant = variant_in(entry or {}, _variables(graph.params))
        if "summary" in graph.params or not entry or variant is None:
            continue
        pieces, data = (
            [graph.get_steps()] if graph.scalar_series else graph.get_steps(),
            graph.get_data(),
        )
        for index, params in enumerate(itertools.product(*entry["params"])):
            case = replace(Case.listed(entry, params, site.history.extras), variant=variant)
            values = ((at, row if graph.scalar_series else row[index]) for at, row, _ in data)
            stored = {places[at]: value for at, value in values if at in places and value}
            exact = case.is_count or case.is_check
            if exact or not stored or case not in site.history.machines:
                continue
            own = site.changes.get(case, ())
            level = steps.level(own, stored) if case in site.levels else dict([max(stored.items())])
            pieces[index][:] = [
                (
                    numbered[run["places"][0]],
                    numbered[run["places"][-1]] + 1,
                    *[run["state"]] * 2,
                    0,
                )
                for run in runs(level, level.get)
            ]
            if graph.params["machine"] == site.newest(case).machine or case not in rows:
                where = {name: graph.params[name] for name in varying if name in graph.params}
                rows[case] = [quote(f"{graph.path}.json"), where, index if params else None], level
    SummaryList.publish(conf, None, listing, graphs, revisions)
    slower = [one.step for one in site.steps if one.step and one.step.kind == "slower"]
    found = [_regression(step, *rows[step.case], numbered) for step in slower]
    util.write_json(str(site.folder / "regressions.json"), {"regressions": found}, compact=True)
    entries = [_entry(site, step) for step in slower]
    title, name = f"{conf.project} performance regressions", f"{conf.project}.asv"
    feed.write_atom(str(site.folder / "regressions.xml"), entries, "loaderbench", title, name)


def _variables(params: Mapping[str, Any]) -> dict[str, str]:
    """The environment variables among the parameters of one of asv's graphs."""
    pairs = ((name, value) for name, value in params.items() if value is not None)
    return {name.removeprefix("env-"): value for name, value in pairs if name.startswith("env-")}


def _regression(
    step: steps.StoredChange,
    where: list[Any],
    level: Mapping[int, float],
    numbered: Mapping[int, int],
) -> list[Any]:
    """asv knows only the measured commits, so those around the step stand for any other."""
    measured, stored = list(numbered), list(level)
    at = min(bisect_left(measured, step.head), len(measured) - 1)
    base = measured[max(0, min(at - 1, bisect_left(measured, step.base + 1) - 1))]
    single = measured[at] == step.head and base <= step.base == measured[max(0, at - 1)]
    after = level[stored[min(bisect_left(stored, step.head), len(stored) - 1)]]
    jump = None if single else numbered[base], numbered[measured[at]], after / step.ratio, after
    values = level[stored[-1]], min(level.values())
    return [step.case.name, *where, *values, [jump], step.case.benchmark]


def _entry(site: Site, step: steps.StoredChange) -> feed.FeedEntry:
    assert step.paired
    commit = site.history.commits[step.head]
    title = f"{step.case.name} is {factor(step.ratio)} since {commit.hash[:8]}"
    found, made = (
        datetime.fromtimestamp(each.date, timezone.utc) for each in (step.paired, commit)
    )
    text = html.escape(" ".join(why(step)))
    return feed.FeedEntry(
        title, found, site.address(step.case), text, [step.case.name, "", commit.hash], made
    )
