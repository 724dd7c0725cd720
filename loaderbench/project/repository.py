"""A revision of the user's own repository, laid out with the data that its code expects to find.

Code is copied. Other files that are as in the working tree are links, and so is what git ignores.
"""

import os
import shutil
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loaderbench.project import Project
from loaderbench.project.git import listed, place_in, resolve, write_blobs

MOST_LINKS = 20_000  # for single files. Beyond that, a whole folder is one link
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
    ignored = listed(
        clone, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    _mirror(clone, top, [*present, project.file.as_posix()], ignored)
    return top


def _entries(clone: Path, *command: str) -> Iterable[list[str]]:
    return (entry.split("\t", 1) for entry in listed(clone, *command))


def _link(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if not os.path.lexists(folder / name):
            (folder / name).symlink_to(source / name)


def _mirror(clone: Path, top: Path, files: list[str], ignored: list[str]) -> None:
    """Folders are real ones as far as that is quick, so that what the code writes stays here."""
    queue, links = deque(map(Path, [*files, *ignored])), 0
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
            whole = links + len(names) > MOST_LINKS or {"pyvenv.cfg", "conda-meta"} & set(names)
            if whole and not target.exists():
                place_in(top, path).symlink_to(source)
            else:
                target.mkdir(parents=True, exist_ok=True)
                queue.extend(path / name for name in sorted(names))
                links += len(names)
        elif target.exists():
            continue
        elif path.suffix == ".py":  # code often looks at where its own file really is
            shutil.copyfile(source, place_in(top, path))
        else:
            place_in(top, path).symlink_to(source)
