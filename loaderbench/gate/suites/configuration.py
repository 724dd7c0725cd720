"""Finding a project's asv.conf.json, and reading from it what a comparison needs.

Its Python versions, requirements and build commands are not used: all runs in the user's Python.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from loaderbench import extras, schema
from loaderbench.errors import UserError
from loaderbench.folders import expanded
from loaderbench.gate.sides import build
from loaderbench.gate.sides.users import BenchmarkedRepository, protection_of, top_of
from loaderbench.gate.suites.asv import AsvSuite
from loaderbench.git import git

NAMES = "asv.conf.json", "asv.conf.jsonc"
ASVS_TIMEOUT = 60  # seconds for a benchmark, as asv has it by default
MOST_ENVIRONMENTS = 10_000  # in asv's matrix. More would take asv itself days
MOST_COMBINATIONS = 32  # of its variables. Each needs a Python of its own, with its imports
_OUR_PLUGIN = ".loaderbench.plugin"


@dataclass(frozen=True)
class Configuration:
    """A project's asv.conf.json, with its settings as they are written."""

    file: Path
    settings: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "Configuration":
        """Read the file as asv does, with its comments."""
        from asv import util
        from asv.config import Config

        def parse(_: bytes) -> Any:
            try:
                return util.load_json(str(file), Config.api_version, js_comments=True)
            except (util.UserError, ValueError, TypeError) as error:
                raise UserError(
                    f"asv cannot read {file} ({error!s:.200}). Save it as JSON in UTF-8, with the "
                    'number 1, not "1", as its version.'
                ) from None

        return cls(file, schema.load(file, parse) | {"version": Config.api_version})

    @property
    def is_ours(self) -> bool:
        """Whether it is the configuration of the bundled suite."""
        return _OUR_PLUGIN in map(str, self.settings.get("plugins") or ())

    @property
    def benchmark_dir(self) -> Path:
        folder = (
            self.file.parent / str(self.settings.get("benchmark_dir") or "benchmarks")
        ).resolve()
        if not folder.is_dir():
            raise UserError(f"there is no folder {folder}. Check benchmark_dir in {self.file}.")
        return folder

    @cached_property
    def clone(self) -> Path:
        """The repository that `repo` names if that is a folder, and else the one that we are in.

        If we are in one that holds only the suite, it is the project's clone beside that.
        """
        repo = str(self.settings.get("repo") or ".")
        named = (self.file.parent / repo).resolve()
        if top := top_of(named) if named.is_dir() else None:
            return top
        top, name = top_of(Path.cwd().resolve()), _last_part(repo)
        if top and (top != top_of(self.file) or self._holds_the_project(top, name)):
            return top
        if top and name and (top.parent / name / ".git").exists():
            return top.parent / name
        if top and build.is_possible(top / str(self.settings.get("repo_subdir") or "")):
            return top
        raise UserError(
            f"{self.file} names no git repository here. Run this in the project's clone, with "
            f"--suite {self.file}"
        )

    def _holds_the_project(self, top: Path, name: str) -> bool:
        """Tell whether a clone has the repository's `name`, or the project's package."""
        remotes = git(top, "config", "--get-regexp", r"^remote\..*\.url$", check=False).splitlines()
        if name.lower() in (_last_part(one).lower() for one in (top.name, *remotes)):
            return True
        packages = {
            str(one).lower().replace("-", "_") for one in (name, self.settings.get("project"))
        }
        files = git(top, "ls-files", "*.py", check=False).lower()
        return any(
            re.search(rf"(^|/){re.escape(one)}(/__init__)?\.py$", files, re.M) for one in packages
        )

    @property
    def variables(self) -> list[dict[str, str]]:
        """Each combination of the matrix's environment variables. There is at least one."""
        found = {
            tuple(sorted((name, value) for (_, name), value in tagged.items()))
            for tagged in self._tagged_variables
        }
        return [dict(combination) for combination in sorted(found)]

    @property
    def build_variables(self) -> dict[str, str | None]:
        """Each variable that a build may read, with its value in the first combination."""
        names = {name for one in self._tagged_variables for kind, name in one if kind == "env"}
        return {name: self.variables[0].get(name) for name in sorted(names)}

    @cached_property
    def _tagged_variables(self) -> list[dict[tuple[str, str], str]]:
        """The combinations as asv expands them, with "env" or "env_nobuild" before each name."""
        from asv import environment, util
        from asv.config import Config

        conf = Config()
        keys = "matrix", "exclude", "include", "pythons", "environment_type"
        vars(conf).update({key: self.settings[key] for key in keys if self.settings.get(key)})
        try:
            rows = environment.iter_matrix(
                conf.environment_type or "virtualenv", conf.pythons, conf
            )
            every = list(islice(rows, MOST_ENVIRONMENTS + 1))
        except (util.UserError, TypeError, ValueError, AttributeError, re.error) as error:
            raise UserError(
                f"asv cannot expand the matrix in {self.file} ({error!s:.200}). Correct its "
                "matrix, include, exclude and pythons."
            ) from None
        found = {
            tuple(sorted((key, str(row[key])) for key in row if key[0] in ("env", "env_nobuild")))
            for row in every
        }
        if len(every) > MOST_ENVIRONMENTS or len(found) > MOST_COMBINATIONS:
            raise UserError(
                f"the matrix in {self.file} has over {MOST_COMBINATIONS} combinations of "
                f"variables, or over {MOST_ENVIRONMENTS:,} environments. Name a configuration "
                "with fewer, with --suite."
            )
        for (_, name), value in (item for combination in found for item in combination):
            if not name or "=" in name or "\0" in name + value:
                raise UserError(
                    f"the matrix in {self.file} sets {name!r:.60} to {value!r:.60}, which no "
                    "environment variable can be. Correct it there."
                )
        return [dict(combination) for combination in sorted(found)] or [{}]

    def repository(self, writable: Sequence[Path] = ()) -> BenchmarkedRepository:
        """Return the repository from which the gate takes its sides.

        Its revisions may write to the folders in `writable`, and to no other of the user's.
        """
        clone, benchmarks = self.clone, self.benchmark_dir
        subfolder = Path(str(self.settings.get("repo_subdir") or ""))
        if (clone / subfolder).resolve().is_relative_to(benchmarks):
            raise UserError(
                f"the benchmarks in {benchmarks} cannot be told from the project's code. Put them "
                f"into a folder of their own, and name it as benchmark_dir in {self.file}."
            )
        inside = benchmarks.relative_to(clone) if benchmarks.is_relative_to(clone) else None
        protection = protection_of(clone, writable)
        return BenchmarkedRepository(
            clone,
            protection,
            benchmarks=inside,
            subfolder=subfolder,
            build_variables=self.build_variables,
        )

    def suite(self) -> AsvSuite:
        """Return the project's benchmarks as a suite for the gate."""
        clone, benchmarks = self.clone, self.benchmark_dir
        folder = benchmarks.relative_to(clone) if benchmarks.is_relative_to(clone) else benchmarks
        timeout = self.settings.get("default_benchmark_timeout") or ASVS_TIMEOUT
        try:
            seconds = TypeAdapter(Annotated[float, Field(gt=0, lt=1e8)]).validate_python(timeout)
        except ValidationError:
            raise UserError(
                f"{self.file}: default_benchmark_timeout is {timeout!r:.60}. Write seconds."
            ) from None
        return AsvSuite(
            folder,
            extras.read(benchmarks),
            seconds,
            combinations=tuple(tuple(each.items()) for each in self.variables),
            project=str(self.settings.get("project") or "project"),
            conf_dir=self.file.parent,
        )


def find(named: Path | None) -> Configuration | None:
    """Return the configuration that --suite names, or else this repository's, if it has one."""
    if named is not None:
        path = expanded(named).resolve()
        files = [path] if path.is_file() else _files_under(path)
        if not files:
            raise UserError(f"there is no asv.conf.json at {named}. Name that file, or its folder.")
    else:
        here = Path.cwd().resolve()
        top = top_of(here)
        files = _files_in(here) or (_files_under(top) if top else [])
    if files[1:]:
        names = ", ".join(map(str, files))
        raise UserError(f"there are several asv suites: {names}. Name one with --suite.")
    return Configuration.read(files[0]) if files else None


def _last_part(address: str) -> str:
    """Return the name of the folder into which git would clone this address."""
    return re.split(r"[/:]", address.rstrip("/"))[-1].removesuffix(".git")


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in NAMES if (folder / name).is_file()]


def _files_under(top: Path) -> list[Path]:
    """Return the configuration files in a folder, or if it has none, those one folder down."""
    return _files_in(top) or sorted(file for name in NAMES for file in top.glob(f"*/{name}"))
