"""Any project that has tests and no asv suite. It runs in the user's Python."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from loaderbench import extras, git
from loaderbench.errors import UserError
from loaderbench.folders import cache_root, digest
from loaderbench.gate import engine
from loaderbench.gate.sides.users import BenchmarkedRepository, protection_of
from loaderbench.gate.suites.pytest_suite import PytestSuite
from loaderbench.progress import Progress, silent
from loaderbench.project import Project

LEAST_BUDGET = 30  # seconds. A test starts sooner, and varies less, than a loader
_PROJECT_FILES = "pyproject.toml", "setup.py"


@dataclass(frozen=True)
class ProjectWithTests(Project):
    """The project in a `folder` of the repository `top`. Its revisions may write to `writable`."""

    top: Path
    folder: Path
    writable: Sequence[Path] = ()

    @classmethod
    def here(cls, top: Path, writable: Sequence[Path]) -> "ProjectWithTests | None":
        """Return the project that holds the current folder, or None if it has no file of tests."""
        inside = Path.cwd().resolve().relative_to(top)
        holding = (
            folder
            for folder in (inside, *inside.parents)
            if any((top / folder / name).is_file() for name in _PROJECT_FILES)
        )
        folder = next(holding, Path())
        options = "--cached", "--others", "--exclude-standard", "--", "*test*.py", "pytest.ini"
        has_tests = git.listed(top / folder, "ls-files", *options)
        return cls(top, folder, tuple(writable)) if has_tests else None

    @property
    def clone(self) -> Path:
        return self.top

    @property
    def name(self) -> str:
        return (self.top / self.folder).name

    @property
    def description(self) -> str:
        return f"{self.name} in {self.top}, with its tests"

    @property
    def origin(self) -> tuple[str, str]:
        return self.name, "usual"

    @property
    def home(self) -> Path:
        return cache_root() / "projects" / f"{self.name}-{digest(self.top / self.folder)}"

    def gate(self, progress: Progress = silent) -> AbstractContextManager[engine.Gate]:
        protection = protection_of(self.top, self.writable)
        repository = BenchmarkedRepository(self.top, protection, subfolder=self.folder)
        suite = PytestSuite(self.folder, extras.read(self.top / self.folder))
        return engine.opened(repository, suite, progress, least_budget=LEAST_BUDGET)

    def with_tests(self) -> Project:
        return self

    def _has_no_history(self) -> NoReturn:
        raise UserError(f"{self.top} has no asv.conf.json, and only an asv suite has a history.")

    def results(self, variant: str = "") -> Path:
        self._has_no_history()

    def prepare_asv(self, folder: Path) -> dict[str, Any]:
        self._has_no_history()

    @property
    def benchmark_dir(self) -> Path:
        self._has_no_history()

    @property
    def code_paths(self) -> tuple[str, ...]:
        self._has_no_history()

    @property
    def pins(self) -> dict[str, str]:
        self._has_no_history()
