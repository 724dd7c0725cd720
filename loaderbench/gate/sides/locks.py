"""Asking the tool that owns a lock file which releases it holds for this machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging import pylock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from loaderbench.gate.sides import indexes
from loaderbench.gate.sides.declarations import RequirementLines, Unreadable, read_toml
from loaderbench.gate.sides.installer import (
    Indexes,
    Installer,
    Release,
    folder_release,
    path_of,
    release_at,
)


class Owner(NamedTuple):
    """A tool, and the arguments with which it prints its lock file in a standard format."""

    packages: tuple[str, ...]
    as_pylock: str  # which gives each file's address, so that no index is asked for a name
    as_requirements: str  # which gives each file's hash, and needs no network
    required: str  # more arguments, for the packages that the project always needs
    optional: str  # more arguments, for all extras and groups too


OWNERS = {
    "uv.lock": Owner(
        ("uv",),
        as_pylock="export --frozen --offline --no-emit-workspace --format pylock.toml",
        as_requirements="",
        required="--no-default-groups",
        optional="--all-packages --all-extras --all-groups",
    ),
    "poetry.lock": Owner(
        ("poetry", "poetry-plugin-export"),
        as_pylock="export --format pylock.toml",
        as_requirements="export",
        required="",
        optional="--all-extras --all-groups",
    ),
    "pdm.lock": Owner(
        ("pdm[locked]",),  # with the dependencies that it was released with
        as_pylock="export --format pylock",
        as_requirements="export",
        required="--prod",
        optional="",
    ),
    "Pipfile.lock": Owner(
        ("pipenv",),
        as_pylock="",
        as_requirements="requirements --hash",
        required="",
        optional="--dev",
    ),
}


def releases(
    installer: Installer, file: Path, is_private: bool, with_optional: bool
) -> dict[str, Release]:
    """Return the releases that a lock file holds for this machine, by name.

    `file` must lie in a copy of the side, as the tools write beside it. `is_private` says that the
    project names a private index.
    """
    if not (owner := OWNERS.get(file.name)):
        found = _in_pylock(file, is_private, with_optional)
        return {release.name: release for release in found}
    # Where no index may be asked for a name, we need each file's address.
    as_pylock = bool(owner.as_pylock) and (is_private or not owner.as_requirements)
    command = owner.as_pylock if as_pylock else owner.as_requirements
    arguments = f"{command} {owner.optional if with_optional else owner.required}".split()
    exported = file.with_name("loaderbench-export")
    exported.unlink(missing_ok=True)
    exported.write_text(installer.tool(owner.packages, arguments), "utf-8")
    if as_pylock:
        found = _in_pylock(exported, is_private, with_optional)
    else:
        found = _in_requirements(exported, is_private)
    return {release.name: release for release in found}


def _in_pylock(file: Path, is_private: bool, with_optional: bool) -> Iterator[Release]:
    """Yield the releases in a file of the standard lock format, each with its own address."""
    try:
        lock = pylock.Pylock.from_dict(read_toml(file))
        groups = [*(lock.default_groups or ()), *(lock.dependency_groups or ())]
        if with_optional:
            selected = [*lock.select(extras=lock.extras, dependency_groups=groups)]
        else:
            selected = [*lock.select()]
    except (pylock.PylockValidationError, pylock.PylockSelectError) as error:
        raise Unreadable(str(error), "A lock that holds for this Python would cover it") from None
    for package, source in selected:
        if isinstance(source, pylock.PackageDirectory):
            yield folder_release(package.name, file.parent / source.path)
            continue
        url = (file.parent / source.path).resolve().as_uri() if source.path else str(source.url)
        if isinstance(source, pylock.PackageVcs):
            url = f"{source.type}+{url}@{source.commit_id}"
        own = (f"--index-url {package.index}",) if is_private and package.index else ()
        yield release_at(
            package.name,
            str(package.version or ""),
            url,
            getattr(source, "hashes", {}),
            getattr(source, "subdirectory", None),
            indexes=Indexes(own, defaults=not is_private),
            is_direct=isinstance(source, pylock.PackageVcs | pylock.PackageArchive),
        )


def _in_requirements(file: Path, is_private: bool) -> Iterator[Release]:
    """Yield the releases in a lock that its tool has exported as a requirements file."""
    lines = RequirementLines().add(file)
    if lines.invalid:
        raise Unreadable(f"its tool exported a line that pip does not take: {lines.invalid[0]}")
    allowed = indexes_for(lines, is_private)
    for line in lines.requirements:
        if not line.requirement:  # It is a folder or a file of the project's.
            yield folder_release(Path(line.text).name, file.parent / line.text.split()[-1])
            continue
        requirement = Requirement(line.requirement)
        if requirement.marker and not requirement.marker.evaluate():
            continue
        name, url = canonicalize_name(requirement.name), requirement.url
        if url and url.startswith("file:") and path_of(url).is_dir():
            yield folder_release(name, path_of(url))
            continue
        hashes = sorted(word for word in line.text.split() if word.startswith("--hash"))
        version = str(requirement.specifier).lstrip("=")
        identity = " ".join(hashes or [url or version, *lines.options])
        text = line.text.removeprefix("-e ")
        yield Release(name, version, identity, text, allowed, is_direct=bool(url))


def indexes_for(lines: RequirementLines, is_private: bool) -> Indexes:
    """Return where pip may look for the names in a requirements file."""
    sources = indexes.sources_in(lines)
    if not (is_private or indexes.has_private(sources)):
        return Indexes(tuple(lines.options))
    any_index = not indexes.may_be_mixed_up(sources)
    return Indexes(tuple(lines.options), defaults=False, any_index=any_index)
