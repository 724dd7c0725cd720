"""What to optimise next: where a batch's time goes, and what each operation could gain."""

from collections.abc import Iterator
from statistics import median

from loaderbench.cases import Case
from loaderbench.site.choices import BATCH as ITEMS
from loaderbench.site.views import Site, View, bench

OF_AN_ITEM = {
    "read": "Reading the devices",
    "transform": "Transforms",
    "fetch": "The rest of the item",
}
OF_A_BATCH = OF_AN_ITEM | {"batchify": "Stacking the items", "handover": "The handover"}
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
# Those that the suite's own batch runs. The others need another option or recording.
IN_THE_BATCH = "batch", "item", "experiment", "screen", "phase_shifted nearest"


def gains(site: Site) -> list[View]:
    """The time that a batch would save with each operation at the reference library's speed."""
    found = sorted(_gains(site), key=lambda row: (-(row["saved"] or 0), -row["ratio"]))
    return sorted(found, key=lambda row: not row["is_in_the_batch"])


def _gains(site: Site) -> Iterator[View]:
    for case in site.history.merged:
        timed = OPERATIONS.get(case.label, "")
        if case.group == "against_reference.Headroom" and (ratio := _lately(site, case, timed)):
            seconds, calls = site.now(timed), 1 if case.label == "batch" else ITEMS
            yield {
                "name": case.label,
                "case": site.cases[timed] if seconds else case,
                "floor": case,
                "ratio": ratio,
                "seconds": seconds,
                "saved": seconds and calls * seconds * max(0, 1 - 1 / ratio),
                "is_in_the_batch": case.label in IN_THE_BATCH,
                "command": seconds and f"loaderbench profile {bench(site.cases[timed])}",
            }


def parts(site: Site) -> list[View]:
    """For a batch and for an item, the stages that add up to it."""
    cases = {case.label: case for case in site.history.merged if case.group == "dataloaders.Stages"}
    seconds = {name: max(0, _lately(site, case, BATCH) or 0) for name, case in cases.items()}
    wholes = []
    for title, stages, count in (
        (f"A batch of {ITEMS}", OF_A_BATCH, 1),
        ("An item", OF_AN_ITEM, ITEMS),
    ):
        rows = [
            (cases[name], words, seconds[name] / count)
            for name, words in stages.items()
            if seconds.get(name)
        ]
        if rows:
            rows.sort(key=lambda row: -row[2])
            wholes.append({"title": title, "rows": rows, "total": sum(row[2] for row in rows)})
    return wholes


def _lately(site: Site, case: Case, timed: str) -> float | None:
    """The median of a tracked case, since the last step of the timed case that goes with it."""
    if site.now(case.name) is None:
        return None
    changes = site.changes.get(site.cases[timed], []) if timed in site.cases else []
    series = site.history.machines[case][site.newest(case)]
    moves = [change.head for change in changes if change.status != "level"]
    start = min(max(moves, default=0), max(series)) if changes else max(series)
    return median(p.value for at, p in series.items() if at >= start and p.outcome == "ok")
