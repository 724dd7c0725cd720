"""Digests of what each case reads, asks and gets, for scripts/revisions.py, which runs this file.

The cases run on the bundled library, with every size cut down to the smoke size. The real sizes
count by their values. The digests are written to cases.json in the current folder.
"""

import functools
import gc
import hashlib
import itertools
import json
import os
import pkgutil
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from importlib import import_module
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

import cv2
import numpy as np
import torch

import harness
from harness import synthetic
from harness.library import measured
from harness.synthetic import store
from harness.workloads import cases, parts, scale, training
from loaderbench import process
from loaderbench.errors import Skip
from loaderbench.undisturbed import UndisturbedClock

EXACT_UNITS = "error", "errors"  # the other tracked values are measurements


class Observer:
    """A log of the recordings that a case opens, and of its calls into the library and torch."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()
        self.calls: list[Any] = []
        self._inside = False

    def watch(self, owner: Any, attribute: str, name: str) -> None:
        """Wrap a function so that its outermost calls are logged under `name`."""
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return original(*args, **kwargs)
            self.calls.append([name, plain(args[attribute == "__init__" :]), plain(kwargs)])
            self._inside = True
            try:
                return original(*args, **kwargs)
            finally:
                self._inside = False

        setattr(owner, attribute, watched)

    def install(self) -> None:
        """Wrap the entry points of the library, of torch and of the harness."""
        library, build_once = measured(), store.build_once
        self.watch(library.feature("interpolators", "Interpolator"), "create", "create")
        for name in "get_multisession_dataloader", "get_multisession_concat_dataloader":
            self.watch(library.module("dataloaders"), name, name)
        for name in "diagnose", "split_dataloader":
            self.watch(harness, name, name)
        for kind in (
            library.feature("experiment", "Experiment"),
            library.feature("datasets", "ChunkDataset"),
            library.feature("utils", "MultiEpochsDataLoader"),
            harness.ThreadedDataLoader,
            torch.utils.data.DataLoader,
            torch.nn.Sequential,
        ):
            self.watch(kind, "__init__", kind.__name__)

        def opened(folder: Path, build: Any) -> Path:
            self.folders.add(folder)
            return build_once(folder, build)

        store.build_once = opened


def plain(value: Any, exact: bool = True) -> Any:
    """Turn a value into JSON that holds on any machine. Unless `exact`, arrays have no values."""
    if isinstance(value, np.ndarray | torch.Tensor):
        array = np.asarray(value)
        flat = np.nan_to_num(array.astype(float).ravel(), nan=-1)
        # Weighted, so that the order counts. Rounded, since processors differ in the last bits.
        total = (np.abs(flat) * (1 + np.arange(flat.size) % 97)).sum() if exact else 0
        return [array.shape, str(array.dtype), f"{total:.6g}"]
    if isinstance(value, Mapping):
        return {str(key): plain(item, exact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, exact) for item in value]
    if isinstance(value, CompletedProcess):
        return value.args[1:]
    if isinstance(value, str | Path):
        return "path" if str(value).startswith("/") else str(value)
    if isinstance(value, int | float | slice | torch.nn.Module | None):
        return repr(value)
    return "object"


def digest(seen: Any) -> str:
    return hashlib.sha256(json.dumps(seen, sort_keys=True).encode()).hexdigest()[:8]


@functools.cache
def contents(folder: Path) -> str:
    """Return a hash of a folder's files.

    Compressed files count by what they hold and how, since their bytes depend on the machine.
    """
    total = hashlib.sha256()
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        content = file.read_bytes()
        if file.suffix == ".mp4":
            content = b"".join(re.findall(rb"options: [ -~]+", content))  # x264's settings
        elif file.suffix == ".png":
            content = np.asarray(cv2.imread(str(file), cv2.IMREAD_UNCHANGED)).tobytes()
        elif file.suffix == ".npz":
            with zipfile.ZipFile(file) as archive:
                content = repr([(e.CRC, e.compress_type) for e in archive.infolist()]).encode()
        total.update(str(file.relative_to(folder)).encode() + content)
    return total.hexdigest()


def observe(benchmark: Any, params: tuple[Any, ...], observer: Observer) -> dict[str, Any]:
    """Run one case once, and return its data, its calls and its output."""
    # All stages or parts are read from one diagnosis, so the log of the first holds for the others.
    shared = {training.stage: training._SHARED, parts.part: parts._SHARED}.get(benchmark.workload)
    if not (shared and shared.seek(0, 2)):
        observer.folders.clear()
        observer.calls.clear()
    np.random.seed(0)
    torch.manual_seed(0)
    output: Any = None
    made = benchmark.workload(*params)
    if issubclass(benchmark, cases.Timed):
        observer.calls.append(plain([made.queries, made.burst, made.prepare is not None]))
        lossy = any(any(folder.rglob("*.mp4")) for folder in observer.folders)
        output = plain([made.call(), made.output and made.output()], exact=not lossy)
    elif benchmark.unit in EXACT_UNITS:
        output = made
    data = sorted(map(contents, observer.folders))
    return {"data": data, "calls": observer.calls, "output": output}


def declared() -> Iterator[Any]:
    """Yield each benchmark class that declares a revision."""
    for module in pkgutil.iter_modules(import_module("benchmarks").__path__, "benchmarks."):
        for member in vars(import_module(module.name)).values():
            own = isinstance(member, type) and member.__module__ == module.name
            # A class of counts takes its revision from the class that it counts.
            if own and getattr(member, "declared", False) and not issubclass(member, cases.Counted):
                yield member


def main(pattern: str) -> None:
    sizes = [astuple(size) for size in synthetic.SIZES.values()]
    many = [astuple(scale.MANY_TRIALS), scale.MANY_SESSIONS]
    smoke = synthetic.SIZES["smoke"]
    synthetic.SIZES.update({name: replace(smoke, name=name) for name in synthetic.SIZES})
    scale.MANY_TRIALS, scale.MANY_SESSIONS = replace(scale.MANY_TRIALS, videos=3), 2
    os.environ["LOADERBENCH_SIZE"] = "large"  # it has every benchmark
    sys.path.append(str(Path(harness.__file__).resolve().parents[1] / "reference"))
    tempfile.tempdir = os.getcwd()
    process.preload()
    observer, found = Observer(), {}
    observer.install()
    for benchmark in declared():
        conditions: list[Any] = [process.thread_limits(), sizes]
        if issubclass(benchmark, cases.Timed):
            # The recorded digests know our own timer by the package that offers the benchmarks.
            is_ours = isinstance(benchmark.timer, UndisturbedClock)
            timer = "harness" if is_ours else benchmark.timer.__module__.split(".")[0]
            conditions.append([cases.SAMPLE_SECONDS, timer])
        if benchmark.__module__.endswith(".scale"):
            conditions.append(many)
        for params in itertools.product(*benchmark.params):
            name = benchmark.label(params)
            if not re.search(pattern, name):
                continue
            with suppress(Skip):  # without torchcodec, or where the page cache cannot be emptied
                aspects = observe(benchmark, params, observer) | {"conditions": conditions}
                digests = {aspect: digest(seen) for aspect, seen in aspects.items()}
                found[name] = {"revision": benchmark.revision} | digests
            gc.collect()  # ends the case's workers
            gc.freeze()  # so that the next collection need not walk what was imported
    Path("cases.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
