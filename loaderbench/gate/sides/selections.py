"""What one side's declaration asks for: its required packages, and each set of optional ones."""

import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from loaderbench.folders import scratch_folder
from loaderbench.gate.sides import Side, build, declarations, locks
from loaderbench.gate.sides.declarations import Declaration, Unreadable, read_toml
from loaderbench.gate.sides.installer import Indexes, Installer, Release


@dataclass(frozen=True)
class DependencySelection:
    """One set of packages that can be installed together."""

    requirements: frozenset[Requirement] = frozenset()  # that hold on this machine
    constraints: frozenset[Requirement] = frozenset()
    unnamed: frozenset[str] = frozenset()  # lines that name a folder or an address, and no package
    other_lines: tuple[str, ...] = ()  # that only the installer can make sense of
    options: tuple[str, ...] = ()  # such as its index
    line_options: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by requirement
    indexes: Indexes = Indexes()
    is_required: bool = False
    always: frozenset[str] = frozenset()  # the names that the project needs in any case
    # It gives the releases that the installer would add. A lock gives all that it holds.
    resolve: Callable[[Installer], dict[str, Release]] = lambda installer: {}
    is_locked: bool = False

    @property
    def addresses(self) -> frozenset[str]:
        """Return the lines that take a package from an address, less the editable ones."""
        named = (str(one) for one in self.requirements if one.url)
        return frozenset([*named, *(line for line in self.unnamed if not line.startswith("-"))])

    def versions_allowed(self, name: str) -> SpecifierSet:
        """Return what all its requirements and constraints on one package allow together."""
        own = (one for one in self.requirements | self.constraints if one.name == name)
        return SpecifierSet(",".join(str(one.specifier) for one in own))


def name_of(requirement: Requirement) -> str:
    """Return the normalized name of the package that a requirement is about."""
    return canonicalize_name(requirement.name)


def holding(texts: Iterable[str], extra: str = "") -> frozenset[Requirement]:
    """Return the requirements whose markers hold here, without their markers."""
    found = [*map(Requirement, texts)]
    found = [one for one in found if not one.marker or one.marker.evaluate({"extra": extra})]
    for requirement in found:
        requirement.name, requirement.marker = name_of(requirement), None
    return frozenset(found)


