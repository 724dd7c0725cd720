"""Any project that has an asv suite of its own. It runs in the user's Python."""

import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench import extras
from loaderbench.errors import UserError
from loaderbench.folders import digest, home, write_atomically
from loaderbench.gate import engine
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.sides.users import BenchmarkedRepository, top_of
from loaderbench.gate.suites import configuration
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.gate.suites.pytest_suite import PytestSuite
from loaderbench.process import installed_packages
from loaderbench.progress import Progress, silent
from loaderbench.project import CHOICE, Project
from loaderbench.project.tested import ProjectWithTests

if TYPE_CHECKING:
    from loaderbench.project.library import ChosenLibrary

LEAST_BUDGET = 30  # seconds. Most suites' cases start sooner, and vary less, than a loader
SETTING = "loaderbench_suite"  # in the configuration that we write for asv: the project's own


@dataclass(frozen=True)
class OwnSuite(Project):
    """A project with an asv suite of its own. Its revisions may write the folders `writable`."""

    configuration: Configuration
    writable: Sequence[Path] = ()
    has_tests: bool = False

    @cached_property
    def repository(self) -> BenchmarkedRepository:
        return self.configuration.repository(self.writable)

    @property
    def clone(self) -> Path:
        return self.configuration.clone

    @property
    def name(self) -> str:
        """Return the project's name as it can stand in a file's name."""
        given = str(self.configuration.settings.get("project") or self.clone.name)
        return re.sub(r"[^A-Za-z0-9_.]+", "_", unicodedata.normalize("NFC", given))

    @property
    def description(self) -> str:
        return f"{self.name} in {self.clone}, with the benchmarks in {self.benchmark_dir}"

    @property
    def origin(self) -> tuple[str, str]:
        return self.name, "usual"

    @property
    def home(self) -> Path:
        """Return a folder that git ignores, apart from the results of the project's own asv."""
        if os.environ.get("LOADERBENCH_HOME"):
            return home() / ".asv" / self.name
        folder = self.configuration.file.parent / ".asv/loaderbench"
        if not (folder / ".gitignore").exists():
            write_atomically(folder / ".gitignore", "*\n")
        return folder

    def results(self, variant: str = "") -> Path:
        return self.home / "results"

    @property
    def benchmark_dir(self) -> Path:
        return self.configuration.benchmark_dir

    @cached_property
    def variables(self) -> list[dict[str, str]]:
        return self.configuration.variables

    @property
    def code_paths(self) -> tuple[str, ...]:
        return ".", ":!*.md", ":!*.rst", ":!doc", ":!docs", ":!.github"

    def gate(self, progress: Progress = silent) -> AbstractContextManager[engine.Gate]:
        suite = self.configuration.suite()
        folder, tests = self.repository.subfolder, None
        if self.has_tests:
            tests = PytestSuite(folder, extras.read(self.clone / folder))
        return engine.opened(self.repository, suite, progress, None, LEAST_BUDGET, tests)

    def with_tests(self) -> Project:
        return replace(self, has_tests=True)

    @cached_property
    def pins(self) -> dict[str, str]:
        """Return one digest of this Python's packages, so that others start a new series.

        The project's own copy and loaderbench do not count.
        """
        own = {self.name.lower(), "loaderbench"}
        installed = [
            package
            for package in installed_packages()
            if re.sub(r"\W", "_", package.rpartition(" ")[0]).lower() not in own
        ]
        return {"packages": digest(installed)}

    @property
    def protection(self) -> Protection:
        return self.repository.protection

    def prepare_asv(self, folder: Path) -> dict[str, Any]:
        suite = self.configuration.suite()
        return {
            SETTING: str(self.configuration.file),
            "repo": str(self.clone),
            "environment_type": "loaderbench-own",
            "launch_method": self.configuration.settings.get("launch_method") or "forkserver",
            "default_benchmark_timeout": suite.default_timeout,
        }


def project_here(suite: Path | None = None, writable: Sequence[Path] = ()) -> Project:
    """Return the project that --suite names, or this repository's, or the chosen library."""
    return _project_of(_configuration(suite), writable)


def project_to_compare(suite: Path | None, writable: Sequence[Path]) -> Project:
    """Return what `project_here` does, but in a repository with no suite and no choice, its tests.

    There, a verdict on the bundled example would be taken for one on that repository.
    """
    found, top = _configuration(suite), top_of(Path.cwd().resolve())
    if top and not found and not (home() / CHOICE).exists():
        if tested := ProjectWithTests.here(top, writable):
            return tested
        raise UserError(
            f"{top} has no asv.conf.json at its top or one folder down, and no tests. Name a suite "
            "with --suite, or choose a library: loaderbench use CLONE, or loaderbench use "
            "--bundled."
        )
    return _project_of(found, writable)


def _configuration(suite: Path | None) -> Configuration | None:
    """Find the asv configuration that is meant. A choice saved in this folder comes first."""
    return configuration.find(suite) if suite or not Path(CHOICE).exists() else None


def _project_of(found: Configuration | None, writable: Sequence[Path]) -> Project:
    """Return the project of a user's own configuration, or else the chosen library."""
    if found and not found.is_ours:
        return OwnSuite(found, tuple(writable))
    if writable:
        raise UserError("--writable is for your own loader or asv suite. Leave it out here.")
    return chosen_library()


def chosen_library() -> "ChosenLibrary":
    """Return the library that `loaderbench use` chose.

    Its module is imported only here, because it imports `harness`. That may be the name of a module
    in a project with its own suite.
    """
    from loaderbench.project.library import chosen

    return chosen()
