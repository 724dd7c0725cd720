"""Race our two loaders against torch's DataLoader, torchdata.nodes, SPDL and Grain.

    python scripts/loader_speed.py [clips] [short] [arrays] [chunks] [jpeg] [tiny] [rows] [python]

All settings of all contenders take turns, and each contender is shown at its best median. torch's
DataLoader and ours try the same `prefetch_factor`s, and their memory is also compared at each.
Exits with 1 if a target is missed. `chunks` uses experanto where it can be imported.
The extra `frameworks` has the contenders. `--against-torch` leaves out all but two.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    TensorDataset,
    default_collate,
)

import harness
from harness import synthetic
from harness.library import measured
from harness.workloads import configs
from harness.workloads.data import scratch_view
from loaderbench import clock
from loaderbench.folders import build_once, cache_root

WORKERS = 2  # one for each core of the machine that the figures are from
PREFETCH_FACTORS = 1, 2  # batches for each worker: the least, and torch's default
LEVEL = 0.95  # of another's rate, which counts as equal within the noise
PROCESSES = f"torch, {WORKERS} processes"
TORCH = "torch, no workers", PROCESSES
REUSING, THREADED, THREADS = OURS = "harness.DataLoader", "ThreadedDataLoader", "... thread_safe"
Setting = Callable[[Any, "Work"], Iterable[Any]]  # of a dataset


class Clips:
    """Each item is 60 x 144 x 256 float32, cast from a video in memory."""

    def __init__(self) -> None:
        frames = np.random.default_rng(0).integers(256, size=(2000, 144, 256), dtype=np.uint8)
        self.video = torch.from_numpy(frames)

    def __len__(self) -> int:
        return len(self.video) - 60

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.video[index : index + 60].float()


class ArrayClips(Clips):
    """Each item is a clip as a NumPy array, which `np.stack` keeps as an array."""

    def __getitem__(self, index: int) -> Any:
        return self.video.numpy()[index : index + 60].astype(np.float32)


class FewClips:
    """Each item is 16 x 3 x 224 x 224 float32. An epoch is so short that its start counts."""

    def __init__(self) -> None:
        frames = np.random.default_rng(0).integers(256, size=(208, 3, 224, 224), dtype=np.uint8)
        self.video = torch.from_numpy(frames)

    def __len__(self) -> int:
        return len(self.video) - 16

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.video[index : index + 16].float()


class Tiny:
    """Each item is 64 floats, and the dataset can only be asked for one at a time."""

    def __init__(self) -> None:
        self.rows = torch.rand(200_000, 64)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.rows[index]


class Arithmetic:
    """Each item runs a loop that holds the GIL."""

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> int:
        return sum(n * index % 7 for n in range(20_000))


def chunks() -> Any:
    """Return the measured library's ChunkDataset over one synthetic session."""
    library = measured()
    print(f"The dataset is {library.package}'s ChunkDataset.")
    [folder] = synthetic.sessions(1, "standard")
    with warnings.catch_warnings(action="ignore"):
        return library.dataset(scratch_view(folder), library.config(configs.training()))


def photographs() -> Any:
    """Return a dataset of JPEG files of ImageNet's usual size, with the usual crop and flip."""
    from PIL import Image
    from torchvision import datasets, transforms

    def write(folder: Path) -> None:
        (folder / "class").mkdir()
        rng = np.random.default_rng(0)
        for number in range(512):
            coarse = Image.fromarray(rng.integers(256, size=(94, 125, 3), dtype=np.uint8))
            coarse.resize((500, 375)).save(folder / f"class/{number}.jpg", quality=90)

    usual = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    folder = build_once(cache_root() / "photographs", write)
    images = datasets.ImageFolder(folder, transforms.Compose([*usual, transforms.ToTensor()]))
    return ConcatDataset([images] * 20)


def rows() -> Any:
    return TensorDataset(torch.rand(200_000, 16), torch.rand(200_000))


@dataclass(frozen=True)
class Work:
    """A dataset to race on, with its batch size and its target."""

    dataset: Callable[[], Any]
    batch_size: int
    seconds: float  # of one turn
    target: float  # the rate of harness.DataLoader over torch's best
    collate: Callable[[Any], Any] = default_collate
    tiny_items: bool = False  # only then can our loader without workers differ from torch's