@dataclass
class ProjectMetadata:
    """The part of a project's core metadata that is about its dependencies."""

    name: str = ""
    version: str = "0"
    requires: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)

    def resolve(
        self, installer: Installer, indexes: Indexes, extra: str, group: str
    ) -> dict[str, Release]:
        """Return the releases that the project needs, with an extra or a group if one is named."""
        arguments = ["--group", group] if group else []
        with scratch_folder() as scratch:
            if self.name:
                wheel = self.write_wheel(scratch)
                arguments.append(f"{wheel}[{extra}]" if extra else str(wheel))
            found = installer.resolve(arguments, indexes)
        found.pop(canonicalize_name(self.name), None)
        return found

    def write_wheel(self, folder: Path) -> Path:
        """Write a wheel with no code, from which pip learns the dependencies without a build."""
        stem = f"{canonicalize_name(self.name).replace('-', '_')}-{self.version}"
        lines = [
            *("Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"),
            *(f"Provides-Extra: {extra}" for extra in self.extras),
            *(f"Requires-Dist: {requirement}" for requirement in self.requires),
        ]
        file = folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(file, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        return file


@dataclass
class DeclaringSide:
    """A side whose declarations are given to installers. They work in a copy, as they write."""

    side: Side
    version: Callable[[], str]  # for a project that takes its version from git
    installer: Installer | None  # None forbids running one.
    is_private: bool  # Either side names a private index.
    closing: ExitStack

    @cached_property
    def declarations(self) -> dict[str, Declaration]:
        return declarations.of(self.side.folder, self.side.subfolder)

    @cached_property
    def name(self) -> str:
        """Return the project's name in its pyproject.toml, or the empty string."""
        with suppress(Unreadable, AttributeError):
            content = read_toml(self.side.folder / self.side.subfolder / "pyproject.toml")
            return canonicalize_name(content.get("project", {}).get("name", ""))
        return ""

    @cached_property
    def _top(self) -> Path:
        """Copy the side on first use, and return the top of the copy's checkout."""
        root = self.closing.enter_context(scratch_folder()) / "copy"
        shutil.copytree(self.side.root, root, symlinks=True)
        return root / self.side.folder.relative_to(self.side.root)

    def installer_in(self, file: str) -> Installer:
        """Return an installer that starts in the folder of this file's project."""
        if not self.installer:
            raise Unreadable(
                "the installed packages were kept",
                "`compare` without --keep-packages would install them",
            )
        project, place = self._top / self.side.subfolder, self._top / Path(file).parent
        if Path(file).parent.name == "requirements":
            place = place.parent
        elif Path(file).name == "uv.lock" and (project / "pyproject.toml").is_file():
            place = project  # It may be a member of the workspace that the lock is for.
        return replace(
            self.installer,
            environment={**self.installer.environment, **build.pretending(self.version())},
            protection=self.installer.protection.allowing(self._top),
            folder=place if place.is_dir() else self._top,
        )

    def others(self, releases: dict[str, Release]) -> dict[str, Release]:
        """Return the releases less the project itself, with each folder known by its place.

        The two sides lie in unlike copies, so a folder's whole path would always differ.
        """
        found = {}
        for name, release in releases.items():
            if not release.folder:
                found[name] = release
            elif (place := Path(os.path.relpath(release.folder, self._top))) != self.side.subfolder:
                found[name] = replace(release, identity=str(place))
        return found

    def selections(self, declaration: Declaration | None) -> dict[str, DependencySelection]:
        """Return the declaration's selections by a label, with the required one first."""
        if declaration is None:
            return {}
        try:
            if declaration.kind == "lock":
                return self._of_a_lock(declaration)
            if declaration.kind == "requirements":
                return {"": self._of_requirements(declaration)}
            if declaration.kind == "project":
                return self._of_a_project(declaration)
        except (ValueError, TypeError, AttributeError) as error:
            raise Unreadable(f"it is malformed: {str(error).splitlines()[0]}") from None
        raise Unreadable(
            "conda's packages cannot be laid over an environment",
            "Naming the new versions with --upgrade would compare them",
        )

    def _of_a_lock(self, declaration: Declaration) -> dict[str, DependencySelection]:
        """Return two selections: what the project always needs, and all that the lock holds."""

        def resolve(with_optional: bool, installer: Installer) -> dict[str, Release]:
            file = self._top / declaration.file
            return locks.releases(installer, file, self.is_private, with_optional)

        return {
            "": DependencySelection(
                is_required=True, resolve=partial(resolve, False), is_locked=True
            ),
            "extras and groups": DependencySelection(
                resolve=partial(resolve, True), is_locked=True
            ),
        }

    def _of_requirements(self, declaration: Declaration) -> DependencySelection:
        lines = declaration.lines or declarations.RequirementLines()
        named = [line for line in lines.requirements if line.requirement]
        indexes = locks.indexes_for(lines, self.is_private)

        def resolve(installer: Installer) -> dict[str, Release]:
            return installer.resolve(["-r", str(self._top / declaration.file)], indexes)

        return DependencySelection(
            requirements=holding(one.requirement for one in named if not one.is_constraint),
            constraints=holding(one.requirement for one in named if one.is_constraint),
            unnamed=frozenset(line.text for line in lines.requirements if not line.requirement),
            other_lines=(*lines.options, *lines.invalid),
            options=tuple(lines.options),
            line_options={line.requirement: line.options for line in named},
            indexes=indexes,
            is_required=declaration.is_required,
            resolve=resolve,
        )

    def _of_a_project(self, declaration: Declaration) -> dict[str, DependencySelection]:
        """Return a selection for the project's dependencies, and one for each extra and group."""
        file = Path(declaration.file).with_name("pyproject.toml")
        content = read_toml(self.side.folder / file)
        project = self._metadata(declaration, content)
        required = holding(project.requires)
        always = frozenset(map(name_of, required))
        indexes = Indexes(defaults=not self.is_private)

        def selection(
            own: frozenset[Requirement], extra: str = "", group: str = ""
        ) -> DependencySelection:
            others = frozenset(one for one in own if one.name != canonicalize_name(project.name))
            return DependencySelection(
                others,
                other_lines=tuple(sorted(map(str, own - others))),  # such as mine[plots]
                indexes=indexes,
                always=always,
                resolve=partial(project.resolve, indexes=indexes, extra=extra, group=group),
            )

        found = {"": replace(selection(required), is_required=True)}
        for extra in project.extras:
            own = holding(project.requires, extra) - required
            found[f"extra {extra}"] = selection(own, extra=extra)
        groups = content.get("dependency-groups", {})
        for group in groups:
            found[f"group {group}"] = selection(holding(_in_group(groups, group)), group=group)
        return found

    def _metadata(self, declaration: Declaration, content: dict[str, Any]) -> ProjectMetadata:
        """Read the standard table, or ask the build backend if the dependencies are left to it."""
        table = content.get("project")
        if table and {"dependencies", "optional-dependencies"}.isdisjoint(table.get("dynamic", ())):
            return _in_table(table, self.version)
        folder = self.side.folder / Path(declaration.file).parent
        has_setup = (folder / "setup.py").is_file() or declaration.file.endswith("setup.cfg")
        if not (table or "build-system" in content or has_setup):
            return ProjectMetadata()
        installer = self.installer_in(declaration.file)
        [entry] = installer.report(["--no-deps", "."], Indexes(defaults=not self.is_private))
        found = entry["metadata"]
        requires, extras = found.get("requires_dist", []), found.get("provides_extra", [])
        return ProjectMetadata(found["name"], found["version"], requires, extras)


def _in_table(table: dict[str, Any], version: Callable[[], str]) -> ProjectMetadata:
    """Turn the table [project] into core metadata. `version` is called if it gives none."""
    name = canonicalize_name(table.get("name", "unnamed-project"), validate=True)
    project = ProjectMetadata(name, str(Version(table.get("version") or version())))
    project.requires += _texts(table.get("dependencies", []))
    for name, texts in table.get("optional-dependencies", {}).items():
        project.extras.append(extra := canonicalize_name(name))
        for requirement in map(Requirement, _texts(texts)):
            also = f"({requirement.marker}) and " if requirement.marker else ""
            requirement.marker = Marker(f"{also}extra == {extra!r}")
            project.requires.append(str(requirement))
    return project


def _texts(value: object) -> list[str]:
    """Check a list of requirements, and return them in their normal form."""
    if not isinstance(value, list):
        raise TypeError(f"{value!r:.60} is not a list of requirements")
    return [str(Requirement(text)) for text in value]


def _in_group(groups: dict[str, Any], group: str) -> Sequence[str]:
    """Return the requirements of a dependency group, with those of the groups that it includes."""
    try:
        return resolve_dependency_groups(groups, group)
    except Exception as error:  # It is a group of errors, which Python 3.10 has no class for.
        raise ValueError(str(error)) from None
