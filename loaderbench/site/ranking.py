"""What to optimise next: the parts of one batch, under the configuration that the library ships."""

from loaderbench.cases import Case
from loaderbench.site.operations import DEFAULT_BATCH, PARTS
from loaderbench.site.views import Site, View, bench

WORDS = {
    "screen": "Reading the screen",
    "rescale": "Rescaling the screen",
    "responses": "Reading the responses",
    "other_devices": "Reading the other devices",
    "transforms": "Transforms",
    "stacking": "Stacking the items",
    "handover": "Handing the batch over",
    "rest": "The rest",
}


def of(site: Site) -> View | None:
    """Return the parts, the longest first, and their sum. The result is None if none is measured.

    All are from one machine, and the whole is their sum, so they fit it.
    """
    if not (parts := [case for case in site.history.merged if case.group == PARTS]):
        return None
    setup = site.history.newest_machine(any_part := parts[0])
    here = (case for case in parts if site.history.newest_machine(case) == setup)
    cases, rows = {tuple(case.settings.values()): case for case in here}, []
    for (part, library), case in cases.items():
        if library == "measured" and (seconds := site.now(case.name)):
            reference = cases.get((part, "reference"))
            row: View = {"words": WORDS.get(part, part), "case": case, "seconds": seconds}
            in_reference = site.now(reference.name) if reference else None
            rows.append(row | {"reference": reference, "in_reference": in_reference})
    return {
        "rows": sorted(rows, key=lambda row: -row["seconds"]),
        "total": sum(row["seconds"] for row in rows),
        "case": any_part,
        "setup": setup,
        "place": max(site.history.machines[any_part][setup]),
        "command": f"loaderbench profile {bench(Case(DEFAULT_BATCH))}",
    }
