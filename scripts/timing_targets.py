"""Measure the targets of the timing tools. Exits with 1 if one is missed.

    python scripts/timing_targets.py [spans] [bookkeeping] [overhead] [fast] [planted]

Images come from an ImageFolder where torchvision is installed.
"""

import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from harness import diagnose, split_dataloader, stage
from loaderbench import clock
from loaderbench.stages import tracing
from loaderbench.training.script.uses import Uses

PLANTED = 0.040  # seconds a batch in the slow stage, far above the error of a sleep
STEP = 0.008  # seconds of the step, so that the planted stage outweighs it even with two workers
FAST_MOST = 1.18  # times a plain loop over single numbers: what `run --fast` took in version 0.2.0
IN_WORKERS = "read", "decode", "transform", "mine", "fetch", "batchify", "handover"
IN_STEP = "step", "forward", "backward"


def paired(ours: Callable[[], float], theirs: Callable[[], float], turns: int) -> tuple[float, str]:
    """Return the median ratio over turns in alternating order, and a line with its interval."""
    pairs = []
    for turn in range(turns):
        times = [side() for side in ((ours, theirs) if turn % 2 else (theirs, ours))]
        pairs.append(times if turn % 2 else times[::-1])
    ratios = [a / b for a, b in pairs]
    resampled = np.median(np.random.default_rng(0).choice(ratios, (2000, turns)), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    ratio, (a, b) = statistics.median(ratios), np.median(pairs, axis=0) * 1e6
    return ratio, f"{ratio:.3f} ({low:.3f} to {high:.3f}): {a:,.2f} against {b:,.2f} µs"


def held(line: str, holds: bool) -> bool:
    """Print a result with whether it meets its target, and return that."""
    print(f"{'met   ' if holds else 'MISSED'} {line}", flush=True)
    return holds


def spans() -> Iterator[bool]:
    """Time a stage timer against torch's `record_function`, both recording and idle."""

    def cost(timer: Any) -> float:
        return timeit.timeit("with timer('x'): pass", globals={"timer": timer}, number=3000) / 3000

    def recorded() -> float:
        with tracing(), stage("outer"):
            return cost(stage)

    theirs = partial(cost, torch.profiler.record_function)  # at its cheapest: with no profiler
    for label, ours, most in ("recording", recorded, 0.2), ("idle", partial(cost, stage), 0.1):
        ratio, line = paired(ours, theirs, 40)
        yield held(f"span, {label}, over record_function: {line}", ratio <= most)


class Images(torch.utils.data.Dataset):
    """Photographs in memory, cropped, flipped and normalized."""

    def __init__(self) -> None:
        self.pixels = torch.randint(256, (64, 3, 256, 256), dtype=torch.uint8)
        self.transform = lambda image: (image[:, 16:240, 16:240].flip(2) / 255 - 0.45) / 0.22

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.pixels[index % 64]), index


@contextmanager
def image_folder() -> Iterator[Any]:
    """Give 2,000 JPEG files under the usual ImageNet transforms, or None with no torchvision."""
    if not find_spec("torchvision"):
        print("no torchvision, so no ImageFolder")
        yield None
        return
    from torchvision import datasets, transforms

    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "class")).mkdir()
        for number in range(2000):
            if number < 50:
                image = transforms.ToPILImage()(torch.rand(3, 75, 100))
                image.resize((500, 375)).save(folder / f"{number}.jpg", quality=90)
            else:
                (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 50}.jpg")
        steps = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
        finish = transforms.ToTensor(), transforms.Normalize(0.45, 0.22)
        yield datasets.ImageFolder(root, transforms.Compose([*steps, *finish]))


def pace(loader: DataLoader, batches: int, diagnosed: bool) -> float:
    """Return the seconds from batch to batch by the step's clock, so with all our bookkeeping."""
    warmup, stamps = max(1, 2 * loader.num_workers), []

    def step(_: object) -> None:
        stamps.append(clock.now())

    torch.manual_seed(0)
    if diagnosed:
        diagnose(loader, step, batches, warmup)
    else:
        for batch in islice(loader, warmup + batches):
            step(batch)
    return (stamps[-1] - stamps[warmup - 1]) / batches


def bookkeeping() -> Iterator[bool]:
    """Measure what `diagnose` adds to a batch, on items too cheap for their noise to hide it."""

    class Cheap(torch.utils.data.Dataset):
        def __init__(self) -> None:  # the same timers as in an ImageFolder
            self.samples, self.loader, self.transform = range(20_000), abs, abs

        def __len__(self) -> int:
            return len(self.samples)

        def __getitem__(self, index: int) -> int:
            return self.transform(self.loader(index))

    with image_folder() as folder:
        for workers in 0, 2:
            run = partial(pace, DataLoader(Cheap(), 16, num_workers=workers), 100)
            added = statistics.median(run(True) - run(False) for _ in range(10))
            whole = pace(DataLoader(folder or Images(), 16, num_workers=workers), 16, False)
            line = f"{added * 1e6:.0f} µs, {added / whole:.2%} of a batch of images"
            yield held(f"added to a batch, {workers} workers: {line}", added < 0.02 * whole)


