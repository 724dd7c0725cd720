"""Time the bundled library in turns with experanto, and hold it to the plain-NumPy floors.

    python -m scripts.reference_floors PATH/TO/experanto [--only REGEX]

Run it where experanto's packages are installed. The floors are for experanto 09fd691.
Exits 1 if an operation takes more than 1.5 times its floor, or gives another output.
"""

import argparse
import copy
import dataclasses
import importlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from loaderbench import clock
from reference.refanto.configs import DEFAULT_CONFIG

ALLOWED = 1.5  # times the floor, which is the target for the bundled library
TURNS = 12  # for each library, so that its best call is likely an undisturbed one
TURN_SECONDS = 0.03  # short, so that a drift of the machine's speed meets both libraries
SAMPLE_STEP = 997  # values between two that are compared. A prime meets every row and column
SIZE = dataclasses.replace(synthetic.SIZES["standard"], videos=30)
TIMES = 3.01 + np.arange(60) / 30  # inside the first trial

Operation = Callable[[], Any]
Opener = Callable[[str, Path], Operation]


def call(library: str, name: str) -> Any:
    """Return a library's class or function, which is named as MODULE.NAME."""
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(f"{library}.{module}"), attribute)


def config(**screen_options: Any) -> Any:
    from omegaconf import OmegaConf

    settings = copy.deepcopy(DEFAULT_CONFIG)
    settings["dataset"]["modality_config"]["screen"]["interpolation"] = screen_options
    settings["dataloader"] = {"batch_size": 8, "num_workers": 0, "shuffle": False}
    return OmegaConf.create(settings)


def query(device: str, **options: Any) -> Opener:
    """Return an opener of one device, whose operation asks it for a chunk."""

    def opener(library: str, root: Path) -> Operation:
        folder = str(root / "dynamic0-Video" / device)
        interpolator = call(library, "interpolators.Interpolator").create(folder, **options)
        return lambda: interpolator.interpolate(TIMES)

    return opener


def experiment(library: str, root: Path) -> Operation:
    devices = config().dataset.modality_config
    opened = call(library, "experiment.Experiment")(str(root / "dynamic0-Video"), devices)
    return lambda: opened.interpolate(TIMES)["responses"]


def item(**screen_options: Any) -> Opener:
    """Return an opener of a ChunkDataset, whose operation takes one item."""

    def opener(library: str, root: Path) -> Operation:
        settings = config(**screen_options).dataset
        dataset = call(library, "datasets.ChunkDataset")(str(root / "dynamic0-Video"), **settings)
        return lambda: dataset[45]["screen"]

    return opener


def batch(function: str) -> Opener:
    """Return an opener of the loader that `function` makes, whose operation takes a batch."""

    def opener(library: str, root: Path) -> Operation:
        paths = [str(path) for path in sorted(root.iterdir())]
        batches = iter(call(library, f"dataloaders.{function}")(paths, config()))
        return lambda: next(batches)[1]["screen"]

    return opener


SAME_SIZE: dict[str, Any] = {"rescale": True, "rescale_size": (SIZE.height, SIZE.width)}
# The number is experanto's time over that of the quickest special-purpose NumPy code found.
CASES: list[tuple[str, float, Opener]] = [
    ("Sequence nearest", 1.1, query("plain")),
    ("Sequence linear", 15, query("plain", interpolation_mode="linear")),
    ("Phase-shift nearest", 4, query("responses")),
    ("Phase-shift linear", 18, query("responses", interpolation_mode="linear")),
    ("Screen", 11, query("screen")),
    ("Screen, cached", 2, query("screen", cache_data=True)),
    ("Screen rescaled to 36 x 64", 8, query("screen", rescale=True, rescale_size=(36, 64))),
    ("Screen rescaled to the same size", 34, query("screen", **SAME_SIZE)),
    ("Time interval", 9, query("intervals")),
    ("Time interval, cached", 88, query("intervals", cache_data=True)),
    ("Spikes", 1.1, query("spikes")),
    ("Experiment, 4 devices", 5, experiment),
    ("Item", 4, item()),
    ("Item with same-size rescale", 10, item(**SAME_SIZE)),
    ("Batch, multi-session loader", 5, batch("get_multisession_dataloader")),
    ("Batch, concat loader", 5, batch("get_multisession_concat_dataloader")),
]


