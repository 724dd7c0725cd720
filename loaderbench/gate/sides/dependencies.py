"""What a project declares that it needs, and how that differs between two revisions."""

import configparser
import json
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Where two of these name one package, the earlier has the say.
FILES = (
    *("*.lock", "pylock*.toml", "requirements.txt", "pyproject.toml", "setup.cfg"),
    *("requirements*.txt", "requirements/*.txt", "setup.py", "environment.y*ml"),
)


@dataclass
class _Declared:
    """In one file."""

    versions: dict[str, SpecifierSet] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)  # always, and not only for an extra
    unread: set[str] = field(default_factory=set)  # such as an address, or all of a setup.py
    is_malformed: bool = False  # so what it declares is unknown, which is not the same as nothing

    def add(self, lines: Iterable[str], required: bool = False) -> None:
        for line in filter(None, (line.strip() for line in lines)):
            try:
                requirement = Requirement(line)
            except InvalidRequirement:
                self.unread.add(line)
                continue
            name = canonicalize_name(requirement.name)
            if requirement.url:
                self.unread.add(line)
            elif not requirement.marker or requirement.marker.evaluate():
                self.versions[name] = (
                    self.versions.get(name, SpecifierSet()) & requirement.specifier
                )
                self.required |= {name} if required else set()


@dataclass(frozen=True)
class Dependency:
    """One whose declaration differs. None means that a side does not declare it."""

    name: str
    file: str
    base: SpecifierSet | None
    head: SpecifierSet | None
    is_required: bool  # by head

    def __str__(self) -> str:
        if self.base is None:
            return f"{self.file}: it adds {self.name}{self.head}"
        if self.head is None:
            return f"{self.file}: it drops {self.name}{self.base}"
        return f"{self.file}: it turns {self.name}{self.base} into {self.name}{self.head}"


@dataclass(frozen=True)
class Differences:
    dependencies: list[Dependency]
    unread: list[str]  # files that differ in a way that we cannot follow

    def requirements(self, installed: Mapping[str, str]) -> tuple[list[str], list[str]]:
        """What each side lacks. An optional package that is not installed stays out."""
        wanted = [one for one in self.dependencies if one.name in installed or one.is_required]
        base, head = (
            [
                f"{one.name}{versions}"
                for one in wanted
                if (versions := getattr(one, side)) is not None
                and not is_met(versions, installed.get(one.name))
            ]
            for side in ("base", "head")
        )
        return base, head


def is_met(versions: SpecifierSet, version: str | None) -> bool:
    return version is not None and versions.contains(version, prereleases=True)


def between(base: Path, head: Path) -> Differences:
    files = dict.fromkeys(
        name
        for pattern in FILES
        for name in sorted(
            {file.relative_to(top) for top in (base, head) for file in top.glob(pattern)}
        )
    )
    found: dict[str, Dependency] = {}
    unread, required = [], _required(head)
    for file in files:
        if _text(base / file) == _text(head / file):
            continue
        old, new = _declared(base / file), _declared(head / file)
        if old.is_malformed or new.is_malformed:
            unread.append(str(file))
            continue
        for name in sorted((old.versions.keys() | new.versions.keys()) - found.keys()):
            versions = old.versions.get(name), new.versions.get(name)
            if (versions[0] is None) != (versions[1] is None) or versions[0] != versions[1]:
                found[name] = Dependency(name, str(file), *versions, name in required)
        if old.unread != new.unread:
            unread.append(str(file))
    return Differences([*found.values()], unread)


def unpinned(folder: Path, pins: Collection[str]) -> list[str]:
    """The names of the packages that it always needs, and that `pins` lacks."""
    return sorted(name for name in _required(folder) - {*pins})


def _required(folder: Path) -> set[str]:
    files = "pyproject.toml", "requirements.txt", "setup.cfg"
    names = set[str]().union(*(_declared(folder / file).required for file in files))
    # OpenCV comes under several names, which must not be installed together.
    return {name for name in names if not name.startswith("opencv-")}


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "replace") if file.is_file() else ""


def _declared(file: Path) -> _Declared:
    text, found = _text(file), _Declared()
    if not text.strip():
        return found
    try:
        if file.suffix == ".txt":
            found.add(_lines(text), required=file.name == "requirements.txt")
        elif file.name == "pyproject.toml":
            _read_project(tomllib.loads(text), found, file.with_name("poetry.lock").exists())
        elif file.name == "setup.cfg":
            (settings := configparser.ConfigParser(interpolation=None)).read_string(text)
            found.add(_lines(settings.get("options", "install_requires", fallback="")), True)
            for group in dict(settings).get("options.extras_require", dict[str, str]()).values():
                found.add(_lines(group))
        elif file.name == "Pipfile.lock":
            for name, entry in json.loads(text)["default"].items():
                found.add([f"{name}{entry.get('version') or entry}"])
        elif file.suffix in (".lock", ".toml"):
            _read_lock(tomllib.loads(text), found)
        else:
            found.unread.add(text)
    except (ValueError, AttributeError, TypeError, KeyError, configparser.Error):
        return _Declared(is_malformed=True)
    return found


def _lines(text: str) -> Iterator[str]:
    """Those of a requirements file, without their comments and hashes."""
    for line in text.replace("\\\n", " ").splitlines():
        yield f" {line}".expandtabs().partition(" #")[0].partition(" --hash")[0]


def _read_project(content: dict[str, Any], found: _Declared, is_locked: bool) -> None:
    project = content.get("project", {})
    found.add(project.get("dependencies", []), required=True)
    for group in project.get("optional-dependencies", {}).values():
        found.add(group)
    poetry = content.get("tool", {}).get("poetry", {}).get("dependencies", {})
    for name, versions in poetry.items():
        if name != "python":
            is_optional = isinstance(versions, dict) and (versions.keys() - {"version", "extras"})
            found.required |= set() if is_optional else {canonicalize_name(name)}
            found.unread |= set() if is_locked else {f"{name} {versions}"}  # in Poetry's own syntax


def _read_lock(content: dict[str, Any], found: _Declared) -> None:
    """Of uv, Poetry or PDM, or a pylock.toml."""
    versions = defaultdict(list)
    for entry in content.get("package") or content["packages"]:
        source = entry.get("source", {})
        if source.keys() & {"editable", "virtual"} or "directory" in entry:
            continue  # the project itself
        markers = entry.get("resolution-markers") or [entry.get("marker") or entry.get("markers")]
        if any(isinstance(one, str) for one in markers) and not any(map(_holds, markers)):
            continue
        is_elsewhere = {*source, source.get("type"), *entry} & {
            "git",
            "vcs",
            "path",
            "directory",
            "archive",
        }
        if is_elsewhere or "url" in source and "type" not in source:
            found.unread.add(f"{entry['name']} {entry.get('version')} {source or entry}")
        else:
            versions[entry["name"]].append(entry["version"])
    for name, each in versions.items():
        found.add([f"{name}=={' or '.join(each)}"])


def _holds(marker: str) -> bool:
    """One that depends on the extras that were chosen may hold."""
    return "extra" in marker or "dependency_groups" in marker or Marker(marker).evaluate()
