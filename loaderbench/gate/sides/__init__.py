"""A side is one revision with its packages, laid out in a folder of its own and ready to import."""

import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from loaderbench.folders import build_once, second_scratch_folder
from loaderbench.gate.sides.read_only import Protection


@dataclass(frozen=True)
class Package:
    """A release that is installed in a folder of its own."""

    name: str
    version: str
    folder: Path
    modules: tuple[str, ...]  # that it offers
    requires: tuple[str, ...] = ()  # as its metadata lists them

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Side:
    """One revision in a folder of its own, with all that a worker needs to import it."""

    folder: Path  # the top of the checkout
    import_paths: tuple[Path, ...]
    packages: tuple[str, ...] = ()  # that must come from this side, wherever else they are
    # If set, the revision sees only this package and what that names. Otherwise all files count.
    only_package: str = ""
    # The user's repository, where the code runs in the user's own Python. It is then kept from
    # importing that working tree, and from writing any of the user's files.
    working_tree: Path | None = None
    protection: Protection = Protection()
    environment: Mapping[str, str] = field(default_factory=dict)
    subfolder: Path = Path()  # of the checkout, that holds the project
    commit: str = ""  # its hash. The working tree has that of HEAD, and then "-dirty"
    # If it had to be built: the matrix's build variables as they were then. None means unset.
    built_with: Mapping[str, str | None] = field(default_factory=dict)
    version_files: tuple[str, ...] = ()  # that its build has written. Nobody has to test them
    error: str = ""  # why nothing can run on it, such as a failed build
    remark: str = ""  # what the answer must say of it, such as why its version is not right
    withheld: tuple[str, ...] = ()  # the working tree's new files, which a commit was not given
    absent: Mapping[str, str] = field(default_factory=dict)  # unfetched submodules' commits
    upgrades: tuple[Package, ...] = ()  # that it has in place of the installed ones, or beside them

    @property
    def root(self) -> Path:
        """Return the folder that holds all of the side. In a user's repository it mirrors "/"."""
        if self.working_tree is None:
            return self.folder
        return self.folder.parents[len(self.working_tree.parts) - 2]

    def elsewhere(self) -> "Side":
        """Return a copy of the side in another folder, which is made once and removed with it.

        A value that is made of a side's path, such as its hash, differs there. So it is seen to
        vary on the base, and is not taken for a change.
        """

        def copy(to: Path) -> None:
            ours = shutil.ignore_patterns(".loaderbench-*")
            with suppress(shutil.Error):  # other cases may be making and removing files meanwhile
                shutil.copytree(self.root, to, symlinks=True, ignore=ours, dirs_exist_ok=True)

        root = build_once(second_scratch_folder(self.root), copy)

        def moved(path: Path) -> Path:
            return root / path.relative_to(self.root) if path.is_relative_to(self.root) else path

        import_paths = tuple(map(moved, self.import_paths))
        return replace(self, folder=moved(self.folder), import_paths=import_paths)


class Repository(Protocol):
    """Where sides come from, and the Python that runs them."""

    @property
    def clone(self) -> Path: ...

    @property
    def protection(self) -> Protection:
        """Return how the user's files are kept read-only while a side runs."""

    @property
    def default_revision(self) -> str | None:
        """Return the head to compare if none is named. None means the working tree."""

    def side(self, revision: str | None, new_files: bool = False) -> AbstractContextManager[Side]:
        """Lay a revision out, for as long as `with` lasts.

        None means the working tree, with its edits and the files that git would add. If `new_files`
        is true, a commit may take those of them that are no code for its data.
        """

    def interpreter(self) -> tuple[str, dict[str, str]]:
        """Return the Python that runs the sides, and its environment variables."""
