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

from loaderbench.errors import UserError
from loaderbench.folders import LARGEST_COPY
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.tracked import new_files, stored_in_lfs, trees, working_trees
from loaderbench.git import listed, place_in, write_blobs

MOST_LINKS = 20_000  # for single files. Beyond that, a whole folder is one link
MOST_NEIGHBOURS = 2000  # links in each folder above the clone, which may be a crowded one
MOST_COPIED = 128_000_000  # bytes in all, so that laying a side out stays quick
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
) -> dict[str, str]:
    """Write the files of a revision that are `wanted`, by their path and size, into `top`.

    A file that the working tree has as it is needed is linked to, unless it is to be `copied`. The
    result gives the commit of each submodule that was never fetched, and so stays an empty folder.
    """
    top.mkdir(parents=True, exist_ok=True)
    absent: dict[str, str] = {}
    for tree in trees(clone, revision):
        at = tree.at
        blobs = {
            name: blob
            for name, blob in tree.blobs.items()
            if wanted(at / name, math.inf if blob.size is None else blob.size)
        }
        place_in(top, at / "_")
        written = [(blob.mode, blob.key, Path(name)) for name, blob in blobs.items()]
        write_blobs(tree.repository, written, top / at)
        present = [name for name in tree.present if wanted(at / name, _size(clone / at / name))]
        _mirror(clone, top, (at / name for name in present), copied)
        for name in *blobs, *present:
            if content := stored_in_lfs(tree, name, target := top / at / name, revision):
                target.unlink()
                if copied(at / name) and wanted(at / name, content.stat().st_size):
                    shutil.copyfile(content, target)
                elif not copied(at / name):
                    target.symlink_to(content)
        for name in tree.absent:
            place_in(top, Path(name, "_"))
        absent |= tree.absent
    return absent


def require_the_same_absent(base: Side, head: Side) -> None:
    """Raise UserError if the sides differ in a submodule that the clone has not fetched."""
    for name in {*base.absent, *head.absent}:
        if base.absent.get(name) != head.absent.get(name):
            raise UserError(
                f"the change is to the submodule {name}, which this clone has not fetched. Check "
                "out a revision that has it, and run: git submodule update --init --recursive"
            )


def top_in(root: Path, clone: Path) -> Path:
    """Make a folder for the checkout under `root`, at the clone's own path, and return it.

    Each folder above it gets links to what the real one holds, so that paths like ../data work.
    """
    top = root / clone.relative_to(clone.anchor)
    top.mkdir(parents=True)
    for there, here in zip(clone.parents, top.parents, strict=False):
        with suppress(OSError):
            for name in os.listdir(there)[:MOST_NEIGHBOURS]:
                if not os.path.lexists(here / name):
                    (here / name).symlink_to(there / name)
    return top


def with_data(
    clone: Path,
    revision: str | None,
    top: Path,
    with_new_data: bool,
    *,
    where_absent: Path | None = None,
    replaced: Path | None = None,
    built: bool = False,
) -> dict[str, str]:
    """Write a revision as `tracked` does, and add the files that git ignores, in their places.

    The working tree gives its new files that are no code if `with_new_data` is true, the file
    `where_absent` if the revision lacks it, and all of the folder `replaced`. If the side will be
    `built`, it gets nothing that a build of the working tree has made.
    """
    ignored = _listed_everywhere(
        clone, "--others", "--ignored", "--exclude-standard", "--directory"
    )
    # By the working tree alone, so that a file is a link on both sides or on neither.
    known = _listed_everywhere(clone, "--cached", "--others", "--exclude-standard")
    small = _small_files(clone, [*known, *ignored])

    def copied(path: Path) -> bool:
        return path in small or path.suffix == ".py"  # code looks at where its own file really is

    def is_kept(path: Path, _: float) -> bool:
        return not (replaced and path.is_relative_to(replaced))

    def is_built(path: Path) -> bool:
        return built and (path.suffix in _BUILT or path.suffix == ".egg-info")

    absent = tracked(clone, revision, top, is_kept, copied)
    _mirror(clone, top, filter(None, [where_absent, replaced]), copied)
    data = [*(new_data(clone) if with_new_data else ()), *ignored]
    _mirror(clone, top, map(Path, data), copied, left_out=is_built)
    return absent


def new_data(clone: Path) -> tuple[str, ...]:
    """List the working tree's new files that git does not ignore, less the code."""
    paths = (one / name for one in working_trees(clone) for name in new_files(one))
    return tuple(str(path.relative_to(clone)) for path in paths if path.suffix != ".py")


def _listed_everywhere(clone: Path, *options: str) -> list[str]:
    """List what `git ls-files` does with these options, in the submodules too."""
    return [
        str(one.relative_to(clone) / name)
        for one in working_trees(clone)
        for name in listed(one, "ls-files", *options)
    ]


def _size(path: Path) -> float:
    """Return the bytes of a file or link. Anything else counts as too large to be wanted."""
    return path.lstat().st_size if path.is_file() or path.is_symlink() else math.inf


def _small_files(clone: Path, names: list[str]) -> set[Path]:
    """Choose the files among and under `names` that are worth a copy, the smallest first.

    They are statistics, indices and settings, which a revision may well write.
    """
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
    """Tell whether a folder with these entries is a virtualenv or a conda environment."""
    return "pyvenv.cfg" in names or "conda-meta" in names


def _mirror(
    clone: Path,
    top: Path,
    paths: Iterable[Path],
    copied: Filter,
    left_out: Filter = lambda path: False,
) -> None:
    """Copy or link these paths from the working tree into `top`, where they are missing.

    Folders are real ones as far as that is quick, so that they can take writes.
    """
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