WORK = {
    "clips": Work(Clips, 16, 4.0, 3),
    "short": Work(FewClips, 8, 3.0, 3),
    "arrays": Work(ArrayClips, 16, 4.0, 1.5, np.stack),
    "chunks": Work(chunks, 16, 5.0, 1.5),
    "jpeg": Work(photographs, 64, 4.0, 1.1),
    "tiny": Work(Tiny, 64, 1.0, LEVEL, tiny_items=True),
    "rows": Work(rows, 2048, 1.0, 10, tiny_items=True),
    "python": Work(Arithmetic, 16, 2.0, LEVEL),
}


def load(dataset: Any, work: Work, indices: list[int]) -> Any:
    return work.collate([dataset[index] for index in indices])


def shuffled_batches(dataset: Any, size: int) -> BatchSampler:
    return BatchSampler(RandomSampler(dataset), size, drop_last=True)


def torch_like(kind: Any, dataset: Any, work: Work, **settings: Any) -> Iterable[Any]:
    """Build a shuffling loader of a class that takes torch's arguments."""
    return kind(
        dataset, work.batch_size, shuffle=True, collate_fn=work.collate, drop_last=True, **settings
    )


def nodes(dataset: Any, work: Work, *, by: str, threads: int) -> Iterable[Any]:
    """Build a torchdata.nodes pipeline whose threads each load an "item" or a "batch"."""
    import torchdata.nodes as tn

    size = work.batch_size
    if by == "batch":
        node = tn.SamplerWrapper(shuffled_batches(dataset, size))
        return tn.Loader(tn.ParallelMapper(node, partial(load, dataset, work), threads))
    node = tn.ParallelMapper(
        tn.SamplerWrapper(RandomSampler(dataset)), dataset.__getitem__, threads
    )
    return tn.Loader(tn.Prefetcher(tn.Mapper(tn.Batcher(node, size), work.collate), 2))


def spdl(dataset: Any, work: Work, *, by: str, threads: int) -> Iterator[Any]:
    """Yield the batches of an SPDL pipeline whose threads each load an "item" or a "batch"."""
    from spdl.pipeline import PipelineBuilder

    size = work.batch_size
    if by == "batch":
        builder = PipelineBuilder().add_source(shuffled_batches(dataset, size))
        builder.pipe(partial(load, dataset, work), concurrency=threads)
    else:
        builder = PipelineBuilder().add_source(RandomSampler(dataset))
        builder.pipe(dataset.__getitem__, concurrency=threads)
        builder.aggregate(size, drop_last=True).pipe(work.collate)
    pipeline = builder.add_sink(2).build(num_threads=threads + (by == "item"))
    with pipeline.auto_stop():
        yield from pipeline


def grain(dataset: Any, work: Work, *, by: str, threads: int) -> Iterable[Any]:
    """Build a Grain pipeline whose threads each load an "item" or a "batch"."""
    import grain

    size = work.batch_size
    items, options = grain.MapDataset.source(dataset).shuffle(seed=0), grain.ReadOptions
    batching = {"drop_remainder": True, "batch_fn": work.collate}
    if by == "item":
        return items.to_iter_dataset(options(threads, 2 * size)).batch(size, **batching)
    batches = items.batch(size, **batching)
    return batches.to_iter_dataset(options(threads, threads))


def with_workers(kind: Any) -> dict[str, Setting]:
    """Return a setting with worker processes for each prefetch factor, by its label."""
    return {
        f"prefetch {n}": partial(torch_like, kind, num_workers=WORKERS, prefetch_factor=n)
        for n in PREFETCH_FACTORS
    }


def contenders(work: Work, against_torch: bool) -> dict[str, dict[str, Setting]]:
    """Return the settings of each contender, by its name and their labels."""
    found: dict[str, dict[str, Setting]] = {
        TORCH[0]: {"": partial(torch_like, DataLoader)},
        PROCESSES: with_workers(DataLoader),
        REUSING: with_workers(harness.DataLoader),
    }
    if work.tiny_items:
        found[REUSING]["no workers"] = partial(torch_like, harness.DataLoader)
    if against_torch:
        return found
    for name, build in ("torchdata.nodes", nodes), ("spdl.pipeline", spdl), ("grain", grain):
        if not find_spec(package := name.partition(".")[0]):
            print(f"{package} is not installed, and is left out.")
            continue
        import_module(name)  # here, so that no turn pays for it
        found[name] = {
            f"by {by}, threads {threads}": partial(build, by=by, threads=threads)
            for by, threads in [("item", WORKERS), ("batch", WORKERS), ("batch", 1)]
        }
    if "grain" in found:
        found["grain"]["no threads"] = partial(grain, by="batch", threads=0)
    found[THREADED] = {"": partial(torch_like, harness.ThreadedDataLoader)}
    found[THREADS] = {"": partial(torch_like, harness.ThreadedDataLoader, thread_safe=True)}
    return found


