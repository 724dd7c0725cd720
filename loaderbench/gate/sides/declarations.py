"""The files in which a project declares its dependencies, and which of them a change touches.

Nothing here runs an installer, or decides what a declaration means.
"""

import configparser
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, is_normalized_name
from pip_requirements_parser import RequirementsFile

from loaderbench.gate.sides import Side

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Kind = Literal["lock", "requirements", "project", "conda"]

# Where two files ask for different releases of a package, the earlier has the say.
_PATTERNS: dict[str, Kind] = {
    "uv.lock": "lock",
    "poetry.lock": "lock",
    "pdm.lock": "lock",
    "Pipfile.lock": "lock",
    "pylock.toml": "lock",
    "pylock.*.toml": "lock",
    "requirements.lock": "requirements",
    "requirements.txt": "requirements",
    "pyproject.toml": "project",
    "setup.cfg": "project",
    "setup.py": "project",
    "*requirements*.txt": "requirements",
    "requirements/*.txt": "requirements",
    "environment.y*ml": "conda",
}
_MAIN_FILES = "requirements.txt", "requirements.lock"  # Other requirements files are optional.
_DEPENDENCY_KEYS = (
    "project.dependencies",
    "project.optional-dependencies",
    "dependency-groups",
    "tool.poetry.dependencies",
    "tool.poetry.dev-dependencies",
    "tool.poetry.group",
    "tool.poetry.extras",
)
# These describe a project, or set up the tools of its developers. No installed library reads them.
_DESCRIPTIVE_KEYS = (
    *("version", "description", "readme", "license", "license-files", "authors", "maintainers"),
    *("keywords", "classifiers", "urls"),
)
_DEVELOPERS_TOOLS = (
    *("ruff", "black", "isort", "flake8", "pylint", "codespell", "mypy", "pyright"),
    *("pytest", "coverage", "tox", "towncrier"),
)
_INDEX_OPTIONS = "index_url", "extra_index_urls", "find_links"
_NAME_AT_ADDRESS = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[[^]]*\])?\s*@\s*[\w+]+:")


class Unreadable(Exception):
    """A file gives no packages. The message says why, and `remedy` what would help."""

    def __init__(self, cause: str, remedy: str = "Mending that file would cover it") -> None:
        super().__init__(cause)
        self.remedy = remedy


class RequirementLine(NamedTuple):
    """A requirement in a requirements file, with its marker and hashes."""

    text: str
    requirement: str  # as PEP 508 writes it, or empty if the line names no package
    is_constraint: bool

    @property
    def options(self) -> frozenset[str]:
        """Return the options that follow the requirement, such as its hashes."""
        return frozenset(" ".join(one.split()) for one in re.split(r"\s--", self.text)[1:])

    def addressed_names(self) -> Iterator[str]:
        """Yield the name of a package that the line takes from an address.

        If the line is only an address, its last part stands for the name.
        """
        if self.requirement:
            yield from _NAME_AT_ADDRESS.findall(self.requirement)[:1]
        else:
            address = re.split(r"\s--|[#;\[]", self.text)[0].split()[-1]
            last_part = Path(address).name.partition("@")[0].removesuffix(".git")
            yield re.split(r"-\d", last_part)[0]  # less the version in an archive's name


