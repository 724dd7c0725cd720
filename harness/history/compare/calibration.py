"""What this machine can resolve: comparisons of identical code, and of code with a known slowdown.

Each run is a line of JSON, so that a calibration can be stopped, resumed and counted again.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, median
from typing import Any

from scipy.stats import binomtest

from harness import synthetic
from harness.errors import UserError
from harness.folders import write_atomically
from harness.history import machine, markdown
from harness.history.choice import Choice
from harness.history.compare.driver import SECONDS_A_CASE, Progress, bench, check
from harness.history.git import resolve

VERSION = 1
SLOWDOWNS = 0.05, 0.10  # in one process; with workers
WITH_WORKERS = r"\.Steady\.time_batch.*'multi_epoch', 2"
CASES = (
    r"\.(Sequence|PhaseShifted)\.time_interpolate.*'memmap'",
    r"\.Screen\.time_interpolate.*'none'",
    r"\.ControlRead\.time_read.*'npy', 'whole', 'warm'",
    r"\.Item\.time_item.*False",
    WITH_WORKERS,
)

Run = dict[str, Any]


def calibrate(
    choice: Choice,
    patterns: Sequence[str],
    minutes: float,
    busy: bool = False,
    file: Path | None = None,
    progress: Progress | None = None,
    seconds: float = SECONDS_A_CASE,
) -> list[Run]:
    """Add runs to those in `file` for about `minutes`, and at least one run of each kind."""
    check(patterns, seconds)
    commit, about = resolve(choice.clone, "HEAD"), setting(choice, seconds)
    runs = resume(file, about) if file else []
    kinds = [(load, slowed) for load in ("idle", "busy")[: 1 + busy] for slowed in (False, True)]
    deadline, longest = time.monotonic() + 60 * minutes, 0.0
    while True:
        done = [(run["load"], run["slowed"]) for run in runs if run["tool"] == "compare"]
        # A false alarm is the rarer event, so identical code gets twice the runs.
        load, slowed = kind = min(kinds, key=lambda kind: done.count(kind) * (1 + kind[1]))
        began = time.monotonic()
        if kind in done and began + longest >= deadline:
            return runs
        # A new measuring process for each run, as each of a user's comparisons has.
        with bench(choice, progress) as opened, other_core(load):
            names = opened.cases(patterns or CASES, controls=True)
            budget, slowdowns = seconds * len(names), SLOWDOWNS if slowed else None
            result = opened.compare(commit, commit, names, budget, explain=False, added=slowdowns)
        cases = [
            {
                key: getattr(case, key)
                for key in ("name", "verdict", "ratio", "low", "high", "blocks")
            }
            | {"workers": case.parallel, "truth": 1 + slowed * SLOWDOWNS[case.parallel]}
            for case in result.cases
            if case.verdict not in ("failed", "fixed", "skipped")
        ]
        if not cases:
            cause = result.cases[0].reason
            raise UserError(f"no case runs on HEAD ({cause}). Choose others with --bench.")
        figures = {"confidence": result.confidence, "seconds": result.seconds, "cases": cases}
        runs.append({**about, "tool": "compare", "load": load, "slowed": slowed, **figures})
        if file:
            append(file, runs[-1])
        longest = max(longest, time.monotonic() - began)


@contextmanager
def other_core(load: str) -> Iterator[None]:
    """While the load is "busy", one more process spins."""
    spin = f"import os\nwhile {load == 'busy'} and os.getppid() == {os.getpid()}: sum(range(9999))"
    with subprocess.Popen([sys.executable, "-c", spin], start_new_session=True) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def setting(choice: Choice, seconds: float = SECONDS_A_CASE) -> Run:
    """What all runs in a file have in common."""
    hardware = machine.describe()
    return {
        "version": VERSION,
        "library": f"{choice.package} {resolve(choice.clone, 'HEAD')[:8]}",
        "size": synthetic.chosen_size().name,
        "budget": f"{seconds:g} s a case",
        "machine": f"{hardware['num_cpu']} cores of {hardware['cpu']}",
    }


def resume(file: Path, about: Run) -> list[Run]:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    runs = read(file)
    for key, value in about.items():
        if other := next((run[key] for run in runs if run[key] != value), None):
            raise UserError(
                f"{file} holds runs with the {key} {other}, not {value}. Use a new file."
            )
    return runs


def append(file: Path, run: Run) -> None:
    write_atomically(file, file.read_text() + json.dumps(run) + "\n")


def read(file: Path) -> list[Run]:
    try:
        runs = [json.loads(line) for line in file.read_text().splitlines()]
        if any(run["version"] > VERSION for run in runs):
            raise UserError(f"{file} was written by a newer loaderbench. Upgrade it.")
        if runs:
            table(runs)
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{file} is not a calibration ({error!r}). Name another file.") from None
    return runs


def table(runs: Sequence[Run]) -> str:
    """Markdown: the counts for each tool and load, and then what `compare` made of each case."""
    groups: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run["tool"] != "compare", run["load"] != "idle")):
        groups.setdefault(f"{run['tool']}, {run['load']}", []).append(run)
    columns = [_counts(group) for group in groups.values()]
    counts = [[label, *(column[label] for column in columns)] for label in columns[0]]

    cases = [case for run in runs if run["tool"] == "compare" for case in run["cases"]]
    each = []
    for name in dict.fromkeys(case["name"] for case in cases):
        own = [case for case in cases if case["name"] == name]
        found = [case["verdict"] == "slower" for case in own if case["truth"] > 1]
        same = [case["verdict"] == "same" for case in own if case["truth"] == 1]
        widths = [(c["high"] / c["low"]) ** 0.5 - 1 for c in own if c["truth"] == 1 and c["low"]]
        width = f"± {100 * median(widths):.1f} %" if widths else ""
        each.append([f"`{name}`", width, *(f"{sum(k)} of {len(k)}" for k in (same, found))])

    about = "{library} at the {size} size, on {machine}.".format(**runs[0])
    return "\n\n".join(
        [
            f"{about} Brackets hold exact 95 % intervals.",
            markdown.table(["", *groups], counts),
            markdown.table(
                ["Case", "Identical code: interval", "Called same", "Slowdown found"], each
            ),
        ]
    )


def _counts(runs: Sequence[Run]) -> dict[str, str]:
    def flagged(case: Run) -> bool:
        return case["verdict"] in ("slower", "faster")

    identical = [run["cases"] for run in runs if not run["slowed"]]
    unchanged = [case for cases in identical for case in cases]
    slowed = [case for run in runs if run["slowed"] for case in run["cases"]]
    bounded = [case for case in unchanged + slowed if case["low"]]
    stated = min(run["confidence"] or 0 for run in runs)
    return {
        "Identical code called slower or faster, cases": _share([*map(flagged, unchanged)]),
        "The same, runs": _share([any(map(flagged, cases)) for cases in identical]),
        **{
            f"{100 * SLOWDOWNS[workers]:g} % slowdown found, {kind}": _share(
                [case["verdict"] == "slower" for case in slowed if case["workers"] == workers]
            )
            for workers, kind in enumerate(["in one process", "with workers"])
        },
        "Intervals that hold the true ratio": _share(
            [case["low"] <= case["truth"] <= case["high"] for case in bounded]
        ),
        "Their stated confidence": f"{100 * stated:.4g} %" if stated else "",
        "Seconds a case": f"{fmean(run['seconds'] / len(run['cases']) for run in runs):.1f}",
    }


def _share(hits: Sequence[bool]) -> str:
    if not hits:
        return ""
    low, high = binomtest(sum(hits), len(hits)).proportion_ci()
    return f"{sum(hits)} of {len(hits)} ({100 * low:.1f} to {100 * high:.1f} %)"
