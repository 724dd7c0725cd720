"""Changes to what the library declares that it needs. Both sides run with our pins all the same."""

import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Files whose dependencies we do not pick out from the rest.
OTHERS = "setup.py", "setup.cfg", "environment.y*ml", "*.lock"
WHY = "but both sides ran with the same packages"
_INVALID = "content that is no valid project file"


def hidden(base: Path, head: Path) -> Iterator[str]:
    patterns = "pyproject.toml", "requirements*.txt", "requirements/*.txt", *OTHERS
    names = {f.relative_to(top) for top in (base, head) for p in patterns for f in top.glob(p)}
    for name in sorted(names):
        old, new = (_declared(top / name) for top in (base, head))
        if old == new:
            continue
        if any(map(name.match, OTHERS)):
            yield f"{name}: it may change the dependencies, {WHY}"
            continue
        changes = [
            f"{verb} {', '.join(sorted(what))}"
            for verb, what in (("adds", new - old), ("drops", old - new))
            if what
        ]
        yield f"{name}: it {' and '.join(changes)}, {WHY}"


def unpinned(folder: Path, pins: Collection[str]) -> list[str]:
    """The names of the packages that it always needs, and that `pins` lacks."""
    declared = _declared(folder / "pyproject.toml", optional=False)
    declared |= _declared(folder / "requirements.txt")
    # One with a marker or an address may not be for this machine, or on the index.
    found = (
        re.match(r"[A-Za-z0-9][\w.-]*", one)
        for one in declared - {_INVALID}
        if not {*";@:"} & {*one}
    )
    names = {re.sub(r"[-_.]+", "-", match[0]).lower() for match in found if match}
    # OpenCV comes under several names, which must not be installed together.
    return sorted(name for name in names - {*pins, "python"} if not name.startswith("opencv-"))


def _declared(file: Path, optional: bool = True) -> set[str]:
    text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    if file.name != "pyproject.toml":
        return {line.partition("#")[0].strip() for line in text.splitlines()} - {""}
    try:
        content = tomllib.loads(text)
        project, poetry = content.get("project", {}), content.get("tool", {}).get("poetry", {})
        extras = project.get("optional-dependencies", {}).values() if optional else ()
        groups = project.get("dependencies", []), *extras
        found = {requirement.replace(" ", "") for group in groups for requirement in group}
        return found | {f"{name} {at}" for name, at in poetry.get("dependencies", {}).items()}
    except (ValueError, AttributeError, TypeError):
        return {_INVALID}
