"""The library that the bundled suite measures: experanto, or else the example history."""

import hashlib
import json
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import Field

from harness import synthetic
from harness.errors import as_skip
from harness.library import MODULES
from harness.workloads.data import Data
from harness.workloads.preload import case_timeout
from loaderbench import git, process, schema
from loaderbench.errors import UserError
from loaderbench.folders import (
    SUITE,
    build_once,
    cache_root,
    expanded,
    home,
    importable,
    scratch_folder,
    write_atomically,
)
from loaderbench.gate import engine
from loaderbench.gate.sides import Side, export
from loaderbench.gate.sides.read_only import Protection, available
from loaderbench.gate.suites.asv import PATIENCE, AsvSuite
from loaderbench.gate.suites.pytest_suite import PytestSuite
from loaderbench.progress import Progress, silent
from loaderbench.project import CHOICE, Project, packages
from loaderbench.project.packages import PINS

VERSION = 1  # of the file in which the choice is saved
EXPERANTO_COMMITS = "https://github.com/sensorium-competition/experanto/commit/"
RECORDED = "experanto", "standard"  # the origin of the folder results/
TIMEOUT = 60  # seconds for one step of a case, as is asv's default
LARGE = 2**20  # bytes. Outside the package, a larger file is a notebook or a recording
_SHARED_BY_CASES = (
    "harness.workloads.cases",
    "harness.workloads.dataloaders",
    "harness.workloads.interpolators",
    *("multiprocessing.queues", "multiprocessing.popen_fork", "multiprocessing.synchronize"),
)
_MODULES = {"cv2": "opencv-python-headless", "hydra": "hydra-core", "yaml": "pyyaml"}
_REQUIREMENT = re.compile(r"([A-Za-z0-9](?:[\w.-]*\w)?)\s*(?:==\s*([0-9][\w.+!]*))?", re.ASCII)


class _Saved(schema.Section):
    """The content of the file in which `loaderbench use` saves its choice."""

    version: schema.Whole
    path: schema.Text | None = None
    added: list[schema.Text] | None = Field(None, alias="with")


@dataclass(frozen=True)
class ChosenLibrary(Project):
    """The user's clone at `path`, or with no path the bundled library's example history.

    It is also the repository from which the gate takes its sides.
    """

    path: Path | None = None
    package: str = "refanto"
    added: tuple[str, ...] = ()  # packages beside the pinned ones
    pinned: bool = True  # otherwise its sides run in this Python
    has_tests: bool = False

    @cached_property
    def clone(self) -> Path:
        if self.path:
            _package_in(self.path)
            return self.path
        example = runpy.run_path(str(SUITE / "reference/history.py"))
        return build_once(cache_root() / "example" / example["fingerprint"](), example["build"])

    @property
    def name(self) -> str:
        return self.package

    @property
    def title(self) -> str:
        return self.package if self.path else "example history (the bundled library refanto)"

    @property
    def description(self) -> str:
        where = f"{self.package} in {self.path}" if self.path else f"the {self.title}"
        added = f"{', '.join(self.added)} and " if self.added else ""
        return f"{where}, with {added}the benchmarks in {self.benchmark_dir}"

    @property
    def pins(self) -> dict[str, str]:
        """Map each package to its pinned version. An empty version means the newest."""
        return PINS[self.package] | dict(map(_pin, self.added))

    def supplies(self, module: str) -> bool:
        """Tell whether one of its packages offers the module of this name."""
        return _MODULES.get(module, module.lower().replace("_", "-")) in self.pins

    @property
    def commit_url(self) -> str:
        url = super().commit_url
        return EXPERANTO_COMMITS if url == "#" and self.package == "experanto" else url

    @property
    def origin(self) -> tuple[str, str]:
        library = self.package if self.path else f"bundled {self.package}"
        return library, synthetic.chosen_size().name

    @property
    def home(self) -> Path:
        return home() / ".asv"

    @property
    def profiles(self) -> Path:
        return home() / "profiles"

    def results(self, variant: str = "") -> Path:
        """Return its results folder. Only experanto's usual run at standard size is `results`."""
        if self.origin == RECORDED and not variant:
            return home() / "results"
        library = self.package if self.path else f"example-{self.clone.name}"
        name = "-".join(filter(None, [library, synthetic.chosen_size().name, variant]))
        return self.home / "other-results" / name

    @property
    def benchmark_dir(self) -> Path:
        return SUITE / "benchmarks"

    @property
    def code_paths(self) -> tuple[str, ...]:
        return *PINS, "configs", ":!*.md", ":!*.rst"

    @property
    def default_revision(self) -> str | None:
        """Return None, for the working tree, if the user has one, and else HEAD."""
        return "HEAD" if not self.path or git.is_bare(self.clone) else None

    @contextmanager
    def side(self, revision: str | None, new_files: bool = False) -> Iterator[Side]:
        """Export a revision's package and what lies beside it, less large files."""

        def matters(path: Path, size: float) -> bool:
            is_a_lock = path.suffix in (".lock", ".toml")
            return path.parts[0] == self.package or size <= LARGE or is_a_lock

        with scratch_folder() as folder:
            absent = export.tracked(self.clone, revision, folder, matters)
            yield Side(folder, import_paths=(folder,), only_package=self.package, absent=absent)

    def interpreter(self) -> tuple[str, dict[str, str]]:
        """Return the Python that runs its sides, installed on first use, and its variables."""
        python = packages.installed(self.pins) / "bin/python" if self.pinned else sys.executable
        return str(python), process.clean_environment() | {
            "PYTHONPATH": str(importable()),
            "PYTHONSAFEPATH": "1",
            "LOADERBENCH_PACKAGE": self.package,
        }

    def gate(
        self, progress: Progress = silent, data: Data | None = None
    ) -> AbstractContextManager[engine.Gate]:
        """Open a gate with the bundled suite.

        If `data` is given, the cases run on that. Their evidence is then not cached, since the data
        may change.
        """
        suite = AsvSuite(
            importable() / "benchmarks",
            self.extras,
            default_timeout=case_timeout(TIMEOUT) / PATIENCE,
            third_party=(*process.THIRD_PARTY, *_SHARED_BY_CASES),
            library=tuple(f"{self.package}.{name}" for name in MODULES),
            data=data,
            skips=as_skip,
            generated=cache_root() / "data",
            declares_output=True,
        )
        key = None if data else (synthetic.chosen_size(), self.extras, _suite_digest())
        tests = PytestSuite(protection=Protection(available())) if self.has_tests else None
        return engine.opened(self, suite, progress, key, tests=tests)

    def with_tests(self) -> "ChosenLibrary":
        """pytest is added for this command alone, so that it starts no new series."""
        added = self.added if "pytest" in self.pins else (*self.added, "pytest")
        return replace(self, added=added, has_tests=True)

    def listing_gate(self) -> AbstractContextManager[engine.Gate]:
        import_module("asv_runner")  # so that a missing extra is named
        return replace(self, pinned=False).gate()

    def prepare_asv(self, folder: Path) -> dict[str, Any]:
        packages.installed(self.pins)
        self.save(folder)  # where the plugin looks for it
        return {}

    def save(self, folder: Path) -> None:
        """Write this choice into a folder, from which `chosen` reads it."""
        content = {"version": VERSION, "path": self.path and str(self.path), "with": self.added}
        write_atomically(folder / CHOICE, json.dumps(content, indent=2) + "\n")


