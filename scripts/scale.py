"""How our own time and memory grow with the size of a session, its trials and their number.

    python scripts/scale.py

It writes up to 2.5 GB into a temporary folder. Generating and examining each get a new process.
The memory of a step is the rise of its peak RSS.
"""

import argparse
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import synthetic
from harness.workloads.scale import MANY_TRIALS
from loaderbench import clock
from loaderbench.folders import view
from loaderbench.recordings import prepare
from loaderbench.recordings.session import need

STANDARD, LARGE = synthetic.SIZES["standard"], synthetic.SIZES["large"]
PAIRS = [
    {"standard": (STANDARD, 1), "10 times standard": (LARGE, 1)},
    {"1,000 trials": (replace(MANY_TRIALS, videos=334), 1), "10,000 trials": (MANY_TRIALS, 1)},
    {"3 sessions": (STANDARD, 3), "30 sessions": (STANDARD, 30)},
]
MOST_GROWTH = 15  # times the processor time, for ten times the work: linear, with room for noise
LEAST_SECONDS = 0.005  # that a step is taken to need. Below that, a ratio is noise


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Do `work`, and return its processor seconds and the MB by which it raised the peak RSS."""
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, clock.process_time()
    work()
    seconds = clock.process_time() - began
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def generate(size: synthetic.Size, count: int, folder: Path) -> dict[str, tuple[float, float]]:
    """Write `count` synthetic sessions into `folder`, and return the cost of that."""
    spec = synthetic.Sessions(tuple(synthetic.Session(size, seed) for seed in range(count)))
    return {"generate": cost(partial(synthetic.write, spec, folder / "data"))}


def examine(folder: Path) -> dict[str, tuple[float, float]]:
    """Check, view and size up the sessions in `folder`, and return the cost of each step."""
    found = []
    costs = {"check": cost(lambda: found.append(prepare.checked([folder / "data"], None)))}
    sessions, config, _ = found[0]
    costs["view"] = cost(lambda: [view(s.folder, folder / s.folder.name) for s in sessions])
    return costs | {"estimate": cost(partial(need, sessions, config))}


def measure(size: synthetic.Size, count: int) -> dict[str, tuple[float, float]]:
    """Return the cost of every step on `count` sessions of this size."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        costs = pool.submit(generate, size, count, Path(folder)).result()
        return costs | pool.submit(examine, Path(folder)).result()


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    print("| | Generate | Check | View | Estimate |\n|---|---|---|---|---|")
    missed = []
    for pair in PAIRS:
        small, large = rows = [measure(*case) for case in pair.values()]
        for name, row in zip(pair, rows, strict=True):
            cells = [f"{seconds * 1e3:,.1f} ms, {mb:.0f} MB" for seconds, mb in row.values()]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        missed += [
            f"{step} at {name}"
            for step in small
            if large[step][0] > MOST_GROWTH * max(small[step][0], LEAST_SECONDS)
        ]
    if missed:
        raise SystemExit(f"Grew more than {MOST_GROWTH} times: {', '.join(missed)}")


if __name__ == "__main__":
    main()
