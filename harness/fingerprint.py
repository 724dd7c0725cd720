"""A digest of what code does, blind to comments, annotations, messages, layout and local names.

It follows the names that the code uses, so an edit to a helper or a constant counts as well.
"""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

# The code that decides what is measured. How the library is reached (harness.library) does not.
FOLLOWED = ("harness.workloads", "harness.synthetic", "harness.loaders")
# These only find, store or refuse things. The size in use is part of a version by its values.
NOT_FOLLOWED = {"cached", "chosen_size", "require_room"}
COSMETIC_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx"}

Definition = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign


def fingerprint(*definitions: Any) -> str:
    """Digest functions and classes, and whatever they use in the followed packages."""
    digest = hashlib.sha256()
    pending: list[tuple[str, str]] = []
    for definition in definitions:
        pending.append((definition.__module__, definition.__qualname__))
    seen = set()
    while pending:
        place = pending.pop(0)
        if place not in seen:
            seen.add(place)
            text, used = _read(*place)
            digest.update(text.encode())
            pending += used
    return digest.hexdigest()[:16]


@cache
def _read(module: str, name: str) -> tuple[str, list[tuple[str, str]]]:
    node = _definitions(module).get(name)
    if node is None or name in NOT_FOLLOWED:
        return "", []
    local_names: dict[str, int] = {}
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        for child in ast.walk(node):
            if isinstance(child, ast.FunctionDef):
                for inner in ast.walk(child):
                    if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                        local_names.setdefault(inner.id, len(local_names))
    used: list[tuple[str, str]] = []
    return " ".join(_words(node, module, local_names, used)), used


@cache
def _definitions(module: str) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for node in ast.parse(Path(inspect.getfile(sys.modules[module])).read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
            found |= {
                f"{node.name}.{method.name}": method
                for method in node.body
                if isinstance(method, ast.FunctionDef)
            }
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = (
                node
            )
    return found


def _words(
    node: Any, module: str, local_names: dict[str, int], used: list[tuple[str, str]]
) -> Iterator[str]:
    """Spell a tree out the same way on every Python version, noting the definitions it uses."""
    if isinstance(node, list):
        for child in node:
            yield from _words(child, module, local_names, used)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif isinstance(node, ast.Name) and node.id in local_names:
        yield f"local{local_names[node.id]}"
    elif isinstance(node, ast.Raise):
        yield "raise"
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        used += _homes(node, module)
        if isinstance(node, ast.AnnAssign):  # a field's type brings its methods along
            used += _homes(node.annotation, module)
        yield f"{type(node).__name__}("
        for field, value in ast.iter_fields(node):
            if field not in COSMETIC_FIELDS and value is not None:
                yield from _words(value, module, local_names, used)
        yield ")"


def _homes(node: ast.AST, module: str) -> list[tuple[str, str]]:
    """Where the name in `node` is defined, if that is in a followed package."""
    if isinstance(node, ast.Name):
        name = node.id
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        owner = getattr(sys.modules[module], node.value.id, None)
        if not inspect.ismodule(owner):
            return []
        module, name = owner.__name__, node.attr
    else:
        return []
    if module != "harness" and not module.startswith(FOLLOWED):
        return []
    if name in _definitions(module):
        return [(module, name)]
    value = getattr(sys.modules[module], name, None)
    if callable(value) and getattr(value, "__module__", "").startswith(FOLLOWED):
        return [(value.__module__, value.__qualname__)]
    return []
