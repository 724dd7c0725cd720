"""Putting a spec on disk: in the shared cache, or in a folder of the user's."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import yaml

from harness.errors import Skip, UserError
from harness.folders import LAB_DATA, build_in, build_once, cache_root


class Spec(Protocol):
    @property
    def nbytes(self) -> int:
        """An upper estimate of the size on disk."""

    def write(self, folder: Path) -> None:
        """Fill the existing, empty `folder`."""


def cached(spec: Spec) -> Path:
    """The spec's folder in the cache, generated on first use. Do not write into it."""
    if os.environ.get(LAB_DATA):
        raise Skip("this case has data of its own, and cannot use yours")
    writers = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    key = hashlib.sha256(repr(spec).encode() + writers).hexdigest()[:16]
    folder = cache_root() / "data" / f"{type(spec).__name__.lower()}-{key}"
    if not folder.exists():
        require_space(folder, spec.nbytes)
    return build_once(folder, spec.write)


def write(spec: Spec, folder: Path) -> None:
    """Write the spec to `folder`, which must be new or empty."""
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new folder.")
    require_space(folder, spec.nbytes)
    folder.parent.mkdir(parents=True, exist_ok=True)
    build_in(folder.with_name(f".{folder.name}.{os.getpid()}.partial"), folder, spec.write)


def require_space(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if nbytes > free:
        raise UserError(
            f"the data needs {nbytes / 1e6:,.0f} MB in {folder.parent}, and {free / 1e6:,.0f} MB "
            "are free. Free some space, choose a smaller size, or use another disk "
            "(LOADERBENCH_CACHE moves the suite's data)."
        )


def write_yaml(path: Path, **content: Any) -> None:
    path.write_text(yaml.safe_dump(content, sort_keys=False))


def write_statistics(folder: Path, means: np.ndarray, stds: np.ndarray) -> None:
    (folder / "meta").mkdir(exist_ok=True)
    np.save(folder / "meta/means.npy", means.astype(np.float32))
    np.save(folder / "meta/stds.npy", stds.astype(np.float32))