@cache
def _suite_digest() -> str:
    """Return a hash of all our source, so that cached evidence does not outlive an edit."""
    folders = sorted(importable().iterdir())
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _pin(requirement: str) -> tuple[str, str]:
    """Split NAME or NAME==VERSION into a normalized name and a version, which may be empty."""
    if not (match := _REQUIREMENT.fullmatch(requirement.strip())):
        raise UserError(f"{requirement!r} is not a package. Write NAME or NAME==VERSION.")
    return re.sub(r"[-_.]+", "-", match[1]).lower(), match[2] or ""


def _package_in(clone: Path) -> str:
    """Return the name of the library in this clone, or raise UserError if it holds none."""
    remedy = "Name the top folder of a clone of experanto, or run: loaderbench use --bundled"
    if not clone.is_dir():
        raise UserError(f"there is no folder {clone}. {remedy}")
    if not git.git(clone, "rev-parse", "--git-dir", check=False):
        raise UserError(f"{clone} is not a git repository that you may read. {remedy}")
    folders = git.git(clone, "ls-tree", "-d", "--name-only", "HEAD", check=False).splitlines()
    for package in PINS:
        if package in folders:
            return package
    raise UserError(f"the HEAD commit of {clone} has no folder experanto. {remedy}")


def choose(path: Path | None, added: tuple[str, ...] = ()) -> ChosenLibrary:
    """Check a clone and the packages to add, and return that library. None is the bundled one."""
    for requirement in added:
        _pin(requirement)
    if path is None:
        return ChosenLibrary(added=added)
    path = expanded(path).resolve()
    return ChosenLibrary(path, _package_in(path), added)


def chosen(folder: Path | None = None) -> ChosenLibrary:
    """Return the library that `loaderbench use` saved, or else the bundled one."""
    file = (folder or home()) / CHOICE
    if not file.exists():
        return ChosenLibrary()
    try:
        content = schema.check(_Saved, schema.load(file, json.loads), file)
    except UserError as error:
        raise UserError(f"{error} Or write it anew with: loaderbench use PATH") from None
    if content["version"] > VERSION:
        raise UserError(f"{file} was written by a newer loaderbench. Upgrade, or delete it.")
    if "path" not in content:
        raise UserError(f"{file} has no path. Write it anew with: loaderbench use PATH")
    path = file.parent / os.path.expanduser(content["path"]) if content["path"] else None
    return choose(path, tuple(content.get("with") or ()))
