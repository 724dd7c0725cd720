"""Writing a revision into a folder. The clone is only read.

For a user's repository, code and small files are copied, so that a revision may write them. Data
is linked.
"""

import math
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from harness.folders import LARGEST_COPY
from loaderbench.git import is_bare, listed, place_in, resolve, write_blobs

MOST_LINKS = 20_000  # for single files. Beyond that, a whole folder is one link
MOST_COPIED = 128_000_000  # bytes in all
DATA_FOLDER = 200  # entries. The files in a larger folder are items of a dataset
_MADE = "__pycache__", ".git", ".asv"
_BUILT = ".py", ".so", ".o", ".a"  # where git ignores them, a build has made them

Filter = Callable[[Path], bool]


def tracked(
    clone: Path,
    revision: str | None,
    top: Path,
    wanted: Callable[[Path, float], bool] = lambda path, size: True,
    copied: Filter = lambda path: True,
) -> None:
    """Write the files of a revision that are `wanted`, by their path and size.

    With no revision it is the working tree, with its edits and the new files that git would add.
    """
    top.mkdir(parents=True, exist_ok=True)
    index = {} if is_bare(clone) else _entries(clone, "ls-files", "--stage")
    if revision is None:
        present = [*index, *_untracked(clone)]
    else:
        # Not `git archive`: it obeys export-ignore, and fails when the clone lacks any one file.
        edited = set(listed(clone, "ls-files", "--modified")) if index else set()
        present, blobs = [], []
        entries = _entries(clone, "ls-tree", "-r", "--long", resolve(clone, revision))
        for name, (mode, kind, key, size) in entries.items():
            unchanged = index.get(name, [])[:2] == [mode, key] and name not in edited
            # The working tree has a submodule's files, and the content of one that is in LFS.
            if kind != "blob" or (unchanged and name[-3:] != ".py" and (clone / name).exists()):
                present.append(name)
            elif wanted(Path(name), int(size) if size.isdigit() else math.inf):
                blobs.append((mode, key, Path(name)))
        write_blobs(clone, blobs, top)
    paths = (path for path in map(Path, present) if wanted(path, _size(clone / path)))
    _mirror(clone, top, paths, copied)


def top_in(root: Path, clone: Path) -> Path:
    """A folder for the checkout, among links to the clone's neighbours, for paths like ../data."""
    top = root / clone.relative_to(clone.anchor)
    top.mkdir(parents=True)
    for there, here in zip(clone.parents, top.parents, strict=False):
        with suppress(OSError):
            for name in os.listdir(there)[:2000]:
                if not os.path.lexists(here / name):
                    (here / name).symlink_to(there / name)
    return top


def with_data(
    clone: Path,
    revision: str | None,
    top: Path,
    *,
    where_absent: Path | None = None,
    replaced: Path | None = None,
    built: bool = False,
) -> None:
    """Write a revision with the files that git does not track, as its code expects to find them.

    The working tree gives the file `where_absent`, and all of the folder `replaced`. If the side
    will be `built`, it gets nothing that a build of the working tree has made.
    """
    untracked = _untracked(clone)
    options = "--others", "--ignored", "--exclude-standard", "--directory"
    ignored = listed(clone, "ls-files", *options)
    # By the working tree alone, so that a file is a link on both sides or on neither.
    small = _small_files(clone, [*listed(clone, "ls-files", "--cached"), *untracked, *ignored])

    def copied(path: Path) -> bool:
        return path in small or path.suffix == ".py"  # code looks at where its own file really is

    def is_kept(path: Path, _: float) -> bool:
        return not (replaced and path.is_relative_to(replaced))

    def is_built(path: Path) -> bool:
        return built and (path.suffix in _BUILT or path.suffix == ".egg-info")

    tracked(clone, revision, top, is_kept, copied)
    _mirror(clone, top, filter(None, [where_absent, replaced]), copied)
    data = [*(name for name in untracked if not name.endswith(".py")), *ignored]
    _mirror(clone, top, map(Path, data), copied, left_out=is_built)


def _untracked(clone: Path) -> list[str]:
    return listed(clone, "ls-files", "--others", "--exclude-standard")


def _entries(clone: Path, *command: str) -> dict[str, list[str]]:
    """Each path that a git command lists, with the fields before it."""
    lines = (entry.split("\t", 1) for entry in listed(clone, *command))
    return {name: about.split() for about, name in lines}


def _size(path: Path) -> float:
    return path.lstat().st_size if path.is_file() or path.is_symlink() else math.inf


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


def _mirror(
    clone: Path,
    top: Path,
    paths: Iterable[Path],
    copied: Filter,
    left_out: Filter = lambda path: False,
) -> None:
    """From the working tree. Folders are real ones as far as that is quick, to take writes."""
    queue, links = deque(paths), 0
    while queue:
        source, target = clone / (path := queue.popleft()), top / path
        made = path.name in _MADE or path.suffix == ".pyc" or left_out(path)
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
        elif copied(path):
            shutil.copy2(source, place_in(top, path))
        else:
            place_in(top, path).symlink_to(source)