def overhead() -> Iterator[bool]:
    """Time `diagnose` against a plain loop over the same images."""
    with image_folder() as folder:
        name, dataset = ("ImageFolder", folder) if folder else ("images in memory", Images())
        for workers, batches, turns in (0, 2, 80), (2, 16, 50), (2, 50, 30):
            run = partial(pace, DataLoader(dataset, 16, num_workers=workers), batches)
            ratio, line = paired(partial(run, True), partial(run, False), turns)
            case = f"{name}, {workers} workers, {batches} batches"
            yield held(f"diagnosed over plain, {case}: {line}", ratio < 1.02)


def fast() -> Iterator[bool]:
    """Measure what the noting of waits under `run --fast` adds to a batch of one number."""
    numbers: Any = range(1000)

    def cost(noted: bool) -> float:
        with Uses().noting() if noted else nullcontext():
            batches = iter(DataLoader(numbers, None))
            return timeit.timeit(batches.__next__, number=len(numbers)) / len(numbers)

    ratio, line = paired(partial(cost, True), partial(cost, False), 100)
    yield held(f"noted by --fast over plain, a batch of one number: {line}", ratio <= FAST_MOST)


class Planted:
    """A dataset, a batch and a model that take PLANTED seconds in one stage."""

    def __init__(self, slow: str) -> None:
        self.slow, self.samples = slow, range(1000)
        self.loader = partial(self.spend, "decode")
        self.transform = partial(self.spend, "transform")
        device = SimpleNamespace(interpolate=partial(self.spend, "read"))
        self._experiment = SimpleNamespace(devices={"device": device})

    def spend(self, name: str, value: Any = None) -> Any:
        """Sleep if `name` is the slow stage, and pass the value on."""
        if name == self.slow:
            clock.sleep(PLANTED)
        return value

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> int:
        index = self._experiment.devices["device"].interpolate(index)
        with stage("mine"):
            self.spend("mine")
        return self.spend("fetch", self.transform(self.loader(index)))

    def collate(self, items: list[int]) -> "Cargo":
        return self.spend("batchify", Cargo(self.slow))


class Cargo:
    """A batch with no tensor, whose hand-over would add a cost that is not known."""

    def __init__(self, slow: str) -> None:
        self.slow = slow

    def __reduce__(self) -> Any:
        clock.sleep(PLANTED * (self.slow == "handover"))
        return Cargo, (self.slow,)

    def to(self, *_: Any, **__: Any) -> "Cargo":
        clock.sleep(PLANTED * (self.slow == "transfer"))
        return self

    def pin_memory(self) -> "Cargo":
        clock.sleep(PLANTED * (self.slow == "pin"))
        return self


def plant(slow: str, workers: int) -> bool:
    """Check that `diagnose` names the `slow` stage, and gets its time and the stall right."""
    data: Any = Planted(slow)
    loader: Any = DataLoader(
        data, num_workers=workers, collate_fn=data.collate, pin_memory=slow == "pin"
    )
    if slow == "transfer":
        loader = split_dataloader(loader, ["cpu"] * 2)[0]
    model = torch.nn.Linear(1, 1)
    model.register_forward_pre_hook(lambda *_: data.spend("forward"))
    model.weight.register_hook(partial(data.spend, "backward"))

    def step(batch: Any) -> None:
        due = clock.now() + (PLANTED if slow == "step" else STEP)
        model(torch.ones(1)).backward()
        clock.sleep(max(0, due - clock.now()))  # so that the model's time is part of STEP

    report = diagnose(loader, step, 20, 4)
    if slow in IN_STEP:
        stall = 0.0
    elif workers and slow != "transfer":  # the step runs meanwhile
        stall = 1 - STEP / (PLANTED / (workers if slow in IN_WORKERS else 1))
    else:
        stall = PLANTED / (PLANTED + STEP)
    error = report.stages[slow].mean / PLANTED - 1
    return held(
        f"planted in {slow:9} {workers} workers: named {report.bottleneck:9} time {error:+.1%}, "
        f"stall {report.stall:.3f} for {stall:.3f}",
        report.bottleneck == slow and abs(error) <= 0.1 and abs(report.stall - stall) <= 0.05,
    )


def planted() -> Iterator[bool]:
    """Plant a cost in each stage in turn, with workers and without."""
    if not (cuda := torch.cuda.is_available()):
        print("no CUDA, so nothing is pinned")
    for slow in *IN_WORKERS, *["pin"] * cuda, "transfer", *IN_STEP:
        for workers in (2,) if slow == "handover" else (0, 2):
            yield plant(slow, workers)


def main() -> None:
    parts = {part.__name__: part for part in (spans, bookkeeping, overhead, fast, planted)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    torch.set_num_threads(1)
    results = [holds for name in sys.argv[1:] or parts for holds in parts[name]()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