def consume(setting: Setting, dataset: Any, work: Work, pipe: Any) -> None:
    """Loop over new loaders for the work's seconds, and send the items a second to the pipe."""
    torch.set_num_threads(1)  # rebuilds torch's pool after the fork, before threads race to do so
    start, items, seconds = clock.now(), 0, 0.0
    while seconds < work.seconds:
        for _batch in setting(dataset, work):
            items += work.batch_size
            seconds = clock.now() - start
            if seconds >= work.seconds:
                break
    pipe.send(items / seconds)


def memory_in_use() -> int:
    """Return the bytes that our processes have written, and the machine's shared memory.

    PSS alone would miss the batches that wait in torch's queue, which no process has mapped.
    """
    total = psutil.virtual_memory().shared
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(OSError, IndexError):  # it has ended
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += 1024 * int(rollup.split("Pss_Anon:")[1].split()[0])
    return total


def turn(
    setting: Setting, dataset: Any, work: Work, watch: bool = False, tries_left: int = 3
) -> tuple[float, int]:
    """Time a setting in a new process, and return its items a second and its added memory.

    The memory is the peak in bytes, and is only sampled with `watch`.
    """
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=consume, args=(setting, dataset, work, theirs))
    before = peak = memory_in_use()
    child.start()
    while watch and child.is_alive():
        peak = max(peak, memory_in_use())
        child.join(0.02)
    child.join()
    if not ours.poll():
        # On Python 3.11, two threads in np.load can crash the parser that reads the header.
        if not tries_left:
            sys.exit("A contender keeps failing, so nothing was compared.")
        return turn(setting, dataset, work, watch, tries_left - 1)
    return ours.recv(), peak - before


def race(name: str, entrants: dict[str, dict[str, Setting]], rounds: int) -> bool:
    """Race the entrants on one work, print the results, and return whether all targets are met."""
    work = WORK[name]
    print(f"\n{name}, batch {work.batch_size}")
    dataset = work.dataset()
    dataset[0]  # whatever is imported or read on first use
    tried: dict[tuple[str, str], list[float]] = {
        (who, label): [] for who, settings in entrants.items() for label in settings
    }
    for number in range(rounds):
        for who, label in random.Random(number).sample(list(tried), len(tried)):
            tried[who, label].append(turn(entrants[who][label], dataset, work)[0])
    median = {setting: statistics.median(rates) for setting, rates in tried.items()}
    best = {
        who: max(settings, key=lambda label: median[who, label])
        for who, settings in entrants.items()
    }
    equal = list(entrants[PROCESSES])
    memory = {}
    for (who, label), rates in tried.items():
        if label == best[who] or label in equal:
            # Reading its memory slows a process, so it has a turn of its own.
            memory[who, label] = turn(entrants[who][label], dataset, work, watch=True)[1]
            spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
            speed = f"{median[who, label]:9,.0f} items/s {spread:22}"
            print(f"  {who:20} {speed} {memory[who, label] / 1e6:6,.0f} MB  {label}")
    medians = {who: median[who, label] for who, label in best.items()}
    torchs = max(medians[who] for who in TORCH)
    others = max(rate for who, rate in medians.items() if who not in OURS)
    better = max(medians.keys() & OURS, key=medians.__getitem__)
    checks = {f"{REUSING} over torch's best": (medians[REUSING] / torchs, work.target)}
    if name == "clips" and THREADED in medians:
        checks[f"{THREADED} over torch's best"] = medians[THREADED] / torchs, work.target
    checks["our best over the best of all others"] = medians[better] / others, LEVEL
    compared = {"each at its best": (best[PROCESSES], best[REUSING])}
    compared |= {f"both at {label}": (label, label) for label in equal}
    for words, (theirs, ours) in compared.items():
        ratio = memory[PROCESSES, theirs] / max(memory[REUSING, ours], 1)
        checks[f"the memory of torch's workers over {REUSING}'s, {words}"] = ratio, 1
    for what, (ratio, target) in checks.items():
        print(f"  {what}: {ratio:.2f}; target {target}, {'met' if ratio >= target else 'MISSED'}")
    return all(ratio >= target for ratio, target in checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", nargs="*", default=list(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against-torch", action="store_true")
    arguments = parser.parse_args()
    if set(arguments.work) - set(WORK) or arguments.rounds < 1:
        parser.error(f"choose work from {', '.join(WORK)}, and at least one round")
    torch.set_num_threads(1)
    met = [
        race(name, contenders(WORK[name], arguments.against_torch), arguments.rounds)
        for name in arguments.work
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
