"""Where a project's packages come from.

Anybody can publish a package on PyPI under the name of a private one, and pip takes a name from
whichever index offers it. So in a project that names a private index, pip may not ask PyPI.
"""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from loaderbench.gate.sides import Side, declarations
from loaderbench.gate.sides.declarations import Declaration, Unreadable, read_toml

_PYPI = {"pypi.org", "pypi.python.org"}
_PUBLIC = {*_PYPI, "download.pytorch.org"}
_UV_VARIABLES = "UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"
_UV_SETTINGS = "index", "index-url", "extra-index-url", "find-links", "sources"


def has_pypi(addresses: Iterable[str]) -> bool:
    return any(_host(address) in _PYPI for address in addresses)


def has_private(addresses: Iterable[str]) -> bool:
    return any(_host(address) not in _PUBLIC for address in addresses)


def _host(address: str) -> str | None:
    try:
        return urlsplit(address).hostname
    except ValueError:
        return None


def private_in(side: Side) -> str | None:
    """Return the first file or variable that names a private index, or another source."""
    for declaration in declarations.of(side.folder, side.subfolder).values():
        try:
            if has_private(_named_by(side.folder / declaration.file, declaration)):
                return declaration.file
        except (Unreadable, ValueError, AttributeError, TypeError):
            continue  # Its owner cannot read it either, and says so if the change needs it.
    return _private_for_uv()


def _named_by(file: Path, declaration: Declaration) -> Iterator[str]:
    if declaration.lines:
        yield from declaration.lines.indexes
    elif file.name == "pyproject.toml":
        tools = read_toml(file).get("tool", {})
        yield from _of_uv(tools.get("uv", {}))
        yield from _of_uv(read_toml(file.with_name("uv.toml")))
        for tool in "poetry", "pdm":
            sources = tools.get(tool, {}).get("source", ())
            yield from (source["url"] for source in sources if "url" in source)
    elif file.name == "uv.lock":
        sources = (package.get("source", {}) for package in read_toml(file).get("package", ()))
        yield from (source["registry"] for source in sources if "registry" in source)
    elif file.name == "Pipfile.lock":
        sources = json.loads(file.read_bytes()).get("_meta", {}).get("sources", ())
        yield from (source.get("url", "") for source in sources)
    elif file.name.startswith("pylock."):
        yield from (one["index"] for one in read_toml(file).get("packages", ()) if "index" in one)


def _of_uv(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the indexes, and the folders or repositories that stand in for a package's name."""
    for table in settings, settings.get("pip", {}):
        for value in filter(None, map(table.get, _UV_SETTINGS)):
            for entry in _entries(value):
                if isinstance(entry, str):
                    yield entry
                elif "index" not in entry:  # It refers to an index that is yielded itself.
                    yield entry.get("url", "")


def _entries(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [entry for source in value.values() for entry in _listed(source)]
    return _listed(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _private_for_uv() -> str | None:
    """The user may have told uv of an index that pip does not know."""
    if os.getenv("PIP_INDEX_URL"):
        return None
    for variable in _UV_VARIABLES:
        if has_private(os.getenv(variable, "").split()):
            return variable
    file = Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config") / "uv/uv.toml"
    try:
        return str(file) if has_private(_of_uv(read_toml(file))) else None
    except (Unreadable, AttributeError, TypeError):
        return None
