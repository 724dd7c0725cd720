"""Sides of a user's own repository, which run in the user's Python with their packages."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from loaderbench.errors import UserError
from loaderbench.folders import expanded, importable, scratch_folder
from loaderbench.gate.sides import Side, build, export, read_only
from loaderbench.gate.sides.imports import import_environment
from loaderbench.process import clean_environment

_SOURCE_FOLDERS = "src", ".", "lib", "python", "source"
_NO_LIBRARY = {
    *("test", "tests", "testing", "doc", "docs", "example", "examples", "tools", "scripts"),
    *("build", "dist", "setup", "conftest", "noxfile", "versioneer", "loaderbench"),
}
# It exits with 3 if a package lacks a file of its own, or its metadata.
_TRY_IMPORTS = """
import importlib, importlib.metadata, sys
for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except ImportError as error:
        own = (error.name or "").partition(".")[0] in sys.argv[1:]
        if own or isinstance(error, importlib.metadata.PackageNotFoundError):
            sys.exit(3)
    except FileNotFoundError:
        sys.exit(3)
    except Exception:
        pass
"""


@dataclass(frozen=True)
class UsersRepository:
    """A user's repository as a source of sides.

    Each side has the data that git does not track, and the working tree's `file` if it lacks that.
    """

    clone: Path
    protection: read_only.Protection
    file: Path | None = None

    default_revision = None

    def interpreter(self) -> tuple[str, dict[str, str]]:
        given = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
        paths = [*map(os.path.abspath, given), str(importable("harness", "loaderbench"))]
        environment = clean_environment() | {"PYTHONPATH": os.pathsep.join(paths)}
        if not self.protection.mechanisms:  # bytecode would be written beside the user's packages
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        return sys.executable, environment

    @contextmanager
    def side(self, revision: str | None, new_files: bool = False) -> Iterator[Side]:
        with scratch_folder() as root:
            side = self._laid_out(revision, export.top_in(root, self.clone), new_files)
            is_withheld = revision is not None and not new_files
            yield replace(side, withheld=export.new_data(self.clone) if is_withheld else ())

    def _laid_out(self, revision: str | None, top: Path, new_files: bool) -> Side:
        absent = export.with_data(self.clone, revision, top, new_files, where_absent=self.file)
        return Side(
            top,
            import_paths=(top / "src", top),
            packages=tuple(installed_from(self.clone)),
            working_tree=self.clone,
            protection=self.protection,
            absent=absent,
        )


@dataclass(frozen=True)
class BenchmarkedRepository(UsersRepository):
    """A project with a suite or tests. Its sides are built, and have the working tree's suite."""

    benchmarks: Path | None = None  # from the top of the repository. None if they lie outside it
    subfolder: Path = Path()  # that holds the project
    build_variables: Mapping[str, str | None] = field(default_factory=dict)  # None means unset

    def _laid_out(self, revision: str | None, top: Path, new_files: bool) -> Side:
        """Export a revision into `top`, and build it if it does not run as it stands."""
        absent = export.with_data(
            self.clone, revision, top, new_files, replaced=self.benchmarks, built=True
        )
        project = top / self.subfolder
        found = self._packages_in(project)
        names = {
            *found,
            *self._packages_in(self.clone / self.subfolder),
            *installed_from(self.clone),
        }
        side = Side(
            top,
            import_paths=tuple(dict.fromkeys([*found.values(), project])),
            packages=tuple(sorted(names - {self._suites_name})),
            working_tree=self.clone,
            protection=self.protection,
            subfolder=self.subfolder,
            absent=absent,
        )
        if not build.is_possible(project):
            return side
        tag = build.latest_tag(self.clone, revision)
        takes_tags = build.takes_its_version_from_tags(project)
        if (build.give_versioneer(tag, found) or takes_tags) and not tag:
            side = replace(side, remark=build.NO_TAG)
        is_needed = build.compiles(project, found) or self._lacks_generated_files(side, found)
        if not (is_needed or takes_tags):
            return side
        side = replace(side, built_with=self.build_variables if is_needed else {})
        try:
            wheel = build.wheel(self.clone, revision, self.subfolder, self.benchmarks, side)
        except build.Failed as failure:
            if is_needed:
                return replace(side, error=str(failure))
            return replace(
                side, remark=f"A revision lacks its version from git's tags, as {failure}."
            )
        added, version_files = build.unpack(wheel, found, next(iter(side.import_paths)))
        return replace(
            side,
            packages=tuple(sorted({*side.packages, *added})),
            version_files=tuple(file.relative_to(top).as_posix() for file in version_files),
        )

    @property
    def _suites_name(self) -> str:
        return self.benchmarks.name if self.benchmarks else ""

    def _packages_in(self, project: Path) -> dict[str, Path]:
        """Map each of the project's packages and modules to the folder that holds it."""
        found: dict[str, Path] = {}
        for folder in (project / name for name in _SOURCE_FOLDERS):
            if not folder.is_dir() or (folder != project and (folder / "__init__.py").exists()):
                continue
            for path in sorted(folder.iterdir()):
                name = path.name.removesuffix(".py")
                is_code = path.suffix == ".py" or (path / "__init__.py").is_file()
                others = {*_NO_LIBRARY, *sys.stdlib_module_names, self._suites_name}
                if is_code and name.isidentifier() and name not in others:
                    found.setdefault(name, folder)
        return found

    def _lacks_generated_files(self, side: Side, found: dict[str, Path]) -> bool:
        """Tell whether importing the side fails for want of a file that a build makes.

        A version file is one. A module that lies alone may be a script, and is not tried.
        """
        packages = [name for name, folder in found.items() if (folder / name).is_dir()]
        python, environment = self.interpreter()
        done = subprocess.run(
            [python, "-c", _TRY_IMPORTS, *packages],
            env=import_environment(side, environment),
            cwd=side.root,
            preexec_fn=side.protection.allowing(side.root).enforce,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        return done.returncode == 3


def top_of(path: Path) -> Path | None:
    """Return the top of the git repository that holds this file or folder, if one does."""
    return next((folder for folder in (path, *path.parents) if (folder / ".git").exists()), None)


def protection_of(repository: Path, writable: Sequence[Path]) -> read_only.Protection:
    """Return how the user's files will be protected here, or raise UserError if they cannot be."""
    folders = tuple(map(_existing_folder, writable))
    if Path("/") in folders:
        return read_only.Protection((), folders)
    mechanisms = read_only.available()
    if not mechanisms:
        raise UserError(
            "your files cannot be protected here from what a revision writes, as this system "
            "offers neither user namespaces nor Landlock (Linux 6.2). Turn one of them on. If "
            "nothing here can be lost, as in a CI job, pass --writable / instead."
        )
    if "mounts" not in mechanisms and repository.is_relative_to(read_only.SHARED_MEMORY):
        raise UserError(
            f"files in {read_only.SHARED_MEMORY} cannot be protected without user namespaces. "
            "Move the repository out of there."
        )
    return read_only.Protection(mechanisms, folders)


def _existing_folder(name: Path) -> Path:
    folder = expanded(name).resolve()
    if not folder.is_dir():
        raise UserError(f"--writable is {name}, which is no folder. Name one that exists.")
    return folder


def installed_from(top: Path) -> Iterator[str]:
    """Yield the modules that `pip install .` has copied out of the repository."""
    for package in metadata.distributions():
        origin = urlparse(json.loads(package.read_text("direct_url.json") or "{}").get("url", ""))
        if origin.scheme == "file" and Path(unquote(origin.path)).resolve().is_relative_to(top):
            files = (file for file in package.files or () if file.suffix == ".py")
            names = {file.parts[0].removesuffix(".py") for file in files}
            yield from (name for name in names if re.fullmatch(r"[^\W\d_]\w*", name))
