"""What to optimise next: where a batch's time goes, and what each operation could gain."""

from collections.abc import Iterator

from loaderbench.site.choices import BATCH_SIZE
from loaderbench.site.operations import FLOOR, STAGES, timed_case_of
from loaderbench.site.views import Site, View, bench

ITEM_STAGES = {
    "read": "Reading the devices",
    "transform": "Transforms",
    "fetch": "The rest of the item",
}
BATCH_STAGES = ITEM_STAGES | {"batchify": "Stacking the items", "handover": "The handover"}
# The operations that the suite's own batch runs. The others need another option or recording.
IN_THE_BATCH = "batch", "item", "experiment", "screen", "phase_shifted nearest"


def gains(site: Site) -> list[View]:
    """Return the time that a batch would save with each operation at the reference's speed.

    The operations that the batch runs come first, and among them the largest saving.
    """
    found = sorted(_gains(site), key=lambda row: (-(row["saved"] or 0), -row["ratio"]))
    return sorted(found, key=lambda row: not row["is_in_the_batch"])


def _gains(site: Site) -> Iterator[View]:
    """Yield a row for each operation that has a ratio to the reference library."""
    for case in site.history.merged:
        if case.group != FLOOR or not (ratio := site.now(case.name)):
            continue
        timed = timed_case_of(case)
        seconds = site.now(timed)
        calls_in_a_batch = 1 if case.label == "batch" else BATCH_SIZE
        yield {
            "name": case.label,
            "case": site.cases[timed] if seconds else case,
            "floor": case,
            "ratio": ratio,
            "seconds": seconds,
            "saved": seconds and calls_in_a_batch * seconds * max(0, 1 - 1 / ratio),
            "is_in_the_batch": case.label in IN_THE_BATCH,
            "command": seconds and f"loaderbench profile {bench(site.cases[timed])}",
        }


def parts(site: Site) -> list[View]:
    """Return a table for a batch and one for an item, each with its stages, the longest first."""
    cases = {case.label: case for case in site.history.merged if case.group == STAGES}
    seconds = {name: max(0, site.now(case.name) or 0) for name, case in cases.items()}
    wholes = []
    for title, stages, count in (
        (f"A batch of {BATCH_SIZE}", BATCH_STAGES, 1),
        ("An item", ITEM_STAGES, BATCH_SIZE),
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
