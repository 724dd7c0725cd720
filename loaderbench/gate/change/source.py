"""The words by which a Python file may name another file or a package."""

import ast
import re


def drop_docstrings(tree: ast.Module) -> None:
    """Remove every docstring from a syntax tree."""

    def is_a_docstring(node: object) -> bool:
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

    for node in ast.walk(tree):
        for _, block in ast.iter_fields(node):
            if isinstance(block, list):
                block[:] = [each for each in block if not is_a_docstring(each)]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def strings(node: ast.AST) -> set[str]:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def imported(node: ast.AST) -> set[str]:
    """Return the names after `import` in a syntax tree."""
    return {each.name for each in ast.walk(node) if isinstance(each, ast.alias)}


def modules(node: ast.AST) -> set[str]:
    """Return the words of the modules after `from` in a syntax tree."""
    found = (each.module for each in ast.walk(node) if isinstance(each, ast.ImportFrom))
    return words(" ".join(filter(None, found)))


def packages(tree: ast.Module) -> set[str]:
    """Return the packages that a syntax tree imports, or imports from."""
    nodes = list(ast.walk(tree))
    names = {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
    names |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    return {name.partition(".")[0] for name in names}
