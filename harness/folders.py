"""Folders that appear whole or not at all, and the cache that holds them."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cache_root() -> Path:
    chosen = os.environ.get("LOADERBENCH_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loaderbench"
    return Path(chosen or default).expanduser().absolute()


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Have `build` fill `folder` unless it exists. Safe against a kill and against a second run."""
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not folder.exists():
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            build_in(partial, folder, build)
    return folder


def build_in(partial: Path, folder: Path, build: Callable[[Path], object]) -> None:
    """Build in the new folder `partial`, then give it the name `folder`."""
    partial.mkdir()
    try:
        build(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
