"""A Python file as the parts that can change on their own: each function, and all the rest.

Parts are compared as syntax trees, so comments, docstrings and layout make no difference.
"""

import ast
import builtins
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from loaderbench.gate.suites.parsing import parse

TOP = ""  # the part that runs on import. It holds whatever cannot safely be told apart

Function = ast.FunctionDef | ast.AsyncFunctionDef
COMPILING = {"njit", "jit"}  # decorators under which a tracer never enters a function


class Statement(NamedTuple):
    """A statement that runs, without the statements inside it."""

    text: str  # with the kinds of those around it
    lines: range
    node: ast.AST


@dataclass
class Code:
    """One part of a file. Several functions of one name, such as a property's, make one part."""

    nodes: list[ast.AST] = field(default_factory=list)
    line: int = 1
    compiled: bool = False

    @cached_property
    def text(self) -> str:
        """Its syntax tree as text, by which two versions are compared."""
        return "".join(map(ast.dump, self.nodes))

    @cached_property
    def interface(self) -> list[str | None]:
        """What can be seen of a function without running it: its signature and its docstring."""
        functions = [node for node in self.nodes if isinstance(node, Function)]
        returns = [ast.dump(node.returns) for node in functions if node.returns]
        arguments = [ast.dump(node.args) for node in functions]
        return [*arguments, *returns, *map(ast.get_docstring, functions)]

    @cached_property
    def names(self) -> set[str]:
        """The names that its code uses, in strings too. Listing one in `__all__` is no use."""
        nodes = (inner for node in self.nodes for inner in _body(node) if not _is_all(inner))
        return set[str]().union(*map(names_in, nodes))

    @cached_property
    def imports(self) -> set[str]:
        """The names after `import` in its import statements."""
        return set[str]().union(*map(imported, self.nodes))

    @cached_property
    def modules(self) -> set[str]:
        """The packages that it imports, or imports from."""
        nodes = [inner for node in self.nodes for inner in ast.walk(node)]
        names = {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
        names |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
        return {name.partition(".")[0] for name in names}

    @cached_property
    def reads(self) -> set[str]:
        """The variables and attributes whose value it takes."""
        return set[str]().union(*map(read_by, self.nodes))

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        """The bases and decorators of each class that has any."""
        found = (
            one for node in self.nodes for one in ast.walk(node) if isinstance(one, ast.ClassDef)
        )
        heads = {one.name: [*one.bases, *one.keywords, *one.decorator_list] for one in found}
        return {name: [*map(ast.dump, head)] for name, head in heads.items() if head}

    @cached_property
    def statements(self) -> list[Statement]:
        return [statement for node in self.nodes for statement in _statements(node)]


def _body(node: ast.AST) -> Iterable[ast.AST]:
    return node.body if isinstance(node, ast.Module) else [node]


def _is_all(node: ast.AST) -> bool:
    """Tell whether a statement assigns a plain list to `__all__`."""
    match node:
        case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List() | ast.Tuple()):
            return True
    return False


def drop_docstrings(tree: ast.Module) -> None:
    """Remove every docstring and `pass` from a syntax tree."""

    def says_nothing(node: object) -> bool:
        constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        return constant or isinstance(node, ast.Pass)

    for node in ast.walk(tree):
        for _, block in ast.iter_fields(node):
            if isinstance(block, list):
                block[:] = [each for each in block if not says_nothing(each)]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def identifiers(node: ast.AST) -> set[str]:
    """Return the names of variables, attributes and modules in a syntax tree.

    A name that is imported from a module counts only if it is given another name.
    """
    found = set()
    for each in ast.walk(node):
        match each:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.ImportFrom(module=str(name)):
                found |= words(name)
            case ast.alias(name=name, asname=str()):
                found |= words(name)
            case ast.Import():
                found |= words(" ".join(alias.name for alias in each.names))
    return found


def read_by(node: ast.AST) -> set[str]:
    """Return the variables and attributes whose value a syntax tree takes."""
    found = set()
    for each in ast.walk(node):
        match each:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
                found.add(name)
    return found


