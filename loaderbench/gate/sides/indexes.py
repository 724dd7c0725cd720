"""Where a project's packages come from.

Anybody can publish a package on PyPI under the name of a private one, and pip takes a name from
whichever index offers it. So in a project that names a private index, pip may not ask PyPI. Nor
may it look up a package that comes from an address, such as a git repository.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from loaderbench.gate.sides import Side, declarations
from loaderbench.gate.sides.declarations import RequirementLines, Unreadable, read_toml
from loaderbench.gate.sides.installer import Installer

_PYPI = {"pypi.org", "pypi.python.org"}
_PYTORCH = "download.pytorch.org"  # public, but not open to strangers' packages
_UV_VARIABLES = (
    "UV_INDEX",
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
)
_UV_SETTINGS = "index", "index-url", "extra-index-url", "find-links", "sources"
# An index as an option in a list of requirements, or as a setting of pip's.
_INDEX_IN_TEXT = re.compile(r"(?:\s-[if]|index.url|find.links)[\s=:'\"]+([^\s'\"]+)")
_ELSEWHERE = ""  # stands for a source that has no address, or whose address we cannot read


def has_private(addresses: Iterable[str]) -> bool:
    """Tell whether any of these sources is neither PyPI nor PyTorch's index."""
    return any(_host(address) not in {*_PYPI, _PYTORCH} for address in addresses)


def may_be_mixed_up(addresses: Iterable[str]) -> bool:
    """Tell whether pip, given these sources, could take a private name from a public index.

    A mirror of PyPI cannot be told from a private index, so any two sources count.
    """
    sources = {address.rstrip("/") for address in addresses if _host(address) != _PYTORCH}
    return len(sources) > 1 or any(_host(address) in _PYPI for address in sources)


def _host(address: str) -> str | None:
    try:
        return urlsplit(address).hostname
    except ValueError:
        return None


def private_in(side: Side) -> str | None:
    """Return the first file or variable that names a private index, or another source.

    A file that cannot be read counts, since it may name one.
    """
    for declaration in declarations.of(side.folder, side.subfolder).values():
        if declaration.lines and has_private(sources_in(declaration.lines)):
            return declaration.file
    for folder in dict.fromkeys([side.folder / side.subfolder, side.folder]):
        for pattern, read in _READERS.items():
            for file in filter(Path.is_file, sorted(folder.glob(pattern))):
                if has_private(_sources(read, file)):
                    return file.relative_to(side.folder).as_posix()
    return _private_for_uv()


def addressed_in(side: Side) -> frozenset[str]:
    """Return the packages that any of a side's declarations takes from an address."""
    files = declarations.of(side.folder, side.subfolder).values()
    return frozenset(name for file in files for name in file.addressed)


def installed_from_addresses(installer: Installer, project: Path) -> set[str]:
    """Return the installed packages that came from a folder, a file or a git repository.

    The copy of the project that lies in the folder `project` is left out.
    """
    if installer.python != sys.executable:  # Then it is an environment of ours, from an index.
        return set()
    added = filter(None, installer.environment.get("PYTHONPATH", "").split(os.pathsep))
    names = set()
    for package in metadata.distributions(path=[*added, *sys.path]):
        origin = json.loads(package.read_text("direct_url.json") or "{}").get("url")
        # conda's packages name the folder in which they were built.
        is_condas = (package.read_text("INSTALLER") or "").strip() == "conda"
        if origin and not is_condas and origin != project.resolve().as_uri():
            names.add(str(canonicalize_name(package.name or "")))
    return names


def sources_in(lines: RequirementLines) -> list[str]:
    """Return the sources that a requirements file names. pip may read an option that we cannot."""
    return [*lines.indexes, *(_ELSEWHERE for line in lines.invalid if line.startswith("-"))]


def _sources(read: Callable[[Path], Iterable[str]], file: Path) -> list[str]:
    try:
        return [*read(file)]
    except (Unreadable, ValueError, AttributeError, TypeError):
        return [_ELSEWHERE]


def _values(tables: Iterable[Mapping[str, Any]], key: str) -> list[str]:
    return [table[key] for table in tables if key in table]


def _in_pyproject(file: Path) -> Iterator[str]:
    tools = read_toml(file).get("tool", {})
    yield from _in_uv_settings(tools.get("uv", {}))
    for tool, key in ("poetry", "source"), ("pdm", "source"), ("rye", "sources"):
        yield from _values(tools.get(tool, {}).get(key, ()), "url")


def _in_uv_settings(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the indexes, and the folders or repositories that stand in for a package's name."""
    for table in settings, settings.get("pip", {}):
        for value in filter(None, map(table.get, _UV_SETTINGS)):
            # `sources` is a table by package, each with one entry or several.
            for entries in value.values() if isinstance(value, dict) else [value]:
                for entry in entries if isinstance(entries, list) else [entries]:
                    if isinstance(entry, str):
                        yield entry
                    elif "index" not in entry:  # It refers to an index that is yielded itself.
                        yield entry.get("url", _ELSEWHERE)


def _in_uv_toml(file: Path) -> Iterable[str]:
    return _in_uv_settings(read_toml(file))


def _in_uv_lock(file: Path) -> Iterable[str]:
    packages = read_toml(file).get("package", ())
    return _values((package.get("source", {}) for package in packages), "registry")


def _in_pdm_settings(file: Path) -> Iterable[str]:
    default = read_toml(file).get("pypi", {})
    others = (one for one in default.values() if isinstance(one, dict))
    return _values([default, *others], "url")


def _in_pipfile_lock(file: Path) -> Iterable[str]:
    return _values(json.loads(file.read_bytes()).get("_meta", {}).get("sources", ()), "url")


def _in_pylock(file: Path) -> Iterable[str]:
    return _values(read_toml(file).get("packages", ()), "index")


def _in_uncompiled(file: Path) -> Iterable[str]:
    """Return the sources in a requirements.in. uv leaves them out of the file that it compiles."""
    return sources_in(RequirementLines().add(file))


def _in_text(file: Path) -> Iterable[str]:
    return _INDEX_IN_TEXT.findall(file.read_text("utf-8"))


# Beside the requirements files, these can name a source.
_READERS: dict[str, Callable[[Path], Iterable[str]]] = {
    "pyproject.toml": _in_pyproject,
    "uv.toml": _in_uv_toml,
    "uv.lock": _in_uv_lock,
    "pdm.toml": _in_pdm_settings,
    "Pipfile": lambda file: _values(read_toml(file).get("source", ()), "url"),
    "Pipfile.lock": _in_pipfile_lock,
    "pylock*.toml": _in_pylock,
    "*requirements*.in": _in_uncompiled,
    "requirements/*.in": _in_uncompiled,
    "environment.y*ml": _in_text,
    "pip.conf": _in_text,
}


def _private_for_uv() -> str | None:
    """Return the variable or file that gives uv a private source which pip is not given too."""
    settings = Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config") / "uv/uv.toml"
    file = Path(os.getenv("UV_CONFIG_FILE") or settings)
    places = {name: os.getenv(name, "").split() for name in _UV_VARIABLES}
    places[str(file)] = _sources(_in_uv_toml, file)
    of_pip = (os.getenv(name, "") for name in ("PIP_INDEX_URL", "PIP_FIND_LINKS"))
    pips = {address.rstrip("/") for addresses in of_pip for address in addresses.split()}
    for place, addresses in places.items():
        if has_private(address for address in addresses if address.rstrip("/") not in pips):
            return place
    return None