@dataclass
class RequirementLines:
    """The lines of a requirements file and of those that it includes, less their comments."""

    files: list[Path] = field(default_factory=list)
    requirements: list[RequirementLine] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)  # the addresses among the options
    invalid: list[str] = field(default_factory=list)

    def add(self, file: Path, is_constraint: bool = False) -> "RequirementLines":
        """Read a file and all that it includes into these lists, and return self."""
        if file in self.files:
            return self
        self.files.append(file)
        try:
            found = RequirementsFile.from_file(str(file))
        except Exception as error:  # The library has no one class for its errors.
            self.invalid.append(f"{file.name}: {type(error).__name__}")
            return self
        self.invalid += [one.line for one in found.invalid_lines]
        for one in found.requirements:
            named = str(one.req or "")
            if one.link and named and not one.req.url:
                named = f"{one.name} @ {one.link.url}" if "://" in one.link.url else ""
            marker = f" ; {one.marker}" if named and one.marker else ""
            self.requirements.append(RequirementLine(one.line, named + marker, is_constraint))
        for one in found.options:
            if included := one.options.get("requirements") or one.options.get("constraints"):
                for name in included:
                    self._include(file, name, is_constraint="constraints" in one.options)
                continue
            self.options.append(one.line)
            for value in filter(None, map(one.options.get, _INDEX_OPTIONS)):
                self.indexes += [value] if isinstance(value, str) else value
        return self

    def _include(self, file: Path, name: str, is_constraint: bool) -> None:
        """Follow a `-r` or `-c` line of `file`. One that is no local path is kept as an option."""
        if "://" in name or "${" in name:  # Only pip can open it, and it may name any index.
            self.options.append(f"{'-c' if is_constraint else '-r'} {name}")
            self.indexes += [] if is_constraint else [name]
        else:
            self.add((file.parent / name).resolve(), is_constraint)


@dataclass(frozen=True)
class Declaration:
    """One file of one side. Two are equal if they declare the same."""

    file: str  # from the top of the checkout
    kind: Kind
    content: str | bytes  # the part that is about dependencies
    rest: str = field(default="", compare=False)  # all else that it says
    lines: RequirementLines | None = field(default=None, compare=False)
    # The packages that it takes from an address, such as a git repository, and not from an index.
    addressed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def is_required(self) -> bool:
        """Tell whether the project needs this file's packages, unlike those for its docs."""
        return self.kind != "requirements" or Path(self.file).name in _MAIN_FILES


class ChangedDeclaration(NamedTuple):
    """A file that the two sides declare differently. None means that a side lacks it."""

    file: str
    base: Declaration | None
    head: Declaration | None


def of(top: Path, subfolder: Path = Path()) -> dict[str, Declaration]:
    """Return the declarations in the project's folder and at the top of its repository."""
    found: dict[str, Declaration] = {}
    for pattern, kind in _PATTERNS.items():
        for file in _matches(top, subfolder, pattern):
            name = file.relative_to(top).as_posix()
            found[name] = found.get(name) or _read(file, name, kind)
    return found


def _matches(top: Path, subfolder: Path, pattern: str) -> Iterator[Path]:
    for folder in dict.fromkeys([top / subfolder, top]):
        yield from filter(Path.is_file, sorted(folder.glob(pattern)))


def between(base: Side, head: Side) -> tuple[ChangedDeclaration, ...]:
    """Return the declarations that differ, with the one that has the say first."""
    old, new = (of(side.folder, side.subfolder) for side in (base, head))

    def rank(name: str) -> int:
        return next(at for at, pattern in enumerate(_PATTERNS) if Path(name).match(pattern))

    pairs = (
        ChangedDeclaration(name, old.get(name), new.get(name))
        for name in sorted(new | old, key=rank)
    )
    return tuple(pair for pair in pairs if _content(pair.base) != _content(pair.head))


def _content(declaration: Declaration | None) -> str | bytes:
    return declaration.content if declaration else ""


def changed_files(base: Side, head: Side) -> set[str]:
    """Return the files in which only declarations can differ. No case is expected to use them."""
    old, new = (of(side.folder, side.subfolder) for side in (base, head))
    names = set()
    for side, own, other in (base, old, new), (head, new, old):
        for name, declaration in own.items():
            if declaration.rest == (other[name].rest if name in other else ""):
                names.add(name)
            included = declaration.lines.files if declaration.lines else ()
            inside = (file for file in included if file.is_relative_to(side.folder))
            names |= {file.relative_to(side.folder).as_posix() for file in inside}
    return names