def bound_by(statement: ast.AST) -> set[str] | None:
    """Return the names that a statement assigns or imports, or None for any other statement."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            names = {(alias.asname or alias.name).partition(".")[0] for alias in aliases}
            return None if "*" in names else names
    return None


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


def names_in(node: ast.AST) -> set[str]:
    """Return the identifiers in a syntax tree, and the words in its strings."""
    return identifiers(node) | words(" ".join(strings(node)))


def split(content: bytes, docstrings: bool, whole: bool) -> dict[str, Code]:
    """Split a file into its parts, by qualified name. An invalid file has none.

    Docstrings count only with `docstrings`. With `whole`, all of the file is one part.
    """
    if not (tree := parse(content)):
        return {}
    if not docstrings:
        drop_docstrings(tree)
    parts, evaluated = {TOP: Code()}, set[str]()

    def on_definition(function: Function) -> list[ast.expr]:
        """Return what `def` itself evaluates, which could fail or have an effect."""
        arguments = function.args
        found = [
            *function.decorator_list,
            *filter(None, arguments.defaults + arguments.kw_defaults),
        ]
        hints = [each.annotation for each in ast.walk(arguments) if isinstance(each, ast.arg)]
        for hint in filter(None, [*hints, function.returns]):
            if ast.dump(hint) not in evaluated and not identifiers(hint) <= set(dir(builtins)):
                evaluated.add(ast.dump(hint))
                found.append(hint)
        return [each for each in found if not isinstance(each, ast.Constant)]

    def take_out(body: Iterable[ast.stmt], prefix: str) -> Iterator[ast.stmt]:
        """Move a body's functions into `parts`, and yield what remains for the top."""
        for node in body:
            if isinstance(node, ast.ClassDef):
                node.body = list(take_out(node.body, f"{prefix}{node.name}."))
            if not isinstance(node, Function):
                yield node
                continue
            part = parts.setdefault(prefix + node.name, Code(line=node.lineno))
            part.compiled |= bool(_decorators(node) & COMPILING)
            part.nodes.append(node)
            # A new method can override another, and a generator's body may never be entered.
            lazy = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))
            lazy |= isinstance(node, ast.AsyncFunctionDef)
            if (found := on_definition(node)) or prefix or lazy or node.name.startswith("__"):
                # As bytes, so that defining a function does not count as naming it.
                label = ast.Constant(f"{type(node).__name__} {node.name} {lazy}".encode())
                yield ast.Expr(ast.Tuple([label, *found], ast.Load()), lineno=0)

    if not whole:
        tree.body = list(take_out(tree.body, ""))
    parts[TOP].nodes.append(tree)
    return parts


def _decorators(node: Function) -> set[str]:
    """Return the last name of each decorator: "njit" for `@numba.njit(cache=True)`."""
    called = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return {ast.unparse(each).rpartition(".")[2] for each in called}


def _statements(node: ast.AST, around: str = "") -> Iterator[Statement]:
    """Yield the statements that run in a syntax tree, in the order of their lines.

    `around` names the blocks that they lie in, so that a statement differs once it is moved to
    another.
    """
    inner = ast.stmt | ast.ExceptHandler | ast.match_case
    silent = Function | ast.ClassDef | ast.Global | ast.Nonlocal | ast.Try
    runs = isinstance(node, ast.stmt | ast.ExceptHandler) and not isinstance(node, silent)
    is_a_hint = isinstance(node, ast.AnnAssign) and not node.value
    is_a_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if runs and not is_a_hint and not is_a_docstring and (first := getattr(node, "lineno", 0)):
        own = [each for each in ast.iter_child_nodes(node) if not isinstance(each, inner)]
        last = max([first, *(getattr(each, "end_lineno", 0) for each in own)])
        text = around + type(node).__name__ + "".join(map(ast.dump, own))
        yield Statement(text, range(first, last + 1), node)
    for name, block in ast.iter_fields(node):
        for each in block if isinstance(block, list) else ():
            if isinstance(each, inner):
                yield from _statements(each, f"{around}{type(node).__name__}.{name} ")
