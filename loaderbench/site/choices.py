"""The choices that a lab makes, answered from the recorded cases."""

from collections.abc import Iterable
from typing import NamedTuple

from loaderbench.cases import Case
from loaderbench.history.findings import amount
from loaderbench.site.views import Site, View
from loaderbench.units import times

BATCH_SIZE = 4  # items in the suite's batches, unless a case says otherwise
CLOSE = 1.25  # a ratio of two stored times. Separate runs are noisy, so less shows no winner
SOURCES = {
    "npy": ".npy, mapped",
    "png_opencv": "PNG with OpenCV",
    "h264_pyav": "H.264 with PyAV",
    "h264_opencv": "H.264 with OpenCV",
    "h264_torchcodec": "H.264 with torchcodec",
}
# Each loader setting has a case for its time, and may have one for its peak memory.
LOADERS = {
    "No workers": ("Steady.time_batch('multisession', 0)", ""),
    "No workers, batches of 1": ("BatchSize.time_batch(1)", ""),
    "No workers, batches of 16": ("BatchSize.time_batch(16)", ""),
    "No workers, cache_data": ("Cached.time_batch(0)", ""),
    "2 workers a session": (
        "Steady.time_batch('multisession', 2)",
        "Memory.track_peak('multisession', False)",
    ),
    "2 workers a session, cache_data": (
        "Cached.time_batch(2)",
        "Memory.track_peak('multisession', True)",
    ),
    "2 workers a session, concat loader": (
        "Steady.time_batch('concat', 2)",
        "Memory.track_peak('concat', False)",
    ),
    "harness.DataLoader on one session, 1 worker": ("Reusing.time_batch(1)", ""),
    "harness.DataLoader on one session, 2 workers": (
        "Reusing.time_batch(2)",
        "ReusingMemory.track_peak",
    ),
    "ThreadedDataLoader on one session, 1 thread": ("Threaded.time_batch(1)", ""),
    "ThreadedDataLoader on one session, 2 threads": (
        "Threaded.time_batch(2)",
        "ThreadedMemory.track_peak",
    ),
}


class Cell(NamedTuple):
    """One value in a table of choices, with the case that it comes from."""

    case: Case
    seconds: float  # for one item; or the value, if it is no time
    text: str


def items(case: Case) -> int | None:
    """Return how many items one call of a case loads, if it loads batches of a known size."""
    if case.group == "dataloaders.BatchSize":
        return int(case.params[0])
    groups = "Steady", "Sessions", "Cached", "Reusing", "Threaded", "Split"
    return BATCH_SIZE if case.group.removeprefix("dataloaders.") in groups else None


def of(site: Site) -> list[View]:
    """Return a table for each of a lab's questions that the results can answer."""
    read = "numpy_loading.ControlRead.time_read({!r}, '{}', '{}')".format
    storage = {
        label: (
            f"decoding.ControlChunk.time_read({source!r})",
            f"decoding.ControlOpen.time_open({source!r})",
            f"decoding.ControlSize.track_bytes({source.partition('_')[0]!r})",
        )
        for source, label in SOURCES.items()
    }
    mapping = {
        label: (
            read(kind, "chunk", "warm"),
            read(kind, "chunk", "cold"),
            read(kind, "whole", "warm"),
        )
        for kind, label in (("npy_mmap", "Mapped"), ("npy", "Read whole"))
    }
    loaders = {
        label: (f"dataloaders.{timed}", f"dataloaders.{memory}")
        for label, (timed, memory) in LOADERS.items()
    }
    tables = (
        (".npy or H.264?", ("60 frames", "Opening", "A trial on disk"), storage),
        ("Mapped or whole?", ("60 frames", "From a cold disk", "Every frame"), mapping),
        ("Which loader settings?", ("Items a second", "Peak memory"), loaders),
    )
    return [view for table in tables if (view := _table(site, *table))]


def _table(site: Site, question: str, columns: Iterable[str], names: View) -> View | None:
    """Rank the choices of one question by their first column, and put the answer in words.

    `names` has, for each choice, the name of a case for each column. The result is None if no
    choice has been measured.
    """
    firsts = [site.cases[row[0]] for row in names.values() if site.now(row[0])]
    if not firsts:
        return None
    setup = site.history.newest_machine(firsts[0])  # times of two machines cannot be compared

    def cell(name: str) -> Cell | None:
        if name not in site.cases:
            return None
        case = site.cases[name]
        is_elsewhere = case.timed and site.history.newest_machine(case) != setup
        if is_elsewhere or not (value := site.now(name)):
            return None
        if count := items(case):
            return Cell(case, value / count, amount(count / value))
        return Cell(case, value, amount(value, case.unit))

    rows = {label: [cell(name) for name in row] for label, row in names.items()}
    ranked = sorted((row[0].seconds, label) for label, row in rows.items() if row[0])
    quickest = ranked[0][0]
    close = [label for seconds, label in ranked if seconds < CLOSE * quickest]
    answer = f"{'Quickest' if len(close) == 1 else 'About equally quick'}: {'; '.join(close)}."
    if rest := ranked[len(close) :]:
        next_seconds, next_label = rest[0]
        answer += f" The next ({next_label}) takes {times(next_seconds / quickest)} as long."
    return {
        "question": question,
        "answer": answer if ranked[1:] else "Only one of the choices has been measured.",
        "columns": columns,
        "rows": {label: rows[label] for _, label in ranked},
        "missing": [label for label in rows if not rows[label][0]],
        "setup": setup,
    }
