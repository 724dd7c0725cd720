"""A loader's first batches, in a form in which two loaders' can be compared."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from harness.batches import digest, is_tensor, leaves
from harness.errors import cause_of
from harness.loaders import LoaderError
from harness.timing.timer import BatchTimer

BATCHES, MOST_BYTES = 32, 200_000_000  # that are read

Parts = dict[str, dict[str, np.ndarray]]  # for each part of a batch, its values by their place


def first_batches(loader: Any, timeout: float | None = None, folder: str = "") -> Parts:
    """Paths in the batches are taken from `folder`, which differs between two checkouts."""
    parts: Parts = defaultdict(dict)
    nbytes = count = 0
    with BatchTimer(loader, BATCHES, 0, timeout, quiet=True) as timer:
        for wait in timer:
            if wait.restart or nbytes > MOST_BYTES:
                break
            for keys, leaf in leaves(timer.batch):
                place, array = "".join(f"[{key!r}]" for key in keys), _array(leaf, folder)
                part = f"batch[{keys[0]!r}]" if keys else "the batch"
                parts[part][f"batch {count:02}{place}"] = array
                nbytes += array.nbytes
            count += 1
    if not count:
        raise LoaderError("the loader gives no batch. Check its data, and drop_last.")
    whole = {"parts": np.array(" ".join(sorted(parts))), "length": np.array(timer.length or count)}
    return {**parts, "the epoch": whole}


def _array(leaf: Any, folder: str) -> np.ndarray:
    """A copy: the loader may use the memory again."""
    if is_tensor(leaf):
        leaf = leaf.detach().to_dense().cpu()
        leaf = leaf.float() if str(leaf.dtype) == "torch.bfloat16" else leaf
    with suppress(Exception):
        array = np.array(leaf.numpy() if is_tensor(leaf) else leaf)
        if not array.dtype.hasobject:
            return (
                np.char.replace(array, folder, "") if folder and array.dtype.kind == "U" else array
            )
    if hasattr(leaf, "__fspath__"):
        return np.array(str(leaf).replace(folder, ""))
    try:
        return np.array(digest(leaf))
    except Exception as error:
        raise LoaderError(
            f"a batch holds a {type(leaf).__name__}, which cannot be compared, as it cannot be "
            f"pickled ({cause_of(error)}). Leave it out in collate_fn."
        ) from None
