"""Whether a change adds or edits a test, and a base that has the head's tests."""

import ast
import shutil
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from loaderbench.cases import Case
from loaderbench.gate.change import Change, source
from loaderbench.gate.sides import Side
from loaderbench.gate.suites.parsing import parse
from loaderbench.git import place_in

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def copy_files(files: Collection[str], head: Side, base: Side) -> None:
    """Make these files of the base what they are on the head."""
    for file in files:
        if (base.folder / file).is_symlink() or (base.folder / file).is_file():
            (place_in(base.folder, Path(file).parent / "_").parent / Path(file).name).unlink()
    for file in files:
        if (head.folder / file).is_symlink() or (head.folder / file).is_file():
            shutil.copy(
                head.folder / file, place_in(base.folder, Path(file)), follow_symlinks=False
            )


def is_edited(change: Change, test: Case, with_helpers: bool = False) -> bool:
    """Tell whether a test's function is new or has changed, or else what it names in its file."""
    old, new = (side.files.get(test.module) for side in (change.base, change.head))
    if old == new or not (old and new):
        return old != new
    path = tuple(test.benchmark.partition("::")[2].partition("[")[0].split("::"))
    return _text_of(old, path, with_helpers) != _text_of(new, path, with_helpers)


@lru_cache(8)
def _tree_of(content: bytes) -> ast.Module:
    tree = parse(content) or ast.Module([], [])
    source.drop_docstrings(tree)
    return tree


@lru_cache(64)
def _text_of(content: bytes, path: tuple[str, ...], with_helpers: bool) -> frozenset[str]:
    """Return the code of a test in a file, given the names of its classes and its function."""
    tree, name = _tree_of(content), path[-1]
    scope: list[Any] = tree.body
    for part in path:
        scope = [one for one in scope if getattr(one, "name", "") == part]
        scope = scope if part == name else [inner for one in scope for inner in one.body]
    # A method that its class does not have is inherited.
    found = scope or [one for one in ast.walk(tree) if getattr(one, "name", "") == name]
    found = [one for one in found if isinstance(one, _FUNCTIONS)]
    seen = set[str]()
    while with_helpers and (names := {path[0], *_names_in(*found)} - seen):
        seen |= names
        for statement in (one for one in tree.body if names & _bound_by(one)):
            found += _without_other_tests(statement, name)
    return frozenset(map(ast.dump, found))


def _names_in(*nodes: ast.AST) -> set[str]:
    """Return the names that this code uses. Those of its parameters may be fixtures."""
    inner = (one for node in nodes for one in ast.walk(node))
    return {one.id if isinstance(one, ast.Name) else getattr(one, "arg", "") for one in inner}


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
        return {statement.name}
    names = (one for one in ast.walk(statement) if isinstance(one, ast.Name))
    return {one.id for one in names if isinstance(one.ctx, ast.Store)}


def _without_other_tests(statement: ast.stmt, name: str) -> Iterator[ast.AST]:
    """Yield a statement, or the parts of a class that are no other test than this one."""
    if not isinstance(statement, ast.ClassDef):
        yield statement
        return
    yield from (*statement.decorator_list, *statement.bases)
    for member in statement.body:
        if not (
            isinstance(member, _FUNCTIONS) and member.name[:4] == "test" and member.name != name
        ):
            yield member
