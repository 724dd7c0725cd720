"""Measure `harness.cached` and `--tune` against their targets. It needs the extra 'frameworks'.

python -m scripts.cache_speed PART FOLDER [NAME...]

targets   four pipelines with the cache over the same without it
rivals    the cache beside MONAI's CacheDataset and diskcache, with no workers and with 2
memory    their peak memory, with 1 worker and with 4
scale     ten times the items, and twice as many bytes as the limit
hits      the time of one hit, by the size of the result
tune      the advice of `run --tune` when it is followed, beside the same script sped up by hand

FOLDER takes the data and each result as it comes, so a run that was stopped goes on where it was.
"""

import argparse
import ast
import copy
import json
import re
import subprocess
import sys
import tempfile
import threading
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch

import harness
from loaderbench import clock
from loaderbench.memory import tree_pss
from loaderbench.timing.caches import cache_uses
from loaderbench.training.forks import in_a_fork
from scripts import slow_pipelines
from scripts.slow_pipelines import PIPELINES, Finished, train

TARGETS = {"jpeg": 7, "hdf5": 40, "pandas": 15, "spectrogram": 3.5}  # times as fast
LONGEST_FIRST = 1.1  # times the plain first epoch
ROUNDS = 3  # in which the sides take turns. The median counts
BUDGET = 40  # seconds of --tune
TUNED_EPOCHS = 7  # since most of the hits that are computed again come in the second and third
WEIGHING_PERIOD = 0.1  # seconds between readings of the memory, in a run that is not timed


def stored(folder: Path, key: str, measure: Callable[[], Any]) -> Any:
    """Return the result that the folder has under this key, or else measure and add it."""
    (file := folder / "results.jsonl").touch()
    results = dict(map(json.loads, file.read_text().splitlines()))
    if key not in results:
        results[key] = measure()
        with file.open("a") as lines:
            print(json.dumps([key, results[key]]), file=lines)
    return results[key]


class _OnDisk:
    """Keeps the fixed part of each item in diskcache."""

    def __init__(self, fixed: Callable[[int], Any], folder: str) -> None:
        self._fixed, self.cache = fixed, import_module("diskcache").Cache(folder, size_limit=10**12)

    def __getitem__(self, index: int) -> Any:
        if (kept := self.cache.get(index)) is None:
            kept = self.cache[index] = self._fixed(index)
        return kept


def _trained(
    name: str, folder: Path, side: str, workers: int = 0, times: int = 1, limit: float | None = None
) -> dict[str, Any]:
    """Train with one side's cache. The first epoch includes what the side does ahead of it."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dataset = PIPELINES[name](folder, items := times * PIPELINES[name].ITEMS)
    epochs = slow_pipelines.EPOCHS if times == 1 else 2
    (fixed, finish), began = dataset.halves(), clock.now()
    with tempfile.TemporaryDirectory() as scratch:
        if side == "ours" and name == "spectrogram":
            dataset.mel = harness.cached(dataset.mel, limit=limit)
        elif side == "ours":
            dataset = harness.cached(dataset, limit=limit)
        elif side == "MONAI":
            monai = import_module("monai")
            compose = monai.transforms.Compose([monai.transforms.Lambda(fixed, track_meta=False)])
            kept = monai.data.CacheDataset(range(items), compose, num_workers=2, progress=False)
            dataset = Finished(_Copied(kept), finish, items)
        elif side == "diskcache":
            dataset = Finished(_OnDisk(fixed, scratch), finish, items)
        ahead = clock.now() - began
        found = train(name, dataset, epochs, num_workers=workers, persistent_workers=bool(workers))
    first, *later = found["epochs"]
    uses = [use.to_dict() for use in cache_uses()]
    return found | {"first": ahead + first, "later": median(later), "uses": uses}


class _Copied:
    """Copies MONAI's items, as it does itself only before a random transform of its own."""

    def __init__(self, kept: Any) -> None:
        self._kept = kept

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self._kept[index])


def _peak_memory(work: Callable[[], Any]) -> int:
    """Return the highest PSS of this process and its workers while the work is done."""
    readings, done = [0], threading.Event()

    def weigh() -> None:
        while not done.wait(WEIGHING_PERIOD):
            readings.append(tree_pss())

    (thread := threading.Thread(target=weigh)).start()
    in_a_fork(work)
    done.set()
    thread.join()
    return max(readings)


