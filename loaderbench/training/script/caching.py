"""`run --cache NAME`: the script runs as if `@harness.cached` stood above each definition of NAME.

The decorator is added as the file is compiled. So it holds for every reference to the function,
in every process of the job, and no file is changed.
"""

import ast
import inspect
import runpy
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from loaderbench.loaders.introspection import is_users

Nesting = tuple[str, ...]  # a definition's name, after those of the definitions around it
_DECORATOR = f"__import__({__name__!r}, fromlist=['_']).decorator"
_NEVER_MEANT = {*sys.stdlib_module_names, "torch", "loaderbench"}  # which hold no slow dataset

_names: list[str] = []  # each is NAME or Class.NAME, with `FILE.py:` or `module:` before it or not
_limit: float | None = None


def install(names: Sequence[str], limit: float | None) -> None:
    """Cache the definitions with these names, in all that this process compiles from now on."""
    global _limit
    if not _names:
        get_code = SourceFileLoader.get_code

        def code_with_decorators(loader: Any, module: str) -> Any:
            code = get_code(loader, module)
            if code and _defines_one(code, (), module):
                return compiled(loader.get_data(code.co_filename), code.co_filename, module)
            return code

        SourceFileLoader.get_code = code_with_decorators  # type: ignore[method-assign,assignment]
        # A spawned worker compiles the script through this name.
        vars(runpy)["compile"] = lambda source, file, _: compiled(source, file)
    _names[:], _limit = names, limit


def compiled(source: bytes, file: str, module: str = "__main__") -> CodeType:
    """Compile a file as Python would, but with the decorator on each definition that is named."""
    if not _names:
        return compile(source, file, "exec", dont_inherit=True)
    tree = ast.parse(source, file)
    for definition, path in _definitions(tree, ()):
        if _is_meant(path, isinstance(definition, ast.ClassDef), file, module):
            added = ast.parse(_DECORATOR, mode="eval").body
            for node in ast.walk(added):
                ast.copy_location(node, [*definition.decorator_list, definition][0])
            definition.decorator_list.insert(0, added)
    return compile(tree, file, "exec", dont_inherit=True)


def decorator(definition: Any) -> Any:
    """Cache a definition, unless it is a class of that name that is no dataset."""
    from loaderbench.loaders.cache.declaring import cached

    if isinstance(definition, type) and not hasattr(definition, "__getitem__"):
        return definition
    return cached(definition, limit=_limit)


def never_called(names: Sequence[str], called: Sequence[str]) -> list[str]:
    """List the `names` from the command line that mean none of the functions that were `called`."""
    return [name for name in names if not any(_ends_as(name, one.split(".")) for one in called)]


def _defines_one(code: CodeType, outer: Nesting, module: str) -> bool:
    """Say whether compiled code holds a definition that is named, which saves parsing the rest."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            path, is_class = (*outer, inner.co_name), not inner.co_flags & inspect.CO_OPTIMIZED
            if _is_meant(path, is_class, code.co_filename, module):
                return True
            if _defines_one(inner, path, module):
                return True
    return False


def _definitions(
    node: ast.AST, outer: Nesting
) -> Iterator[tuple[ast.FunctionDef | ast.ClassDef, Nesting]]:
    """Yield each function and class below a node, with its path."""
    for child in ast.iter_child_nodes(node):
        path = outer
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            path = (*outer, child.name)
            yield child, path
        yield from _definitions(child, path)


def _is_meant(path: Nesting, is_class: bool, file: str, module: str) -> bool:
    """Say whether a name from the command line means this definition.

    A bare name such as `load` occurs in many packages, so of their functions it means none.
    """
    for name in _names:
        if name.endswith(path[-1]) and _ends_as(name, path):
            place, _, dotted = name.rpartition(":")
            if place:
                is_here = Path(file).match(place) if place.endswith(".py") else module == place
            else:
                in_a_package = module.partition(".")[0] not in _NEVER_MEANT
                is_here = is_users(file) or (in_a_package and (is_class or "." in dotted))
            if is_here:
                return True
    return False


def _ends_as(name: str, path: Sequence[str]) -> bool:
    words = name.rpartition(":")[2].split(".")
    return list(path[-len(words) :]) == words
