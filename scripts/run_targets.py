"""Measure `loaderbench run` against its targets. It needs the extra 'frameworks'.

python -m scripts.run_targets stall      loops with a slow line, beside their own stopwatches
python -m scripts.run_targets healthy    the same loops without it
python -m scripts.run_targets fast       their weights and times with --fast and without
python -m scripts.run_targets overhead   a watched epoch over a plain one, in turns
python -m scripts.run_targets memory     the watcher's memory over 100,000 steps
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import psutil
import torch

import harness
from loaderbench import clock
from loaderbench.timing import paired
from loaderbench.timing.watch.verdict import verdict_on, warnings_on
from loaderbench.training.script.saved import read
from scripts.training_loops import COMMON, LOOPS

RUN = "-m", "loaderbench", "run"
STEP = 0.05  # seconds of a step in `overhead`, a short one for a model on a GPU
STEPS = 100  # of its epoch, which thus has the five seconds in which samples are densest
BATCH = 32  # items
TURNS = 6  # pairs of epochs, half of them in each order


@contextmanager
def _folder_with(name: str) -> Iterator[Path]:
    """Give a temporary folder whose train.py is the training loop of this name."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(COMMON + LOOPS[name])
        yield Path(folder)


def _train(folder: Path, *arguments: str, planted: bool = True) -> dict[str, Any]:
    """Run train.py. Return what it says of itself, and the `seconds` of its whole process."""
    began = clock.now()
    done = subprocess.run(
        [sys.executable, *arguments, "train.py"],
        cwd=folder,
        env=os.environ | {"PLANTED": str(int(planted))},
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(done.stdout) | {"seconds": clock.now() - began}


def _chosen() -> list[str]:
    """List the loops whose names hold a word from the command line, or else all of them."""
    return [name for name in LOOPS if any(word in name for word in sys.argv[2:] or [""])]


def stall() -> None:
    """Print each loop's stall beside its own stopwatch, and whether the planted line is first."""
    for name in _chosen():
        with _folder_with(name) as folder:
            own = _train(folder, *RUN, "--save", "run.json")
            run = read(folder / "run.json")
        lines = verdict_on([run]).lines
        first = "planted" if lines and "planted" in lines[0].code else lines and lines[0].code
        print(f"{name}: stall {run.stall:.3f}, stopwatch {own['stall']:.3f}; first line: {first}")


def healthy() -> None:
    """Print the verdict and the warnings on each loop without its slow line."""
    for name in _chosen():
        with _folder_with(name) as folder:
            own = _train(folder, *RUN, "--save", "run.json", planted=False)
            run = read(folder / "run.json")
        print(f"{name}, stopwatch {own['stall']:.3f}: {run.verdict} Warnings: {warnings_on([run])}")


def fast() -> None:
    """Print whether `--fast` keeps each loop's weights, and how much faster it makes the loop."""
    for name in _chosen():
        ratios, outside, weights = [], [], set()
        with _folder_with(name) as folder:
            for turn in range(4):
                order = (turn % 2 == 0, turn % 2 == 1)
                runs = {fast: _train(folder, *((*RUN, "--fast") if fast else ())) for fast in order}
                ratios.append(runs[False]["loop"] / runs[True]["loop"])
                plain, sped = (runs[fast]["seconds"] - runs[fast]["loop"] for fast in (False, True))
                outside.append(sped - plain)
                weights |= {run["weights"] for run in runs.values()}
        print(
            f"{name}: {'the same' if len(weights) == 1 else 'OTHER'} weights, a loop "
            f"{geometric_mean(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"and {median(outside):.2f} s more outside it"
        )


class _Pictures(torch.utils.data.Dataset[Any]):
    """A dataset whose items each compute for so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return STEPS * BATCH

    def __getitem__(self, index: int) -> Any:
        _compute(self._seconds)
        return torch.full((3, 64, 64), float(index)), index


def _compute(seconds: float) -> None:
    """Keep a core and the GIL busy for so many seconds of this thread's own time."""
    end = clock.thread_time() + seconds
    while clock.thread_time() < end:
        sum(range(1000))


def _overhead_of(workers: int, seconds: float) -> paired.Estimate:
    """Return a watched epoch's time over a plain one's, where an item computes for `seconds`.

    The step is the loop's own work, so whatever takes the GIL or a core from it shows.
    """
    weight = torch.ones(1, requires_grad=True)

    def epoch(loader: Any, watched: bool) -> float:
        with harness.watch() if watched else nullcontext():
            start = clock.now()
            for _ in loader:
                _compute(STEP)
                weight.sum().backward()
            return clock.now() - start

    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(_Pictures(seconds), BATCH, num_workers=workers)
    with harness.watch():  # its imports
        next(iter(loader))
    logs = []
    for turn in range(TURNS):
        times = {watched: epoch(loader, watched) for watched in (turn % 2 > 0, turn % 2 == 0)}
        logs.append(math.log(times[True] / times[False]))
    return paired.estimate(logs, paired.RUN_ERROR, once=True)


def overhead() -> None:
    """Print what watching costs with no workers, with idle ones and with busy ones."""
    cores = len(os.sched_getaffinity(0))
    for workers, seconds in (0, 0), (cores, 0), (cores, STEP * cores / BATCH):
        found = _overhead_of(workers, seconds)
        kind = f"{workers} workers{' that fill every core' if seconds else ''}"
        print(f"{kind}: {found.ratio:.3f} ({found.low:.3f} to {found.high:.3f})")


def memory() -> None:
    """Print the process's memory early, midway and late in a long watched run."""
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(8000, 4)), 8)
    with harness.watch():
        for epoch in range(1, 101):
            for (batch,) in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            if epoch in (10, 50, 100):
                print(f"{epoch * 1000:,} steps: {psutil.Process().memory_info().rss / 1e6:.1f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stall, healthy, fast, overhead, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]]()
