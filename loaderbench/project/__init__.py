"""A project is a repository together with its asv suite, and a place for its results."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from loaderbench import extras, git
from loaderbench.cases import Case, Extras, variant_of
from loaderbench.gate.engine import Gate
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.suites import scenarios
from loaderbench.progress import Progress, silent

CHOICE = "loaderbench.local.json"  # the file in which `loaderbench use` saves its choice


class Project(ABC):
    """A repository with its asv suite, as the commands see it: the chosen library or one's own."""

    @property
    @abstractmethod
    def clone(self) -> Path:
        """Return the top of the git repository whose commits are measured."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Return a short name that can stand in a file's name."""

    @property
    def title(self) -> str:
        """Return the name that the dashboard shows."""
        return self.name

    @property
    @abstractmethod
    def description(self) -> str:
        """Say what is measured, where it lies, and where the suite lies that measures it."""

    @property
    @abstractmethod
    def origin(self) -> tuple[str, str]:
        """Return the library and the size of its data. A results folder has only one of each."""

    @property
    @abstractmethod
    def home(self) -> Path:
        """Return the folder for what our commands write, such as the dashboard."""

    @abstractmethod
    def results(self, variant: str = "") -> Path:
        """Return the folder of its results. A `variant`, such as a quick run, may have its own."""

    @property
    def profiles(self) -> Path:
        return self.home / "profiles"

    @property
    @abstractmethod
    def benchmark_dir(self) -> Path: ...

    @property
    def extras(self) -> Extras:
        return extras.read(self.benchmark_dir)

    @property
    def variables(self) -> list[dict[str, str]]:
        """Return each combination of the variables in its matrix. There is at least one."""
        return [{}]

    @property
    def scenarios(self) -> list[Case]:
        """List its untimed checks as cases. asv does not list these, and stores no value."""
        variants = [variant_of(each, self.variables) for each in self.variables]
        defined = scenarios.defined_in(self.benchmark_dir)
        return [replace(case, variant=variant) for variant in variants for case in defined]

    @property
    @abstractmethod
    def code_paths(self) -> tuple[str, ...]:
        """Return git's pathspecs for what can change a result. Other commits are not measured."""

    @property
    def commit_url(self) -> str:
        """Return the link to a commit less its hash, or "#" if the clone is not on GitHub."""
        origin = git.git(self.clone, "config", "remote.origin.url", check=False)
        if match := re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin):
            return f"https://github.com/{match[1]}/commit/"
        return "#"

    @abstractmethod
    def gate(self, progress: Progress = silent) -> AbstractContextManager[Gate]:
        """Open a gate that compares its revisions with its suite."""

    @abstractmethod
    def with_tests(self) -> "Project":
        """Return the same project, whose gate also has the cases that pytest finds in it."""

    def listing_gate(self) -> AbstractContextManager[Gate]:
        """Open a gate that only lists cases, and so needs nothing installed."""
        return self.gate()

    @property
    @abstractmethod
    def pins(self) -> dict[str, str]:
        """Return the packages that name its environment in the results, with their versions."""

    @property
    def protection(self) -> Protection:
        """Return how the user's files are kept read-only while asv runs the suite."""
        return Protection()

    @abstractmethod
    def prepare_asv(self, folder: Path) -> dict[str, Any]:
        """Get ready for asv to run in this folder, and return settings for its configuration."""
