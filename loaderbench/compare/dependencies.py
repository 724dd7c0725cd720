"""Changes to what the library declares that it needs. Both sides run with our pins all the same."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

# Files whose dependencies we do not pick out from the rest.
OTHERS = "setup.py", "setup.cfg", "environment.y*ml", "*.lock"
WHY = "but both sides ran with the suite's pinned packages"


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


def _declared(file: Path) -> set[str]:
    text = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    if file.name != "pyproject.toml":
        return {line.partition("#")[0].strip() for line in text.splitlines()} - {""}
    try:
        content = tomllib.loads(text)
        project, poetry = content.get("project", {}), content.get("tool", {}).get("poetry", {})
        groups = project.get("dependencies", []), *project.get("optional-dependencies", {}).values()
        found = {requirement.replace(" ", "") for group in groups for requirement in group}
        return found | {f"{name} {at}" for name, at in poetry.get("dependencies", {}).items()}
    except (ValueError, AttributeError, TypeError):
        return {"content that is no valid project file"}