def _read(file: Path, name: str, kind: Kind) -> Declaration:
    """Read one declaration. A file that cannot be split counts as a whole."""
    if kind == "requirements":
        lines = RequirementLines().add(file.parent.resolve() / file.name)
        content = repr([lines.requirements, lines.options, lines.invalid])
        names = (name for line in lines.requirements for name in line.addressed_names())
        return Declaration(name, kind, content, lines=lines, addressed=_canonical(names))
    split = {"pyproject.toml": _split_project, "setup.cfg": _split_setup}.get(file.name)
    if split:
        with suppress(Unreadable):
            declared, rest = split(file)
            addressed = _canonical(_addressed_in(declared))
            return Declaration(
                name, kind, repr(declared) if declared else "", rest, None, addressed
            )
    raw = file.read_bytes()
    if kind == "lock":
        return Declaration(name, kind, raw)
    addressed = _canonical(_addressed_in(raw.decode(errors="replace")))
    return Declaration(name, kind, raw, repr(raw) if kind == "project" else "", None, addressed)


def _canonical(names: Iterable[str]) -> frozenset[str]:
    """Normalize these packages' names, and leave out what is no name."""
    return frozenset(filter(is_normalized_name, map(canonicalize_name, names)))


def _addressed_in(value: object, key: str = "") -> Iterator[str]:
    """Yield the packages that a text, or a table of dependencies, takes from an address."""
    if isinstance(value, str):
        yield from _NAME_AT_ADDRESS.findall(value)
    elif isinstance(value, list):
        for inner in value:
            yield from _addressed_in(inner, key)
    elif isinstance(value, dict):
        if value.keys() & {"git", "path", "url"}:  # as Poetry writes it
            yield key
        for name, inner in value.items():
            yield from _addressed_in(inner, name)


def _split_project(file: Path) -> tuple[dict[str, Any], str]:
    """Return the tables of dependencies in a pyproject.toml, and what else may matter as text."""
    content, declared = read_toml(file), {}
    for key in _DEPENDENCY_KEYS:
        *parents, last = key.split(".")
        table: Any = content
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if isinstance(table, dict) and (value := table.pop(last, None)):
            declared[key] = value
    if isinstance(tools := content.get("tool"), dict) and isinstance(tools.get("poetry"), dict):
        for key in _DESCRIPTIVE_KEYS:
            tools["poetry"].pop(key, None)
    if isinstance(project := content.get("project"), dict) and _admits_this_python(project):
        project.pop("requires-python", None)
    for name, ignored in ("project", _DESCRIPTIVE_KEYS), ("tool", _DEVELOPERS_TOOLS):
        if isinstance(table := content.pop(name, {}), dict):
            table = {key: value for key, value in table.items() if key not in ignored}
        content[name] = table
    return declared, repr(content)


def _admits_this_python(project: dict[str, Any]) -> bool:
    """Tell whether pip would install a project here. What it says of other Pythons runs no code."""
    try:
        return SpecifierSet(str(project.get("requires-python", ""))).contains(
            platform.python_version(), prereleases=True
        )
    except InvalidSpecifier:
        return False


def _split_setup(file: Path) -> tuple[dict[str, Any], str]:
    """Return the dependencies in a setup.cfg, and all the rest as text."""
    settings = configparser.ConfigParser(interpolation=None)
    try:
        settings.read(file, "utf-8")
    except (configparser.Error, ValueError) as error:
        raise Unreadable(str(error)) from None
    sections = {name: dict(section) for name, section in settings.items()}
    required = sections.get("options", {}).pop("install_requires", "")
    extras = sections.pop("options.extras_require", {})
    declared = {"required": required, "extras": extras} if required or extras else {}
    return declared, repr(sections)


def read_toml(file: Path) -> dict[str, Any]:
    """Parse a TOML file, or raise Unreadable. A file that is not there counts as empty."""
    try:
        return tomllib.loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not valid TOML: {error}") from None
