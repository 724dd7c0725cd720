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
    @property
    @abstractmethod
    def clone(self) -> Path: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        return self.name

    @property
    @abstractmethod
    def description(self) -> str:
        """What is measured, where it lies, and the folder of the suite that measures it."""

    @property
    @abstractmethod
    def origin(self) -> tuple[str, str]:
        """The library and the size of its data. A results folder holds numbers of only one."""

    @property
    @abstractmethod
    def home(self) -> Path:
        """The folder for what our commands write, such as the dashboard."""

    @abstractmethod
    def results(self, variant: str = "") -> Path: ...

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
        """Each combination of the environment variables in its matrix. There is at least one."""
        return [{}]

    @property
    def scenarios(self) -> list[Case]:
        """asv does not list these, and stores no value of them."""
        variants = [variant_of(each, self.variables) for each in self.variables]
        defined = scenarios.defined_in(self.benchmark_dir)
        return [replace(case, variant=variant) for variant in variants for case in defined]

    @property
    @abstractmethod
    def code_paths(self) -> tuple[str, ...]:
        """For git: the files that can change a result. Other commits are not measured."""

    @property
    def commit_url(self) -> str:
        """What a commit's hash is appended to for a link, or "#" if the clone is not on GitHub."""
        origin = git.git(self.clone, "config", "remote.origin.url", check=False)
        if match := re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin):
            return f"https://github.com/{match[1]}/commit/"
        return "#"

    @abstractmethod
    def gate(self, progress: Progress = silent) -> AbstractContextManager[Gate]: ...

    def listing_gate(self) -> AbstractContextManager[Gate]:
        """A gate that only lists cases, and so needs nothing installed."""
        return self.gate()

    @property
    @abstractmethod
    def pins(self) -> dict[str, str]:
        """The packages that name its environment in the results."""

    @property
    def protection(self) -> Protection:
        """Of the user's files, while asv runs it."""
        return Protection()

    @abstractmethod
    def prepare_asv(self, folder: Path) -> dict[str, Any]:
        """Get ready for asv to run in this folder. Returns what its configuration needs."""
