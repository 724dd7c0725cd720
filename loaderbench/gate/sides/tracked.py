"""What git says that a revision holds: its files, its submodules' files and their contents."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from loaderbench.errors import UserError
from loaderbench.git import find, git, is_bare, listed, resolve

_SUBMODULE = "160000"
_POINTER = re.compile(
    rb"version https://git-lfs\.github\.com/spec/v1\r?\n"
    rb"(?:ext-.*\n)*oid sha256:(\w{64})\r?\nsize \d+"
)
SHORTEST_POINTER = 100  # bytes. Its first line and its hash take more
LONGEST_POINTER = 1024  # bytes, by the specification of Git LFS


@dataclass(frozen=True)
class Blob:
    """A file in git's store."""

    mode: str
    key: str
    size: int | None  # None if the clone lacks it


@dataclass
class Tree:
    """The files of one repository in a revision, by their paths in that repository."""

    repository: Path  # its working tree, or else its git folder
    at: Path  # its place in the revision
    present: list[str] = field(default_factory=list)  # as they are in the working tree
    blobs: dict[str, Blob] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # submodules that were never fetched


def trees(clone: Path, revision: str | None, at: Path = Path()) -> Iterator[Tree]:
    """Yield the files of a revision: the repository's own, and then each submodule's.

    A revision of None means the working tree, with its edits and the new files that git would add.
    `at` is the repository's place in the outermost one.
    """
    tree, submodules = Tree(clone, at), dict[str, str]()
    index = _index(clone)
    if revision is None:
        for name, (flag, mode, key, _) in index.items():
            if mode == _SUBMODULE:
                submodules[name] = key
            elif flag.upper() == "S" and not (clone / name).exists():  # a sparse checkout
                tree.blobs[name] = Blob(mode, key, 0)
            else:
                tree.present.append(name)
        tree.present += new_files(clone)
    else:
        # Not `git archive`: it obeys export-ignore, and fails when the clone lacks any one file.
        edited = set(listed(clone, "ls-files", "--modified")) if index else set()
        entries = _entries(clone, "ls-tree", "-r", "--long", resolve(clone, revision))
        for name, (mode, _, key, size) in entries.items():
            # Any other flag than H means that git does not look for edits.
            unchanged = index.get(name, [])[:3] == ["H", mode, key] and name not in edited
            if mode == _SUBMODULE:
                submodules[name] = key
            elif unchanged and not name.endswith(".py"):  # which may be large, and is then linked
                tree.present.append(name)
            else:
                tree.blobs[name] = Blob(mode, key, int(size) if size.isdigit() else None)
    found = {name: _submodule(clone, name, revision) for name in submodules}
    tree.absent = {str(at / name): key for name, key in submodules.items() if not found[name]}
    yield tree
    for name, key in submodules.items():
        if repository := found[name]:
            as_it_is = revision is None and repository == clone / name
            if not (as_it_is or find(repository, key)):
                raise UserError(
                    f"the submodule {at / name} lacks the commit {key[:8]}, which "
                    f"{(revision or 'the index')[:9]} needs. Get it with: "
                    f"git -C {shlex.quote(str(repository))} fetch origin {key}"
                )
            yield from trees(repository, None if as_it_is else key, at / name)


def working_trees(clone: Path) -> Iterator[Path]:
    """Yield the clone's working tree, and that of each submodule that is checked out."""
    yield clone
    for name, (_, mode, *_) in _index(clone).items():
        if mode == _SUBMODULE and (clone / name / ".git").exists():
            yield from working_trees(clone / name)


def new_files(clone: Path) -> list[str]:
    """List the files that git does not track yet, and does not ignore."""
    return listed(clone, "ls-files", "--others", "--exclude-standard") if _has_files(clone) else []


def _has_files(clone: Path) -> bool:
    return (clone / ".git").exists() and not is_bare(clone)


def _index(clone: Path) -> dict[str, list[str]]:
    """Map each path in git's index to its flag, mode, hash and stage. A bare clone has none."""
    return _entries(clone, "ls-files", "-v", "--stage") if _has_files(clone) else {}


def _entries(clone: Path, *command: str) -> dict[str, list[str]]:
    """Map each path that a git command lists to the fields before it."""
    lines = (entry.split("\t", 1) for entry in listed(clone, *command))
    return {name: about.split() for about, name in lines}


def _submodule(clone: Path, path: str, revision: str | None) -> Path | None:
    """Return a submodule's repository, or None if it was never fetched.

    git keeps that under the submodule's name, also once it is moved or removed.
    """
    if (clone / path / ".git").exists():
        return clone / path
    options = "--blob", f"{revision or ''}:.gitmodules", "-z", "--get-regexp", r"\.path$"
    for setting in git(clone, "config", *options, check=False).split("\0"):
        key, _, value = setting.partition("\n")
        if value == path:
            name = key.removeprefix("submodule.").removesuffix(".path")
            folder = clone / git(clone, "rev-parse", "--git-path", f"modules/{name}")
            if (folder / "objects").is_dir():
                return folder
    return None


def stored_in_lfs(tree: Tree, name: str, file: Path, revision: str | None) -> Path | None:
    """Return where the content lies if this file is a pointer of Git LFS, and else None.

    It is an error if the clone has only the pointer.
    """
    if not file.is_file() or not SHORTEST_POINTER < file.stat().st_size <= LONGEST_POINTER:
        return None
    if not (pointer := _POINTER.match(file.read_bytes())):
        return None
    key, repository = pointer[1].decode(), tree.repository
    common = repository / git(repository, "rev-parse", "--git-common-dir")
    store = common / (git(repository, "config", "lfs.storage", check=False) or "lfs")
    content = store / "objects" / key[:2] / key[2:4] / key
    if not content.is_file():
        remedy = f"git lfs fetch origin {revision}" if revision else "git lfs pull"
        raise UserError(
            f"{tree.at / name} is in Git LFS, and this clone has only its pointer. "
            f"Get it with: {remedy}"
        )
    return content.resolve()
