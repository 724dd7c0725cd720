"""What this machine can resolve: comparisons of identical code, and of code with a known slowdown.

Each run is a line of JSON, so that a calibration can be stopped, resumed and counted again.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, median

from loaderbench import clock, markup
from loaderbench.errors import UserError
from loaderbench.gate.engine import check
from loaderbench.gate.queue.timer import SECONDS_A_CASE
from loaderbench.git import resolve
from loaderbench.history import jsonl, machine
from loaderbench.progress import Progress, silent
from loaderbench.project import Project

SLOWDOWN_ALONE = 0.05  # the share of time added to a case in one process: nightly's threshold
SLOWDOWN_WITH_WORKERS = 0.10  # the share added to a case with workers, whose times are noisier
SLOWDOWNS = SLOWDOWN_ALONE, SLOWDOWN_WITH_WORKERS
WITH_WORKERS = r"\.Steady\.time_batch.*'multi_epoch', 2"
CASES = (
    r"\.(Sequence|PhaseShifted)\.time_interpolate.*'memmap'",
    r"\.Screen\.time_interpolate.*'none'",
    r"\.ControlRead\.time_read.*'npy', 'whole', 'warm'",
    r"\.Item\.time_item.*False",
    WITH_WORKERS,
)


@dataclass(frozen=True)
class Trial:
    """The verdict on one case in a calibration run, beside the ratio that is known to be true."""

    name: str
    verdict: str
    low: float | None
    high: float | None
    truth: float  # the ratio that was planted
    workers: bool
    ratio: float | None = None
    blocks: int = 0


@dataclass(frozen=True)
class CalibrationRun(jsonl.Entry):
    """One comparison of a commit with itself, with or without a planted slowdown."""

    library: str
    size: str
    budget: str
    machine: str
    tool: str
    load: str  # "idle" or "busy"
    slowed: bool
    confidence: float | None
    seconds: float
    cases: list[Trial]


def calibrate(
    project: Project,
    patterns: Sequence[str],
    minutes: float,
    busy: bool = False,
    file: Path | None = None,
    progress: Progress = silent,
    seconds: float = SECONDS_A_CASE,
) -> list[CalibrationRun]:
    """Add runs to those in `file` for about `minutes`, and at least one run of each kind."""
    check(patterns, seconds)
    commit, about = resolve(project.clone, "HEAD"), setting(project, seconds)
    runs = resume(file, about) if file else []
    kinds = list(product(["idle", "busy"] if busy else ["idle"], [False, True]))
    deadline, longest = clock.monotonic() + 60 * minutes, 0.0
    while True:
        done = [(run.load, run.slowed) for run in runs if run.tool == "compare"]
        # A false alarm is the rarer event, so identical code gets twice the runs.
        counts = {
            (load, slowed): done.count((load, slowed)) * (2 if slowed else 1)
            for load, slowed in kinds
        }
        load, slowed = kind = min(kinds, key=counts.__getitem__)
        began = clock.monotonic()
        if kind in done and began + longest >= deadline:
            return runs
        # A new measuring process for each run, as each of a user's comparisons has.
        with project.gate(progress) as opened, other_core(load):
            names = opened.cases(patterns or CASES, controls=True)
            names = [name for name in names if opened.listed[name].timed]
            budget, slowdowns = seconds * len(names), SLOWDOWNS if slowed else None
            result = opened.compare(
                commit, commit, names, budget, final=False, everything=True, added=slowdowns
            )
        cases = [
            Trial(
                c.name,
                c.verdict,
                c.low,
                c.high,
                truth(slowed, c.parallel),
                c.parallel,
                c.ratio,
                c.blocks,
            )
            for c in result.cases
            if c.verdict not in ("failed", "fixed", "skipped")
        ]
        if not cases:
            cause = result.cases[0].reason
            raise UserError(f"no case runs on HEAD ({cause}). Choose others with --bench.")
        runs.append(
            CalibrationRun(
                *about, "compare", load, slowed, result.confidence, result.seconds, cases
            )
        )
        if file:
            jsonl.write(file, CalibrationRun, [*read(file), runs[-1]])
        longest = max(longest, clock.monotonic() - began)


def truth(slowed: bool, workers: bool) -> float:
    """Return the true ratio of a case's times: 1, or the slowdown that was planted in it."""
    return 1 + SLOWDOWNS[workers] if slowed else 1


