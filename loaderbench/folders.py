"""Where things are kept, and how they are written so that they appear whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from loaderbench.errors import UserError

PACKAGE = Path(__file__).resolve().parent
# Holds benchmarks/, reference/ and asv.conf.json. A wheel carries them inside the package.
IN_CHECKOUT = not (PACKAGE / "_suite").exists()
SUITE = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_suite"
PACKAGES = PACKAGE.with_name("harness"), PACKAGE, SUITE / "benchmarks", SUITE / "reference"
# What a file system, git or a web host keeps in a folder. It stays when we fill the folder anew.
KEPT = {".nojekyll", "CNAME", "lost+found", ".DS_Store", ".git", ".gitignore", ".gitkeep"}
LARGEST_COPY = 32_000_000  # bytes. A larger file of the user's is data, and only linked to
_WORK = ".loaderbench-partial"
_SCRATCH = ".loaderbench-scratch"  # marks a temporary folder as ours


def expanded(path: str | Path) -> Path:
    """Return the path with ~ expanded as a shell would, or raise UserError."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(
            f"{path} names an unknown user's home. Write ~/ or the whole path."
        ) from None


def home() -> Path:
    """Return the folder that holds the choice of library, `results` and `.asv`."""
    default = SUITE if IN_CHECKOUT else Path.cwd()
    return expanded(os.environ.get("LOADERBENCH_HOME") or default).absolute()


def cache_root() -> Path:
    """Return the folder for all that can be made again: data, packages and builds."""
    chosen = os.environ.get("LOADERBENCH_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loaderbench"
    return expanded(chosen or default).absolute()


def digest(*parts: object) -> str:
    """Return a short hash of `parts`, for the name of a folder or file."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def importable(*only: str) -> Path:
    """Return a folder of links to our packages, or to those named, for use on PYTHONPATH.

    Unlike site-packages, it brings nothing else that is installed here.
    """
    packages = tuple(one for one in PACKAGES if not only or one.name in only)

    def link(folder: Path) -> None:
        for package in packages:
            (folder / package.name).symlink_to(package)

    return build_once(cache_root() / "links" / digest(packages), link)


@contextmanager
def scratch_folder(prefix: str = "loaderbench-") -> Iterator[Path]:
    """Give an empty temporary folder, and first remove those that killed runs left behind."""
    for mark in Path(tempfile.gettempdir()).glob(f"l*/{_SCRATCH}"):
        with suppress(OSError, Timeout):
            if mark.stat().st_uid == os.getuid() and not mark.parent.is_symlink():
                with FileLock(mark.with_name("lock"), timeout=0):
                    _remove(mark.parent)
    folder = Path(tempfile.mkdtemp(prefix=prefix)).resolve()
    try:
        with FileLock(folder / "lock"):
            (folder / _SCRATCH).touch()
            (folder / "0").mkdir()  # a short name, as the path of a socket has few characters
            yield folder / "0"
    finally:
        _remove(folder)


def second_scratch_folder(first: Path) -> Path:
    """Name a folder that is removed with the scratch folder `first`, and has as long a path."""
    return first.with_name("1")


def _remove(folder: Path) -> None:
    """Delete a folder, also where the code that ran there has made a part of it read-only."""
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not (path.is_symlink() or os.access(path, os.R_OK | os.W_OK | os.X_OK)):
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def require_replaceable(folder: Path, mark: str = "", ours: Collection[str] | None = None) -> None:
    """Raise UserError if filling this folder anew could lose a file of the user's.

    It may be new or empty. Otherwise it must hold the file `mark`, which shows that we wrote it,
    and if `ours` is given, no other names than those.
    """
    names = set(os.listdir(folder)) - KEPT if folder.exists() else set()
    foreign = names - {_WORK}
    if mark in names or (ours and _WORK in names):  # a kill may have come before the mark
        foreign = foreign - set(ours) if ours else set()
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


def refill(folder: Path, build: Callable[[Path], object]) -> None:
    """Have `build` fill a new folder, whose contents then replace those of `folder`.

    A folder that exists is never renamed: it may be a mount point, or a shell's current one.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)  # left by a kill
        return build_in(partial, folder, build)
    work = folder / _WORK
    shutil.rmtree(work, ignore_errors=True)
    try:
        (work / "old").mkdir(parents=True)
        build_in(work / "partial", work / "new", build)
        for name in set(os.listdir(folder)) - KEPT - {_WORK}:
            (folder / name).rename(work / "old" / name)
        for name in os.listdir(work / "new"):
            (work / "new" / name).replace(folder / name)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def view(recording: Path, destination: Path) -> Path:
    """Mirror a recording in symbolic links, so that what a library writes into it lands here.

    experanto saves `combined_meta.json` in a screen's folder if there is none.
    """
    destination.mkdir(parents=True)
    for entry in recording.absolute().iterdir():
        if os.path.exists(entry / "meta.yml"):
            view(entry, destination / entry.name)
        else:
            (destination / entry.name).symlink_to(entry)
    return destination


def write_named_file(file: Path, text: str) -> None:
    """Write a file that the user named, atomically if it is no pipe or device. A link stays."""
    if file.exists() and not file.is_file():
        file.write_text(text, encoding="utf-8")
    else:
        write_atomically(file.resolve(), text)


def write_atomically(file: Path, content: str | bytes) -> None:
    """Write a file so that a kill or a full disk leaves it as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
