"""The files in which a project declares its dependencies, and which of them a change touches.

Nothing here runs an installer, or decides what a declaration means.
"""

import configparser
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
_INDEX_OPTIONS = "index_url", "extra_index_urls", "find_links"


class Unreadable(Exception):
    """The message says why a file gives no packages. `remedy` says what would help."""

    def __init__(self, cause: str, remedy: str = "Mending that file would cover it") -> None:
        super().__init__(cause)
        self.remedy = remedy


class RequirementLine(NamedTuple):
    """A requirement in a requirements file, with its marker and hashes."""

    text: str
    requirement: str  # as PEP 508 writes it, or empty if the line names no package
    is_constraint: bool


@dataclass
class RequirementLines:
    """A requirements file and those that it includes, less their comments."""

    files: list[Path] = field(default_factory=list)
    requirements: list[RequirementLine] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)  # the addresses among the options
    invalid: list[str] = field(default_factory=list)

    def add(self, file: Path, is_constraint: bool = False) -> "RequirementLines":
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

    @property
    def is_required(self) -> bool:
        return self.kind != "requirements" or Path(self.file).name in _MAIN_FILES


class ChangedDeclaration(NamedTuple):
    """None means that a side does not have the file."""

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
    if kind == "requirements":
        lines = RequirementLines().add(file.parent.resolve() / file.name)
        content = repr([lines.requirements, lines.options, lines.invalid])
        return Declaration(name, kind, content, lines=lines)
    try:
        if file.name == "pyproject.toml":
            return Declaration(name, kind, *_split_project(read_toml(file)))
        if file.name == "setup.cfg":
            return Declaration(name, kind, *_split_setup(file))
    except Unreadable:
        pass
    raw = file.read_bytes()
    return Declaration(name, kind, raw, rest=repr(raw) if kind == "project" else "")


def _split_project(content: dict[str, Any]) -> tuple[str, str]:
    declared = {}
    for key in _DEPENDENCY_KEYS:
        *parents, last = key.split(".")
        table: Any = content
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if isinstance(table, dict) and (value := table.pop(last, None)):
            declared[key] = value
    return repr(declared) if declared else "", repr(content)


def _split_setup(file: Path) -> tuple[str, str]:
    settings = configparser.ConfigParser(interpolation=None)
    try:
        settings.read(file, "utf-8")
    except (configparser.Error, ValueError) as error:
        raise Unreadable(str(error)) from None
    sections = {name: dict(section) for name, section in settings.items()}
    required = sections.get("options", {}).pop("install_requires", "")
    extras = sections.pop("options.extras_require", {})
    return repr([required, extras]) if required or extras else "", repr(sections)


def read_toml(file: Path) -> dict[str, Any]:
    """A file that is not there counts as empty."""
    try:
        return tomllib.loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"it is not valid TOML: {error}") from None
