"""Making asv's own pages agree with ours: its list, its regressions and its feed."""

import html
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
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
    """Replace the steps that asv found in the stored times by ours, in its list and its feed.

    `listing`, `graphs` and `revisions` are asv's own. A revision is its number for a commit.
    """
    known = site.history.places
    numbered = dict(sorted((known[name], at) for name, at in revisions.items() if name in known))
    places = {revision: place for place, revision in numbered.items()}
    varying = [name for name, values in graphs.get_params().items() if len(values) > 1]
    drawn = {}  # for each case, where asv has its graph, and its level there
    for graph, index, case in _graphed_cases(site, listing, graphs):
        values = (
            (revision, row if graph.scalar_series else row[index])
            for revision, row, _ in graph.get_data()
        )
        stored = {places[at]: value for at, value in values if at in places and value}
        if not stored:
            continue
        level = site.level(case, stored)
        if not site.is_timed(case):  # so that asv's list blames no commit for its noise
            level = {max(level): level[max(level)]}
        asv_steps = graph.get_steps() if graph.scalar_series else graph.get_steps()[index]
        asv_steps[:] = _flat_stretches(level, numbered)
        if (
            graph.params["machine"] == site.history.newest_machine(case).machine
            or case not in drawn
        ):
            params = {name: graph.params[name] for name in varying if name in graph.params}
            where = [quote(f"{graph.path}.json"), params, index if case.params else None]
            drawn[case] = where, level
    SummaryList.publish(conf, None, listing, graphs, revisions)
    slower = [one.step for one in site.steps if one.step and one.step.kind == "slower"]
    found = [_regression(step, *drawn[step.case], numbered) for step in slower]
    util.write_json(str(site.folder / "regressions.json"), {"regressions": found}, compact=True)
    entries = [_entry(site, step) for step in slower]
    title, name = f"{conf.project} performance regressions", f"{conf.project}.asv"
    feed.write_atom(str(site.folder / "regressions.xml"), entries, "loaderbench", title, name)


def _graphed_cases(site: Site, listing: Any, graphs: Any) -> Iterator[tuple[Any, int, Case]]:
    """Yield asv's graphs with each noisy case that they show, and the index of its series.

    Counts and checks are exact, so asv's own steps are right for them.
    """
    by_file = {util.sanitize_filename(name): entry for name, entry in listing.items()}
    for file, graph in graphs:
        entry = by_file.get(Path(file).name)
        variant = variant_in(entry or {}, _variables(graph.params))
        if "summary" in graph.params or not entry or variant is None:
            continue
        for index, params in enumerate(itertools.product(*entry["params"])):
            case = replace(Case.listed(entry, params, site.history.extras), variant=variant)
            if case in site.history.machines and not (case.is_count or case.is_check):
                yield graph, index, case


def _flat_stretches(level: Mapping[int, float], numbered: Mapping[int, int]) -> list[tuple]:
    """Return a level as asv's steps: first revision, end revision, value, least value, error."""
    stretches = []
    for run in runs(level, level.get):
        first, last, value = run["places"][0], run["places"][-1], run["state"]
        stretches.append((numbered[first], numbered[last] + 1, value, value, 0))
    return stretches


def _variables(params: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables among the parameters of one of asv's graphs."""
    pairs = ((name, value) for name, value in params.items() if value is not None)
    return {name.removeprefix("env-"): value for name, value in pairs if name.startswith("env-")}


def _regression(
    step: steps.StoredChange,
    where: list[Any],
    level: Mapping[int, float],
    numbered: Mapping[int, int],
) -> list[Any]:
    """Return a step as a row of asv's regressions.json.

    `where` names its graph, and `numbered` has asv's revision for each measured commit. asv knows
    no others, so the measured commits around the step stand for its base and head.
    """
    measured, stored = list(numbered), list(level)
    head_index = min(bisect_left(measured, step.head), len(measured) - 1)
    base_index = max(0, min(head_index, bisect_right(measured, step.base)) - 1)
    base, head = measured[base_index], measured[head_index]
    before_head = measured[max(0, head_index - 1)]
    is_one_commit = head == step.head and base <= step.base == before_head
    after = level[stored[min(bisect_left(stored, step.head), len(stored) - 1)]]
    jump = None if is_one_commit else numbered[base], numbered[head], after / step.ratio, after
    latest, best = level[stored[-1]], min(level.values())
    return [step.case.name, *where, latest, best, [jump], step.case.benchmark]


def _entry(site: Site, step: steps.StoredChange) -> feed.FeedEntry:
    """Return a confirmed slowdown as an entry of the Atom feed."""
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