def link_sessions(root: Path) -> None:
    """Make two sessions of links into the cache, since experanto writes into a screen folder."""
    session = synthetic.cached(synthetic.Session(SIZE, complete=True))
    plain = synthetic.cached(synthetic.Sequence(SIZE.seconds, SIZE.neurons))
    for number in range(2):
        folder = root / f"dynamic{number}-Video"
        shutil.copytree(session, folder, copy_function=os.symlink)
        (folder / "plain").symlink_to(plain)
        (folder / "meta.json").unlink()
        (folder / "meta.json").write_text(json.dumps({"data_key": str(number)}))


def serve(opener: Opener, library: str, root: Path, pipe: Any) -> None:
    """Send a sample of an operation's output, and then its best time in each turn asked for."""
    operation = opener(library, root)
    output = np.asarray(operation())
    pipe.send(output.ravel()[::SAMPLE_STEP].copy())
    del output
    while pipe.recv():
        marks = [clock.now()]
        while len(marks) < 3 or marks[-1] - marks[0] < TURN_SECONDS:
            operation()
            marks.append(clock.now())
        pipe.send(min(after - before for before, after in itertools.pairwise(marks)))


def measure(opener: Opener, root: Path) -> tuple[float, float, bool]:
    """Return both libraries' least seconds a call, and whether a sample of their outputs agrees."""
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    # A process each, or one side's large arrays would change the other's allocator.
    for library in ("experanto", "reference.refanto"):
        ours, theirs = context.Pipe()
        processes.append(
            context.Process(target=serve, args=(opener, library, root, theirs), daemon=True)
        )
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    first, second = (pipe.recv() for pipe in pipes)
    best = [np.inf, np.inf]
    for _, (side, pipe) in itertools.product(range(TURNS), enumerate(pipes)):
        pipe.send(True)
        best[side] = min(best[side], pipe.recv())
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return best[0], best[1], first.shape == second.shape and np.allclose(first, second, atol=1e-6)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experanto", type=Path, help="a checkout of experanto")
    parser.add_argument("--only", default="", type=re.compile, help="the operations to measure")
    arguments = parser.parse_args()
    if not (arguments.experanto / "experanto/dataloaders.py").is_file():
        parser.error(f"{arguments.experanto} is not a recent checkout of experanto")
    if not (cases := [case for case in CASES if arguments.only.search(case[0])]):
        parser.error("--only matches no operation")
    sys.path.insert(0, str(arguments.experanto.resolve()))
    sys.dont_write_bytecode = True  # the checkout stays as it is
    os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
    warnings.simplefilter("ignore")
    try:
        importlib.import_module("experanto.dataloaders")
        importlib.import_module("threadpoolctl").threadpool_limits(1)
    except ImportError as error:
        parser.error(f"{error}. Install threadpoolctl and the packages that experanto needs.")

    print("| Operation | experanto, ms | refanto, ms | Speed-up | The floor's | Time / floor |")
    print("|---|---|---|---|---|---|")
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        link_sessions(Path(folder))
        for name, floor, opener in cases:
            theirs, ours, same = measure(opener, Path(folder))
            over = floor * ours / theirs
            cells = [f"{value:.3g}" for value in (theirs * 1e3, ours * 1e3, theirs / ours, floor)]
            print("|", " | ".join([name, *cells, f"{over:.2f}"]), "|", flush=True)
            if over > ALLOWED or not same:
                missed.append(name if same else f"{name} (output differs)")
    if missed:
        print("\nMissed:", "; ".join(missed))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
