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
    """With ~ as a shell reads it."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(
            f"{path} names an unknown user's home. Write ~/ or the whole path."
        ) from None


def home() -> Path:
    """The folder for the chosen library, `results` and `.asv`."""
    default = SUITE if IN_CHECKOUT else Path.cwd()
    return expanded(os.environ.get("LOADERBENCH_HOME") or default).absolute()


def cache_root() -> Path:
    chosen = os.environ.get("LOADERBENCH_CACHE")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loaderbench"
    return expanded(chosen or default).absolute()


def digest(*parts: object) -> str:
    """A short name for a folder or file that depends on `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def importable(*only: str) -> Path:
    """A folder from which our packages can be imported, and nothing else that is installed here."""
    packages = tuple(one for one in PACKAGES if not only or one.name in only)

    def link(folder: Path) -> None:
        for package in packages:
            (folder / package.name).symlink_to(package)

    return build_once(cache_root() / "links" / digest(packages), link)


@contextmanager
def scratch_folder(prefix: str = "loaderbench-") -> Iterator[Path]:
    """An empty temporary folder. One that a killed run left behind goes when the next is made."""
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


def _remove(folder: Path) -> None:
    """Also where the code that ran there has made a folder read-only."""
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not (path.is_symlink() or os.access(path, os.R_OK | os.W_OK | os.X_OK)):
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def require_replaceable(folder: Path, mark: str = "", ours: Collection[str] | None = None) -> None:
    """Refuse a folder unless it is new, empty, or has our `mark` and, if given, only `ours`."""
    names = set(os.listdir(folder)) - KEPT if folder.exists() else set()
    marked = mark in names or (ours and _WORK in names)  # a kill may have come before the mark
    foreign = (names - set(ours or names) if marked else names) - {_WORK}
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
    """Atomically, for a file that the user has named. It may be a link, a pipe or /dev/null."""
    if file.exists() and not file.is_file():
        file.write_text(text, encoding="utf-8")
    else:
        write_atomically(file.resolve(), text)


def write_atomically(file: Path, text: str) -> None:
    """A kill or a full disk leaves the file as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
