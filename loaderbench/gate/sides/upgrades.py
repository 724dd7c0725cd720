"""The releases that --upgrade names. They come from the index that pip is configured with."""

import json
from collections.abc import Mapping, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from loaderbench.errors import UserError
from loaderbench.gate.sides import Package, Side
from loaderbench.gate.sides.installer import CannotInstall, Indexes, Installer

_CHECK = "Check the name, the version and the network."


def parsed(text: str) -> Requirement:
    """Parse a value of --upgrade, or raise UserError."""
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
    """Raise UserError if a value of --upgrade is malformed, or if two name one package."""
    names = [parsed(text).name for text in texts]
    for name in {name for name in names if names.count(name) > 1}:
        raise UserError(f"--upgrade names {name} twice. Keep one version of it.")


def releases_between(every: Sequence[Version], first: str, last: str) -> list[str]:
    """List the versions from `first` to `last`, with both ends. `last` may be the older."""
    start, end = Version(Version(first).public), Version(Version(last).public)
    if start == end:
        return [first]
    inner = [one for one in every if min(start, end) < Version(one.public) < max(start, end)]
    return [first, *map(str, sorted(inner, reverse=end < start)), last]


def versions_of(side: Side, installed: Mapping[str, str]) -> dict[str, str]:
    """Map each package that a side can import to its version."""
    return {**installed, **{package.name: package.version for package in side.upgrades}}


def releases(installer: Installer, name: str) -> list[Version]:
    """List a package's versions that this Python can have, oldest first, less pre-releases."""
    try:
        listed = installer.pip(["index", "versions", "--json", name], Indexes())
    except CannotInstall as error:
        raise CannotInstall(f"no release of {name} was found: {error}. {_CHECK}") from None
    return sorted(map(Version, json.loads(listed)["versions"]))


def newest(installer: Installer, requirement: Requirement) -> str:
    """Return the requirement pinned to the newest version that it allows."""
    exact = [one.version for one in requirement.specifier if one.operator == "=="]
    allowed = [version for version in exact if "*" not in version]
    if not allowed:
        allowed = [*map(str, requirement.specifier.filter(releases(installer, requirement.name)))]
    if not allowed:
        raise UserError(f"no release for this Python matches {requirement}. Name another.")
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}=={allowed[-1]}"


def packages_for(installer: Installer, requirements: Sequence[str]) -> list[Package]:
    """Install what these requirements need, less all that is installed already."""
    try:
        found = installer.resolve(["--", *requirements], Indexes()) if requirements else {}
        return [*map(installer.install, found.values())]
    except CannotInstall as error:
        names = ", ".join(requirements)
        raise CannotInstall(f"{names} cannot be installed: {error}. {_CHECK}") from None
