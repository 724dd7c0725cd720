"""Copies of a commit, of the working tree and of a shallow history. The clone is only read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.errors import UserError
from loaderbench.gate.sides import repository
from loaderbench.git import find, git, is_shallow, listed, place_in, resolve, write_blobs
from loaderbench.project import Project

LARGE = 2**20  # bytes. Outside the package, a larger file is a notebook or a recording.


@contextmanager
def exported(project: Project, revision: str | None) -> Iterator[Path]:
    """A folder that holds the package and what lies beside it, less large files.

    With no revision it is the working tree, with its edits and the new files that git would add.
    """
    with tempfile.TemporaryDirectory(prefix="loaderbench-") as name:
        if not project.package:
            yield repository.lay_out(project, revision, Path(name).resolve())
            return
        if revision is None:
            _copy_working_tree(project, Path(name))
        else:
            _copy_commit(project, resolve(project.clone, revision), Path(name))
        yield Path(name)


def _copy_working_tree(project: Project, folder: Path) -> None:
    names = listed(project.clone, "ls-files", "--cached", "--others", "--exclude-standard")
    for path in map(Path, set(names)):
        source = project.clone / path
        if source.is_file() and _matters(project, path, source.stat().st_size):
            shutil.copyfile(source, place_in(folder, path))
        elif source.is_symlink():
            place_in(folder, path).symlink_to(source.readlink())


def _copy_commit(project: Project, commit: str, folder: Path) -> None:
    # Not `git archive`: it obeys export-ignore, and fails when the clone lacks any one file.
    wanted = []
    for entry in listed(project.clone, "ls-tree", "-r", "--long", commit):
        about, name = entry.split("\t", 1)
        mode, kind, key, size = about.split()
        path = Path(name)
        if size.isdigit() and _matters(project, path, int(size)):
            wanted.append((mode == "120000", key, path))
        elif kind == "blob" and path.parts[0] == project.package:
            raise UserError(f"{project.clone} lacks {path} of {commit[:8]}. Fetch that commit.")
    write_blobs(project.clone, wanted, folder)


def _matters(project: Project, path: Path, size: int) -> bool:
    return path.parts[0] == project.package or size <= LARGE


def remembered(project: Project, copy: Path) -> Project:
    """For a shallow clone, a repository of ours that also holds the commits of earlier runs."""
    if not is_shallow(project.clone):
        return project
    copy.mkdir(parents=True, exist_ok=True)
    for left in list(copy.rglob("*.lock")):  # by a kill
        left.unlink()
    head = git(project.clone, "rev-parse", "HEAD")
    git(copy, "init", "--quiet", "--bare")
    fetch = "fetch", "--quiet", "--no-tags", "--no-auto-gc", "--update-shallow"
    git(copy, *fetch, str(project.clone), f"HEAD:refs/heads/seen-{head}", check=False)
    if not find(copy, head):  # a partial clone cannot be fetched from
        return project
    git(copy, "symbolic-ref", "HEAD", f"refs/heads/seen-{head}")
    return replace(project, path=copy)
