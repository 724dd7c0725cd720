"""Where things are kept, and how they are written so that they appear whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock

from harness.errors import UserError

HARNESS = Path(__file__).resolve().parent
# Holds benchmarks/, reference/ and asv.conf.json. A wheel carries them inside the package.
IN_CHECKOUT = not (HARNESS / "_suite").exists()
SUITE = HARNESS.parent if IN_CHECKOUT else HARNESS / "_suite"


def home() -> Path:
    """The folder for the chosen library, `results` and `.asv`."""
    default = SUITE if IN_CHECKOUT else Path.cwd()
    return Path(os.environ.get("LOADERBENCH_HOME") or default).expanduser().absolute()


def cache_root() -> Path:
    chosen = os.environ.get("LOADERBENCH_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loaderbench"
    return Path(chosen or default).expanduser().absolute()


def digest(*parts: object) -> str:
    """A short name for a folder or file that depends on `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def require_replaceable(folder: Path, mark: str = "", ours: Collection[str] | None = None) -> None:
    """Refuse a folder unless it is new, empty, or has our `mark` and, if given, only `ours`."""
    names = set(os.listdir(folder)) if folder.exists() else set()
    foreign = names - set(ours or names) if mark in names else names
    if foreign:
        raise UserError(
            f"{folder} is not an empty folder: it holds other files, such as {min(foreign)!r}, "
            "which could be lost. Name a new or empty folder."
        )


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


def view(recording: Path, destination: Path) -> Path:
    """Mirror a recording in symbolic links, so that what a library writes into it lands here.

    experanto saves `combined_meta.json` in a screen's folder and never refreshes it.
    """
    destination.mkdir(parents=True)
    for entry in recording.absolute().iterdir():
        if entry.name == "combined_meta.json" or entry.name.startswith("."):
            continue
        if (entry / "meta.yml").exists():
            view(entry, destination / entry.name)
        else:
            (destination / entry.name).symlink_to(entry)
    return destination


def write_atomically(file: Path, text: str) -> None:
    """A kill or a full disk leaves the file as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
