"""Reading a recording's files. Nothing here writes."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml


def read_yaml(path: Path) -> dict[str, Any]:
    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class StoredArray:
    """A .npy or raw file, mapped unless `cached`. It pickles as its path, not as its content."""

    def __init__(self, path: Path, cached: bool, dtype: Any = None, shape: Any = None) -> None:
        self._arguments = path, cached, dtype, shape
        if path.suffix == ".npy":
            stored = np.load(path, mmap_mode="r")
        else:
            stored = np.memmap(path, dtype, "r", shape=shape)
        self.array = np.array(stored, order="C") if cached else np.ascontiguousarray(stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
