"""The overview page: what each of its sections shows. The template only lays it out."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from loaderbench.cases import Case
from loaderbench.history import steps
from loaderbench.history.rows import Point, Setup
from loaderbench.history.series import Series, numbers
from loaderbench.site import choices
from loaderbench.site.views import Site, View, amount, bench, runs

SHOWN = 40  # reasons and changes of output; the benchmarks' pages and the CSV have the rest
STAGES = {
    "The loader": ("read", "transform", "fetch", "batchify", "handover"),
    "The training loop, meanwhile": ("wait", "forward", "backward"),
}
BATCH = "dataloaders.Steady.time_batch('multisession', 0)"
# The timed case of each operation whose distance from the reference library is measured.
OPERATIONS = {
    "batch": BATCH,
    "item": "dataloaders.Item.time_item(False)",
    "experiment": "interpolators.Experiment.time_interpolate(False)",
    "spikes": "interpolators.Spikes.time_interpolate",
    "time_interval": "interpolators.TimeInterval.time_interpolate(False)",
    "screen": "interpolators.Screen.time_interpolate('none', False)",
    "screen same_size": "interpolators.Screen.time_interpolate('same_size', False)",
    "screen quarter": "interpolators.Screen.time_interpolate('quarter', False)",
    "sequence nearest": "interpolators.Sequence.time_interpolate('nearest', 'memmap')",
    "sequence linear": "interpolators.Sequence.time_interpolate('linear', 'memmap')",
    "phase_shifted nearest": "interpolators.PhaseShifted.time_interpolate('nearest', 'memmap')",
    "phase_shifted linear": "interpolators.PhaseShifted.time_interpolate('linear', 'memmap')",
}


def write(site: Site, **values: object) -> None:
    kinds: dict[str, dict[int, list[steps.Change]]] = {kind: {} for kind in steps.KINDS}
    for step in site.steps:
        kinds[step.kind].setdefault(step.head, []).append(step)
    changes = (change for own in site.changes.values() for change in own)
    checks = [_check(case, series) for case, series in site.history.merged.items() if case.is_check]
    site.write(
        "overview.html",
        "overview.html",
        shown=SHOWN,
        published=int(time.time()),
        broken=list(_broken(site)),
        kinds=kinds,
        unchecked=len({c.head for c in changes if not (c.evidence or c.paired)}),
        gains=sorted(_gains(site), key=lambda row: (-(row["saved"] or 0), -row["ratio"])),
        stages=_stages(site),
        choices=choices.of(site),
        checks=sorted(checks, key=lambda row: (not row["wrong"], row["case"])),
        altered=_altered(site),
        troubles=_troubles(site),
        machines=_machines(site),
        index={case.benchmark: case for case in sorted(site.history.merged, reverse=True)},
        **values,
    )


def _state(case: Case, point: Point) -> str:
    return "wrong" if case.is_check and point.value > 0 else point.outcome


def _broken(site: Site) -> Iterator[View]:
    """What is wrong, fails or takes more memory at its last commit, by how that shows."""
    found: dict[tuple[int, str], View] = {}
    evidence, code = steps.evidence(site.history), site.history.code
    for case, series in sorted(site.history.merged.items()):
        if case.is_control or case.is_count:
            continue
        *earlier, last = runs(series, lambda place: _state(case, series[place]))  # noqa: B023
        since, point, base = last["places"][0], series[max(series)], None
        if last["state"] == "failed":
            symptom = f"It fails: {point.reason}"
        elif last["state"] == "wrong":
            symptom = f"Its values differ from the reference library's by up to {point.value:.3g}."
            if case.group == "dataloaders.EpochEnd":
                symptom = "A plain loop over the loader raises after the last batch, or goes on."
            if earlier and earlier[-1]["state"] == "ok":
                base = earlier[-1]["places"][-1]
                exact = evidence[case.name].get((code[base], code[since]))
                if exact and "failure" in exact.worse:
                    error = exact.findings[0].split(": ", 2)[-1]
                    symptom = f"{symptom.removesuffix(', or goes on.').rstrip('.')}: {error}"
        elif rise := _more_memory(site, case):
            since, symptom = rise
        else:
            continue
        new = {"since": since, "base": base, "symptom": symptom, "cases": []}
        found.setdefault((since, symptom), new)["cases"].append(case)
    yield from (found[key] for key in sorted(found, reverse=True))


def _more_memory(site: Site, case: Case) -> tuple[int, str] | None:
    peaks = numbers(site.history.machines[case][site.newest(case)]) if case.unit == "bytes" else {}
    least, code = float("inf"), site.history.code
    for head, base in pairwise(reversed(peaks)):
        least = min(least, peaks[head])
        if least > steps.MEMORY_STEP * peaks[base] and code[base] != code[head]:
            old, new = (amount(peaks[place], "bytes") for place in (base, head))
            return head, f"Its peak memory rose from {old} to {new}, and stayed high."
    return None


def _lately(site: Site, case: Case, timed: str) -> float | None:
    """The median of a tracked case, since the last step of the timed case that goes with it."""
    if site.now(case.name) is None:
        return None
    changes = site.changes.get(site.cases[timed], []) if timed in site.cases else []
    series = site.history.machines[case][site.newest(case)]
    moves = [change.head for change in changes if change.status != "level"]
    start = min(max(moves, default=0), max(series)) if changes else max(series)
    return median(p.value for at, p in series.items() if at >= start and p.outcome == "ok")


def _gains(site: Site) -> Iterator[View]:
    """How much time each operation would save at the reference library's speed."""
    for case in site.history.merged:
        timed = OPERATIONS.get(case.label, "")
        if case.group == "against_reference.Headroom" and (ratio := _lately(site, case, timed)):
            seconds = site.now(timed)
            saved = seconds and seconds * max(0, 1 - 1 / ratio)
            command = seconds and f"loaderbench profile {bench(site.cases[timed])}"
            shown = site.cases[timed] if seconds else case
            found = {"ratio": ratio, "seconds": seconds, "saved": saved, "command": command}
            yield {"name": case.label, "case": shown, "floor": case, **found}


def _stages(site: Site) -> View:
    cases = {case.label: case for case in site.history.merged if case.group == "dataloaders.Stages"}
    seconds = {name: _lately(site, case, BATCH) for name, case in cases.items()}
    groups = {
        title: [(cases[name], max(0, seconds[name] or 0)) for name in names if seconds.get(name)]
        for title, names in STAGES.items()
    }
    return {"groups": groups, "top": max((value or 0 for value in seconds.values()), default=0)}


def _check(case: Case, series: Series) -> View:
    stretches = runs(series, lambda place: _state(case, series[place]))
    wrong = [run for run in stretches if run["state"] == "wrong"]
    error = max(numbers(series).values(), default=0)
    return {"case": case, "runs": stretches, "wrong": wrong, "error": error}


def _altered(site: Site) -> list[tuple[tuple[int, int], set[str]]]:
    """The cases whose output differed between two commits."""
    history, cases = site.history, defaultdict[tuple[int, int], set[str]](set)
    found = [(e.base, e.head, e.cases) for e in history.evidence if e.output_changed]
    found += [(c.base, c.head, (c.case,)) for c in history.confirmations if c.output_changed]
    for base, head, names in found:
        if {base, head} <= history.places.keys():
            cases[history.places[base], history.places[head]].update(names)
    return sorted(cases.items(), reverse=True)


def _troubles(site: Site) -> list[View]:
    """Failures and skips, gathered by reason, the latest first."""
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