@contextmanager
def other_core(load: str) -> Iterator[None]:
    """Keep one more process spinning during the block, if `load` is "busy"."""
    spin = f"import os\nwhile {load == 'busy'} and os.getppid() == {os.getpid()}: sum(range(9999))"
    with subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def setting(project: Project, seconds: float = SECONDS_A_CASE) -> tuple[str, str, str, str]:
    """Return what all runs in a file have in common: the library, size, budget and machine."""
    library = f"{project.name} {resolve(project.clone, 'HEAD')[:8]}"
    cores = "{num_cpu} cores of {cpu}".format(**machine.hardware())
    return library, project.origin[1], f"{seconds:g} s a case", cores


def resume(file: Path, about: Sequence[str]) -> list[CalibrationRun]:
    """Return the runs that are in `file`, and refuse it if their setting is not `about`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()  # an unwritable place shows now, and not after the first run
    runs = read(file)
    for run in runs:
        for key, value in zip(("library", "size", "budget", "machine"), about, strict=True):
            if (other := getattr(run, key)) != value:
                raise UserError(
                    f"{file} holds runs with the {key} {other}, not {value}. Use a new file."
                )
    return runs


def read(file: Path) -> list[CalibrationRun]:
    """Return the runs in a calibration's file, and refuse a file with any other line."""
    if jsonl.is_damaged(file, CalibrationRun):
        raise UserError(f"{file} is not a calibration, or has a damaged line. Name another file.")
    return jsonl.read(file, CalibrationRun)


def table(runs: Sequence[CalibrationRun]) -> str:
    """Return Markdown tables of the error counts for each tool and load, and for each case."""
    groups: dict[str, list[CalibrationRun]] = {}
    for run in sorted(runs, key=lambda run: (run.tool != "compare", run.load != "idle")):
        groups.setdefault(f"{run.tool}, {run.load}", []).append(run)
    columns = [_counts(group) for group in groups.values()]
    counts = [[label, *(column[label] for column in columns)] for label in columns[0]]

    cases = [case for run in runs if run.tool == "compare" for case in run.cases]
    each = []
    for name in dict.fromkeys(case.name for case in cases):
        own = [case for case in cases if case.name == name]
        found = [case.verdict == "slower" for case in own if case.truth > 1]
        same = [case.verdict == "same" for case in own if case.truth == 1]
        widths = [(c.high / c.low) ** 0.5 - 1 for c in own if c.truth == 1 and c.low and c.high]
        width = f"± {100 * median(widths):.1f} %" if widths else ""
        each.append([f"`{name}`", width, *(f"{sum(k)} of {len(k)}" for k in (same, found))])

    about = "{library} at the {size} size, on {machine}.".format(**vars(runs[0]))
    return "\n\n".join(
        [
            f"{about} Brackets hold exact 95 % intervals.",
            markup.table(["", *groups], counts),
            markup.table(
                ["Case", "Identical code: interval", "Called same", "Slowdown found"], each
            ),
        ]
    )


def _counts(runs: Sequence[CalibrationRun]) -> dict[str, str]:
    """Return one column of the table: how often these runs erred, by each row's label."""

    def flagged(case: Trial) -> bool:
        return case.verdict in ("slower", "faster")

    identical = [run.cases for run in runs if not run.slowed]
    unchanged = [case for cases in identical for case in cases]
    slowed = [case for run in runs if run.slowed for case in run.cases]
    held = [c.low <= c.truth <= c.high for c in unchanged + slowed if c.low and c.high]
    stated = min(run.confidence or 0 for run in runs)
    column = {
        "Identical code called slower or faster, cases": _share([*map(flagged, unchanged)]),
        "The same, runs": _share([any(map(flagged, cases)) for cases in identical]),
    }
    for workers, kind in (False, "in one process"), (True, "with workers"):
        found = [case.verdict == "slower" for case in slowed if case.workers == workers]
        column[f"{100 * SLOWDOWNS[workers]:g} % slowdown found, {kind}"] = _share(found)
    return column | {
        "Intervals that hold the true ratio": _share(held),
        "Their stated confidence": f"{100 * stated:.4g} %" if stated else "",
        "Seconds a case": f"{fmean(run.seconds / len(run.cases) for run in runs):.1f}",
    }


def _share(hits: Sequence[bool]) -> str:
    """Say how many of `hits` are true, with the exact 95 % interval of that share."""
    from scipy.stats import binomtest  # its import is slow, and only the table needs it

    if not hits:
        return ""
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return f"{sum(hits)} of {len(hits)} ({100 * low:.1f} to {100 * high:.1f} %)"
