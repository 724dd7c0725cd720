"""A revision of the user's own repository, laid out with the data that its code expects to find.

Code and small files are copied, so that a revision may write them. Data is linked.
"""

import os
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.folders import LARGEST_COPY
from loaderbench.git import listed, place_in, resolve, write_blobs
from loaderbench.project import Project

MOST_LINKS = 20_000  # for single files. Beyond that, a whole folder is one link
MOST_COPIED = 128_000_000  # bytes in all
DATA_FOLDER = 200  # entries. The files in a larger folder are items of a dataset
_MADE = "__pycache__", ".git"


@dataclass(frozen=True)
class Repository(Project):
    package: str = ""
    file: Path = Path()  # that holds the loader

    @property
    def clone(self) -> Path:
        assert self.path
        return self.path

    @property
    def pins(self) -> dict[str, str]:
        return {}


def lay_out(project: Project, revision: str | None, scratch: Path) -> Path:
    assert isinstance(project, Repository)
    clone = project.clone
    top = scratch / clone.relative_to(clone.anchor)
    top.mkdir(parents=True)
    for there, here in zip(clone.parents, top.parents, strict=False):  # for paths such as ../data
        with suppress(OSError):
            _link(there, here, os.listdir(there)[:2000])

    index = {name: about.split() for about, name in _entries(clone, "ls-files", "--stage")}
    untracked = listed(clone, "ls-files", "--others", "--exclude-standard")
    ignored = listed(
        clone, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    blobs: list[tuple[bool, str, Path]] = []
    if revision is None:
        present = [*index, *untracked]
    else:
        present = [name for name in untracked if not name.endswith(".py")]
        edited = set(listed(clone, "ls-files", "--modified"))
        for about, name in _entries(clone, "ls-tree", "-r", resolve(clone, revision)):
            mode, kind, key = about.split()
            if kind != "blob" or (index.get(name, [])[:2] == [mode, key] and name not in edited):
                present.append(name)  # of a submodule too, only the working tree's is known
            else:
                blobs.append((mode == "120000", key, Path(name)))
    write_blobs(clone, blobs, top)
    # By the working tree alone, so that a file is a link on both sides or on neither.
    small = _small_files(clone, [*index, *untracked, *ignored])
    _mirror(clone, top, [*present, project.file.as_posix(), *ignored], small)
    return top


def _entries(clone: Path, *command: str) -> Iterable[list[str]]:
    return (entry.split("\t", 1) for entry in listed(clone, *command))


def _link(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if not os.path.lexists(folder / name):
            (folder / name).symlink_to(source / name)


def _small_files(clone: Path, names: list[str]) -> set[Path]:
    """Those that are worth a copy, the smallest first: statistics, indices and settings."""
    sizes: dict[Path, int] = {}
    queue = deque(map(Path, names))
    while queue and len(sizes) < MOST_LINKS:
        path = queue.popleft()
        source = clone / path
        if path.name in _MADE or source.is_symlink() or not os.access(source, os.R_OK):
            continue
        if source.is_file():
            sizes[path] = source.stat().st_size
        elif source.is_dir():
            inside = sorted(os.listdir(source))
            if len(inside) <= DATA_FOLDER and not _is_environment(inside):
                queue.extend(path / name for name in inside)
    chosen, total = set(), 0
    for path in sorted(sizes, key=sizes.__getitem__):
        total += sizes[path]
        if sizes[path] > LARGEST_COPY or total > MOST_COPIED:
            break
        chosen.add(path)
    return chosen


def _is_environment(names: list[str]) -> bool:
    return "pyvenv.cfg" in names or "conda-meta" in names


def _mirror(clone: Path, top: Path, present: list[str], small: set[Path]) -> None:
    """Folders are real ones as far as that is quick, so that what the code writes stays here."""
    queue, links = deque(map(Path, present)), 0
    while queue:
        source, target = clone / (path := queue.popleft()), top / path
        made = path.name in _MADE or path.suffix == ".pyc"
        if made or target.is_symlink() or target.is_file() or not os.path.lexists(source):
            continue
        if not target.parent.resolve().is_relative_to(top) or target.parent.is_file():
            continue  # the revision has something else there
        if source.is_symlink():
            place_in(top, path).symlink_to(source.readlink())
        elif source.is_dir():
            names = os.listdir(source) if os.access(source, os.R_OK) else []
            whole = links + len(names) > MOST_LINKS or _is_environment(names)
            if whole and not target.exists():
                place_in(top, path).symlink_to(source)
            else:
                target.mkdir(parents=True, exist_ok=True)
                queue.extend(path / name for name in sorted(names))
                links += len(names)
        elif target.exists():
            continue
        elif path in small or path.suffix == ".py":  # code looks at where its own file really is
            shutil.copy2(source, place_in(top, path))
        else:
            place_in(top, path).symlink_to(source)
