"""Releases that a side has in place of the installed ones. The user's environment stays as it is.

Each release is installed once, in a folder of its own in the cache.
"""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.errors import UserError
from harness.folders import build_once, cache_root, digest, scratch_folder
from harness.process import die_with_parent
from loaderbench.gate.sides import Package, Side
from loaderbench.gate.sides.read_only import Protection


class CannotInstall(UserError):
    pass


def parsed(text: str) -> Requirement:
    """What --upgrade names."""
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement:
        requirement = None
    if not requirement or requirement.url or requirement.marker:
        raise UserError(
            f"--upgrade is {text!r:.200}. Write NAME for the newest release, or NAME==VERSION."
        )
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def check(texts: Sequence[str]) -> None:
    names = [parsed(text).name for text in texts]
    for name in {name for name in names if names.count(name) > 1}:
        raise UserError(f"--upgrade names {name} twice. Keep one version of it.")


def releases_between(every: Sequence[Version], first: str, last: str) -> list[str]:
    """With both ends, in that order. `last` may be the older."""
    start, end = Version(Version(first).public), Version(Version(last).public)
    if start == end:
        return [first]
    inner = [one for one in every if min(start, end) < Version(one.public) < max(start, end)]
    return [first, *map(str, sorted(inner, reverse=end < start)), last]


def versions_of(side: Side, installed: Mapping[str, str]) -> dict[str, str]:
    return {**installed, **{package.name: package.version for package in side.upgrades}}


@dataclass(frozen=True)
class Installer:
    """For the Python that runs the sides."""

    python: str
    environment: Mapping[str, str]
    protection: Protection  # a package's own build code runs too
    _resolved: dict[tuple[str, ...], tuple[Package, ...]] = field(default_factory=lambda: {(): ()})

    def releases(self, name: str) -> list[Version]:
        """Those that this Python can have, oldest first, without pre-releases."""
        listed = self._pip(f"no release of {name} was found", "index", "versions", "--json", name)
        return sorted(map(Version, json.loads(listed)["versions"]))

    def newest(self, requirement: Requirement) -> str:
        """The requirement with one exact version."""
        exact = [one.version for one in requirement.specifier if one.operator == "=="]
        allowed = [version for version in exact if "*" not in version]
        if not allowed:
            allowed = [*map(str, requirement.specifier.filter(self.releases(requirement.name)))]
        if not allowed:
            raise UserError(f"no release for this Python matches {requirement}. Name another.")
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        return f"{requirement.name}{extras}=={allowed[-1]}"

    def packages_for(self, requirements: Sequence[str]) -> tuple[Package, ...]:
        """What these need, less all that is installed already."""
        if tuple(requirements) not in self._resolved:
            self._resolved[tuple(requirements)] = self._resolve(requirements)
        return self._resolved[tuple(requirements)]

    def _resolve(self, requirements: Sequence[str]) -> tuple[Package, ...]:
        failure = f"{', '.join(requirements)} cannot be installed"
        report = self._pip(failure, "install", "--dry-run", "--report", "-", "--", *requirements)
        found = (entry["metadata"] for entry in json.loads(report)["install"])
        releases = sorted((canonicalize_name(one["name"]), one["version"]) for one in found)
        return tuple(self._installed(name, version) for name, version in releases)

    def _installed(self, name: str, version: str) -> Package:
        def install(folder: Path) -> None:
            options = "--no-deps", "--no-user", "--target", str(folder)
            failure = f"{name} {version} cannot be installed"
            self._pip(failure, "install", *options, f"{name}=={version}", writes=folder)

        home = cache_root() / "releases" / digest(sys.version, sys.base_prefix)
        folder = build_once(home / f"{name}-{version}", install)
        files = (
            file for one in metadata.distributions(path=[str(folder)]) for file in one.files or ()
        )
        modules = {
            file.parts[0].partition(".")[0] for file in files if file.suffix in (".py", ".so")
        }
        return Package(name, version, folder, tuple(sorted(filter(str.isidentifier, modules))))

    def _pip(self, failure: str, *arguments: str, writes: Path | None = None) -> str:
        downloads = cache_root() / "downloads"
        downloads.mkdir(parents=True, exist_ok=True)
        options = "--python", self.python, "--disable-pip-version-check", "--no-input"
        quiet = ["--quiet"] if arguments[0] == "install" else []
        environment = {
            name: value for name, value in self.environment.items() if name != "PYTHONSAFEPATH"
        }
        with scratch_folder() as scratch:
            done = subprocess.run(
                [sys.executable, "-m", "pip", *options, *quiet, *arguments],
                env=environment | {"TMPDIR": str(scratch), "PIP_CACHE_DIR": str(downloads)},
                cwd=scratch,
                preexec_fn=partial(
                    _confine, self.protection.allowing(scratch, downloads, writes or scratch)
                ),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            raise CannotInstall(
                f"{failure}: {_cause(done.stderr)}. Check the name, the version and the network."
            )
        return done.stdout


def _confine(protection: Protection) -> None:
    die_with_parent()
    protection.enforce()


def _cause(said: str) -> str:
    """pip's last error, without its list of all versions."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"(ERROR|error):", line)]
    return re.sub(r"^(ERROR|error): ", "", (errors or lines or ["pip failed"])[-1]).rstrip(".")[
        :300
    ]
