"""The overview page: what each of its sections shows. The template only lays it out."""

from collections import Counter, defaultdict

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.history import findings, steps
from loaderbench.history.coverage import NOT_YET
from loaderbench.history.findings import Finding
from loaderbench.history.rows import Setup
from loaderbench.history.series import Series
from loaderbench.site import choices, ranking
from loaderbench.site.operations import FLOOR
from loaderbench.site.views import Site, View, grouped, runs

SHOWN = 40  # rows in a list, so that the page stays small. The CSV files have the rest


def write(site: Site, **values: object) -> None:
    """Write overview.html. Any further `values` go to its template."""
    kinds: dict[str, dict[int, list[Finding]]] = {kind: {} for kind in steps.KINDS}
    by_commit = defaultdict[int, Counter[str]](Counter)
    for finding in site.findings:
        by_commit[finding.head][finding.kind] += 1
        if finding.step:
            kinds[finding.step.kind].setdefault(finding.head, []).append(finding)
    changes = (change for own in site.changes.values() for change in own)
    doubts = [one for own in site.unchecked.values() for one in own]
    examined = {site.history.places.get(each.head) for each in site.history.evidence}
    pending = {one.head for one in doubts} - examined
    merged = site.history.merged.items()
    checks = [_check(case, series) for case, series in merged if case.is_check]
    cases = [*site.history.merged, *site.history.scenarios]
    site.write(
        "overview.html",
        "overview.html",
        shown=SHOWN,
        published=int(clock.date()),
        broken=grouped(finding for finding in site.findings if finding.is_broken),
        kinds=kinds,
        by_commit=list(by_commit.items()),
        unchecked=len(pending | {c.head for c in changes if not (c.evidence or c.paired)}),
        doubted=sorted({one.head for one in doubts if one.why != NOT_YET}, reverse=True),
        ranking=ranking.of(site),
        floor=next((site.pages[case.benchmark] for case in cases if case.group == FLOOR), ""),
        choices=choices.of(site),
        checks=sorted(checks, key=lambda row: (not row["is_wrong"], row["case"])),
        wrong=grouped(finding for finding in site.findings if finding.kind == "wrong"),
        troubles=_troubles(site),
        machines=_machines(site),
        index={case.benchmark: case for case in sorted(cases, reverse=True)},
        **values,
    )


def _check(case: Case, series: Series) -> View:
    """Return a check's row: its stretches of commits that were ok, wrong, failed or skipped."""
    stretches = runs(series, lambda place: findings.state_of(case, series[place]))
    is_wrong = any(run["state"] == "wrong" for run in stretches)
    return {"case": case, "runs": stretches, "is_wrong": is_wrong}


def _troubles(site: Site) -> list[View]:
    """Return a row for each reason of a failure or a skip: failures first, the latest first."""
    found: dict[tuple[str, str], View] = {}
    for case, series in site.history.merged.items():
        for place, point in series.items():
            if point.outcome != "ok":
                empty = {"point": point, "cases": set(), "places": set()}
                row = found.setdefault((point.outcome, point.reason), empty)
                row["cases"].add(case)
                row["places"].add(place)
    rows = sorted(found.values(), key=lambda row: (row["point"].outcome, -max(row["places"])))
    return [row | {"runs": runs(site.measured, row["places"].__contains__)} for row in rows]


def _machines(site: Site) -> list[View]:
    """Return a row for each machine: what it measured and when, and how its speed drifted."""
    modules: dict[Setup, set[str]] = defaultdict(set)
    places: dict[Setup, set[int]] = defaultdict(set)
    for (setup, case), series in site.history.series.items():
        modules[setup].add(case.benchmark.partition(".")[0])
        places[setup] |= series.keys()
    drift = steps.drift(site.history)
    return [
        {"setup": setup, "last": last, "commits": len(places[setup])}
        | {"modules": sorted(modules[setup]), "drift": drift.get(setup, {}).values()}
        for setup, last in site.history.measured.items()
    ]
