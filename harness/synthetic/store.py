"""Putting a spec on disk: in the shared cache, or in a folder of the user's."""

import shutil
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import yaml
from filelock import FileLock

from loaderbench import units
from loaderbench.errors import UserError
from loaderbench.folders import (
    build_once,
    cache_root,
    digest,
    expanded,
    refill,
    require_replaceable,
)

# An edit to a writer may change the data, so it is part of the cache's key.
_WRITERS = digest(*map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


class Spec(Protocol):
    """A frozen description of a recording or a part of one, which can write itself."""

    @property
    def nbytes(self) -> int:
        """Return an upper estimate of the size on disk."""

    def write(self, folder: Path) -> None:
        """Fill the existing, empty `folder`."""


def cached(spec: Spec) -> Path:
    """Return the spec's folder in the cache, generated on first use. Do not write into it."""
    folder = cache_root() / "data" / f"{type(spec).__name__.lower()}-{digest(spec, _WRITERS)}"
    if not folder.exists():
        require_space(folder, spec.nbytes)
    return build_once(folder, spec.write)


def write(spec: Spec, folder: Path) -> None:
    """Write the spec to `folder`, which must be new or empty."""
    folder = expanded(folder).resolve()
    require_space(folder, spec.nbytes)
    with FileLock(cache_root() / f"write-{digest(folder)}.lock"):
        require_replaceable(folder)
        refill(folder, spec.write)


def require_space(folder: Path, nbytes: int) -> None:
    """Raise UserError unless the disk on which `folder` will lie has so many bytes free."""
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if nbytes > free:
        raise UserError(
            f"the data needs {units.size(nbytes)} in {folder.parent}, and {units.size(free)} "
            "are free. Free some space, choose a smaller size, or use another disk "
            "(LOADERBENCH_CACHE moves the suite's data)."
        )


def write_yaml(path: Path, **content: Any) -> None:
    path.write_text(yaml.safe_dump(content, sort_keys=False))


def write_statistics(folder: Path, means: np.ndarray, stds: np.ndarray) -> None:
    """Write the means and deviations by which a library normalizes a device."""
    (folder / "meta").mkdir(exist_ok=True)
    np.save(folder / "meta/means.npy", means.astype(np.float32))
    np.save(folder / "meta/stds.npy", stds.astype(np.float32))
