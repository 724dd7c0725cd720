"""A Python file as the parts that can change on their own: each function, and all the rest.

Parts are compared as syntax trees, so comments, docstrings and layout make no difference.
"""

import ast
import builtins
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

TOP = ""  # the part that runs on import. It holds whatever cannot safely be told apart

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Under these, a function's body matters only once it is called.
COMPILING = {"njit", "jit"}  # a tracer never enters these
PLAIN = COMPILING | {
    *("staticmethod", "classmethod", "abstractmethod", "property", "setter", "cached_property"),
    *("cache", "lru_cache", "contextmanager", "dataclass", "override", "no_grad"),
}
# A library that uses one of these can depend on code that never runs, or on docstrings.
READS_CODE = {
    *("signature", "getfullargspec", "getsource", "get_type_hints", "eval", "exec"),
    *("__code__", "__defaults__", "__kwdefaults__", "__annotations__", "jitclass", "script"),
}
READS_DOCSTRINGS = {"__doc__", "getdoc"}


@dataclass
class Part:
    text: str = ""
    names: set[str] = field(default_factory=set)  # that its code uses, in strings too
    statements: list[tuple[str, range]] = field(default_factory=list)  # each with its own lines
    line: int = 1
    free: bool = False  # not a method
    compiled: bool = False

    def add(self, node: ast.AST) -> None:
        self.text += ast.dump(node)
        self.names |= names_in(node)
        self.statements += _statements(node)


def parse(content: bytes) -> ast.Module | None:
    """None if Python would refuse it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(content, "", "exec", dont_inherit=True)
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):
        return None


def drop_docstrings(tree: ast.Module) -> None:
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
    """The variables and attributes that it reads, and what it imports under another name."""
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


def strings(node: ast.AST) -> set[str]:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def imported(node: ast.AST) -> set[str]:
    return {each.name for each in ast.walk(node) if isinstance(each, ast.alias)}


def modules(node: ast.AST) -> set[str]:
    found = (each.module for each in ast.walk(node) if isinstance(each, ast.ImportFrom))
    return words(" ".join(filter(None, found)))


def names_in(node: ast.AST) -> set[str]:
    return identifiers(node) | words(" ".join(strings(node)))


def split(tree: ast.Module, whole: bool) -> dict[str, Part]:
    """The parts by qualified name. It uses the tree up. If `whole`, there is only the top."""
    parts, evaluated = {TOP: Part()}, set[str]()

    def on_definition(function: Function) -> list[ast.expr]:
        """What `def` itself evaluates and could fail on, or could have an effect."""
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
        for node in body:
            if isinstance(node, ast.ClassDef) and _decorators(node) <= PLAIN:
                node.body = list(take_out(node.body, f"{prefix}{node.name}."))
            if not (isinstance(node, Function) and _decorators(node) <= PLAIN):
                yield node
                continue
            part = parts.setdefault(prefix + node.name, Part(line=node.lineno, free=not prefix))
            part.compiled |= bool(_decorators(node) & COMPILING)
            part.add(node)
            # A new method can override another, and a generator's body may never be entered.
            lazy = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))
            if (found := on_definition(node)) or prefix or lazy or node.name.startswith("__"):
                # As bytes, so that defining a function does not count as naming it.
                label = ast.Constant(f"{type(node).__name__} {node.name} {lazy}".encode())
                yield ast.Expr(ast.Tuple([label, *found], ast.Load()), lineno=0)

    if not whole:
        tree.body = list(take_out(tree.body, ""))
    parts[TOP].add(tree)
    return parts


def _decorators(node: Function | ast.ClassDef) -> set[str]:
    called = (each.func if isinstance(each, ast.Call) else each for each in node.decorator_list)
    return {ast.unparse(each).rpartition(".")[2] for each in called}


def _statements(top: ast.AST) -> Iterator[tuple[str, range]]:
    """Those that run, each without the statements inside it."""
    silent = Function | ast.ClassDef | ast.Global | ast.Nonlocal | ast.Try
    for node in ast.walk(top):
        if not isinstance(node, ast.stmt) or isinstance(node, silent) or not node.lineno:
            continue
        if isinstance(node, ast.AnnAssign) and not node.value:
            continue
        inner = ast.stmt | ast.ExceptHandler | ast.match_case
        own = [each for each in ast.iter_child_nodes(node) if not isinstance(each, inner)]
        last = max([node.lineno, *(getattr(each, "end_lineno", 0) for each in own)])
        yield type(node).__name__ + "".join(map(ast.dump, own)), range(node.lineno, last + 1)
