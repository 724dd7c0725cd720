"""One video trial in each of NumPy's formats, opened and read anew in every call."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from harness import synthetic
from harness.workloads import configs
from harness.workloads.decoding import clip
from harness.workloads.operation import over
from loaderbench.errors import Skip
from loaderbench.operation import Operation


def evict(file: Path) -> None:
    """Drop a file from the page cache."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _require_eviction(file: Path) -> None:
    """Raise Skip unless the file really comes from the disk after `evict`."""
    if hasattr(os, "posix_fadvise") and hasattr(psutil.Process, "io_counters"):
        evict(file)
        before = psutil.Process().io_counters().read_bytes
        size = len(file.read_bytes())
        if psutil.Process().io_counters().read_bytes - before > size / 2:
            return
    raise Skip("the page cache cannot be emptied here. Put LOADERBENCH_CACHE on a local disk")


def read(storage: str, rows: str, page_cache: str) -> Operation:
    """Open the clip and read "whole", "chunk" or "scattered" rows, with a warm or cold cache."""
    size = synthetic.chosen_size()
    [file] = clip({"npy_mmap": "npy", "raw_memmap": "raw"}.get(storage, storage)).iterdir()
    rng = np.random.default_rng(0)
    starts = rng.integers(size.frames - configs.FRAMES, size=16)
    selections: dict[str, list[slice | np.ndarray]] = {
        "whole": [slice(None)],
        "chunk": [slice(start, start + configs.FRAMES) for start in starts],
        "scattered": [np.sort(rng.choice(size.frames, 16, replace=False)) for _ in starts],
    }

    def load(selection: slice | np.ndarray) -> np.ndarray:
        if storage == "npy":
            return np.load(file)[selection]
        if storage.startswith("npz"):
            with np.load(file) as archive:
                return archive["frames"][selection]
        if storage == "npy_mmap":
            mapped = np.load(file, mmap_mode="r")
        else:
            mapped = np.memmap(file, np.uint8, "r", shape=(size.frames, size.height, size.width))
        # A slice of a map reads nothing until it is copied; picking rows copies them already.
        return np.array(mapped[selection], copy=isinstance(selection, slice) or None)

    operation = over(selections[rows], load)
    if page_cache == "warm":
        return operation
    _require_eviction(file)
    return replace(operation, prepare=lambda: evict(file))