def _raced(folder: Path, name: str, sides: list[str], **options: Any) -> dict[str, dict[str, Any]]:
    """Let the sides take turns, each in a new fork. Return each one's medians."""
    rounds = options.pop("rounds", ROUNDS)
    for module in ["torchvision", "h5py", "pandas", "torch._dynamo"]:
        import_module(module)
    for module, needs in ("lightning", name == "spectrogram"), ("monai", "MONAI" in sides):
        if needs:
            import_module(module)
    runs: dict[str, list[Any]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in sides[:: (-1) ** number]:
            work = partial(_trained, name, folder, side, **options)
            key = f"{name} {sides} {side} {options} {number}"
            runs[side].append(stored(folder, key, partial(in_a_fork, work)))
    return {
        side: own[0] | {key: median(one[key] for one in own) for key in ("first", "later")}
        for side, own in runs.items()
    }


def _over_plain(label: str, found: dict[str, dict[str, Any]]) -> None:
    plain, ours = found["plain"], found["ours"]
    [use] = ours["uses"]
    print(
        f"{label}: later epochs {plain['later']:.3f} s → {ours['later']:.3f} s, "
        f"{plain['later'] / ours['later']:.1f} times as fast; the first takes "
        f"{ours['first'] / plain['first']:.2f} times as long (target {LONGEST_FIRST}); "
        f"{use['entries']} items in {use['size'] / 1e6:.1f} MB; "
        f"{'the same' if plain['weights'] == ours['weights'] else 'OTHER'} weights",
        flush=True,
    )


def targets(folder: Path, names: list[str]) -> None:
    for name in names or TARGETS:
        _over_plain(f"{name} (target {TARGETS[name]})", _raced(folder, name, ["plain", "ours"]))


def scale(folder: Path, names: list[str]) -> None:
    for name in names or ["hdf5"]:
        race = partial(_raced, folder, name, ["plain", "ours"])
        _over_plain(f"{name}, ten times the items", race(times=10, rounds=1))
        half = race()["ours"]["uses"][0]["size"] / 2
        _over_plain(f"{name}, twice the limit", race(limit=half, rounds=1))


def rivals(folder: Path, names: list[str]) -> None:
    sides = ["ours", "MONAI", "diskcache"]
    for name in names or ["jpeg", "hdf5"]:
        for workers in 0, 2:
            found = _raced(folder, name, sides, workers=workers, rounds=2)
            cells = [
                f"{side} {one['first']:.2f} s, {one['later']:.3f} s" for side, one in found.items()
            ]
            print(
                f"{name}, {workers} workers, first and later epochs:", "; ".join(cells), flush=True
            )


def memory(folder: Path, names: list[str]) -> None:
    for name in names or ["jpeg"]:
        for module in "torchvision", "monai", "torch._dynamo":
            import_module(module)
        for workers in 1, 4:
            peaks = {}
            for side in "ours", "MONAI", "diskcache":
                work = partial(_peak_memory, partial(_trained, name, folder, side, workers))
                peaks[side] = stored(folder, f"memory {name} {side} {workers}", work)
            cells = [f"{side} {peak / 1e6:.0f} MB" for side, peak in peaks.items()]
            print(f"{name}, {workers} workers:", "; ".join(cells), flush=True)


def hits(folder: Path, names: list[str]) -> None:
    for length in 32, 25_000, 2_500_000:
        hit = partial(harness.cached(lambda length: torch.ones(length)), length)
        seconds = min(timeit.repeat(hit, number=50, repeat=5)) / 50
        print(
            f"{4 * length:,} bytes: {seconds * 1e6:,.0f} µs, {4 * length / seconds / 1e9:.2f} GB/s"
        )


def _output(*arguments: Any) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def followed(advice: str) -> tuple[list[str], dict[str, Any]]:
    """Read from what `--tune` printed the flags of `run`, and the arguments of the loader."""
    command = re.search(r"(?m)^    loaderbench run (.*) \.\.\.$", advice)
    written = re.findall(r"(?m)^    (\w+)=(\w+),$", advice)
    arguments = {key: ast.literal_eval(value) for key, value in written}
    if "\nharness.DataLoader(" in advice:
        arguments["reuses_memory"] = True
    return command[1].split() if command else [], arguments


def tune(folder: Path, names: list[str]) -> None:
    for name in names or PIPELINES:
        script, run = (
            (slow_pipelines.__file__, name, folder, "--epochs", TUNED_EPOCHS),
            ("-m", "loaderbench", "run"),
        )

        def output(key: str, *arguments: Any, name: str = name) -> list[str]:
            def both() -> list[str]:
                done = _output(*arguments)
                return [done.stdout, done.stderr]

            return list(stored(folder, f"tune {name} {key}", both))

        advice = output("advice", *run, "--tune", "--budget", BUDGET, *script)[1]
        flags, arguments = followed(advice)
        start = [*run, *flags] if flags else []
        plain, by_hand, advised = (
            json.loads(output(key, *given)[0])
            for key, given in (
                ("plain", script),
                ("by hand", [*script, "--by-hand"]),
                ("advised", [*start, *script, "--loader", json.dumps(arguments)]),
            )
        )
        figures = [
            f"{label} {median(plain['epochs'][1:]) / median(one['epochs'][1:]):.1f} times as fast, "
            f"with {'the same' if one['weights'] == plain['weights'] else 'other'} weights"
            for label, one in (("advised", advised), ("by hand", by_hand))
        ]
        print(f"{name}: {flags} {arguments}:", "; ".join(figures), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (targets, rivals, memory, scale, hits, tune)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PIPELINES))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    parts[given.part](given.folder, given.names)


if __name__ == "__main__":
    main()
