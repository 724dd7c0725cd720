"""A Python file as the units that can run or not on their own.

A unit is a statement without those inside it, a branch within an expression, or a default value.
Units are compared as syntax trees, so comments and layout make no difference.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, Literal

from loaderbench.gate.suites.parsing import parse

Definition = ast.FunctionDef | ast.AsyncFunctionDef
Load = ast.Name | ast.Attribute
# A function under a decorator with one of these in its name is compiled, and can hold no probe.
_COMPILING = "jit", "vectorize", "cfunc", "stencil"
COMPARISONS = {
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_NOT_EVALUATED = "annotation", "returns", "type_comment", "type_params", "ctx"
_BLOCKS = ast.stmt, ast.ExceptHandler, ast.match_case


@dataclass(frozen=True, eq=False)
class Unit:
    """One piece of code that is evaluated as a whole, or not at all."""

    # A "block" is a handler or a case, which has run if its body has. A "branch" is an expression.
    kind: Literal["statement", "block", "branch", "function", "default"]
    context: str  # the blocks and branches that it lies in
    text: str
    node: Any  # for a default, the function and the name of the parameter
    statement: Any  # that it is part of
    line: int
    owner: str = ""  # the class whose body it is in, outside any function


@dataclass
class Function:
    """A function with all that is nested in it. Several of one name, as a property has, are one."""

    name: str  # qualified
    nodes: list[Definition] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)

    @property
    def lines(self) -> tuple[int, int]:
        """Its first line, with its decorators, and its last."""
        first = min(one.lineno for node in self.nodes for one in (node, *node.decorator_list))
        return first, max(node.end_lineno or first for node in self.nodes)

    @cached_property
    def text(self) -> str:
        """All of it but its own docstring and annotations, by which two versions are compared."""
        bodies = (one for node in self.nodes for one in node.body[docstrings_in(node) :])
        return "".join([*(unit.context + unit.text for unit in self.units), *map(ast.dump, bodies)])

    @cached_property
    def is_compiled(self) -> bool:
        decorators = (one for node in self.nodes for one in node.decorator_list)
        names = (ast.unparse(getattr(one, "func", one)) for one in decorators)
        return any(word in name for name in names for word in _COMPILING)

    @cached_property
    def loads(self) -> dict[str, list[Load]]:
        """The places in its body that read each global name or attribute."""
        inner = [one for node in self.nodes for one in ast.walk(node)]
        own = {one.arg for one in inner if isinstance(one, ast.arg)}
        own |= {one.id for one in inner if isinstance(one, ast.Name) and type(one.ctx) is ast.Store}
        own -= {name for one in inner if isinstance(one, ast.Global) for name in one.names}
        found: dict[str, list[Load]] = {}
        for load in loads_in(*(statement for node in self.nodes for statement in node.body)):
            if getattr(load, "id", "") not in own:
                found.setdefault(name_of(load), []).append(load)
        return found


class Module:
    """A parsed file: its functions by their qualified names, and the units that run on import."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.functions: dict[str, Function] = {}
        self.top: list[Unit] = []
        self._add(tree, "", "")

    @classmethod
    def of(cls, content: bytes | None) -> "Module | None":
        """Parse a file. One that is absent is empty, and one that is no valid Python gives None."""
        tree = parse(content or b"")
        return cls(tree) if tree else None

    @cached_property
    def outline(self) -> str:
        """All that importing the file does. Of a function's body, that has only the docstring."""
        nodes = [node for function in self.functions.values() for node in function.nodes]
        bodies = [node.body for node in nodes]
        headers = [unit.text for one in self.functions.values() for unit in one.units[:1]]
        for node in nodes:
            node.body = node.body[: docstrings_in(node)]
        try:
            return ast.dump(self.tree) + "".join(headers)
        finally:
            for node, body in zip(nodes, bodies, strict=True):
                node.body = body

    @cached_property
    def imports(self) -> list[tuple[str, ast.alias]]:
        """Each name that it imports anywhere, after the module that it is from.

        That is "." for `from . import x`, and "" for `import x`.
        """
        nodes = (one for one in ast.walk(self.tree) if isinstance(one, ast.Import | ast.ImportFrom))
        return [
            ((getattr(node, "module", "") or "." * isinstance(node, ast.ImportFrom)), alias)
            for node in nodes
            for alias in node.names
        ]

    def _add(self, node: ast.AST, context: str, owner: str) -> None:
        """Add the statements in a node's blocks, which run on import."""
        header = _text(node, []) if isinstance(node, _BLOCKS) else ""
        is_a_class = isinstance(node, ast.ClassDef)
        for name, inner in _blocks_of(node):
            inside = f"{context}{owner}." if is_a_class else f"{context}{header}.{name} "
            if _is_an_overload(inner):
                continue
            if isinstance(inner, Definition):
                qualified = f"{owner}.{inner.name}".lstrip(".")
                function = self.functions.setdefault(qualified, Function(qualified))
                function.nodes.append(inner)
                function.units += _units(inner, inside)
                continue
            self.top += _own_units(inner, inside, owner)
            is_inner_a_class = isinstance(inner, ast.ClassDef)
            self._add(
                inner, inside, f"{owner}.{inner.name}".lstrip(".") if is_inner_a_class else owner
            )


def docstrings_in(node: Any) -> int:
    """Return 1 if a module, class or function has a docstring, and else 0."""
    return int(ast.get_docstring(node, clean=False) is not None)


def name_of(load: Load) -> str:
    return load.id if isinstance(load, ast.Name) else load.attr


def loads_in(*nodes: ast.AST) -> Iterator[Load]:
    """Yield each name and attribute that this code reads when it runs."""
    for node in nodes:
        if isinstance(node, Load) and isinstance(node.ctx, ast.Load):
            yield node
        for name, held in ast.iter_fields(node):
            if name not in (*_NOT_EVALUATED, "pattern"):
                inner = held if isinstance(held, list) else [held]
                yield from loads_in(*(one for one in inner if isinstance(one, ast.AST)))


def edits(old: list[Unit], new: list[Unit]) -> tuple[list[Unit], dict[Unit, Unit | None]]:
    """Return the units that are gone, and those that are new or changed. A moved one is both.

    A unit that was changed in its place comes with its old version, which is then not gone.
    """
    before, after = ([(unit.context, unit.text) for unit in side] for side in (old, new))
    gone, added = list[Unit](), dict[Unit, Unit | None]()
    for kind, *ends in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        were, are = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        if kind == "equal":
            continue
        if [one.context for one in were] == [one.context for one in are]:
            added.update(zip(are, were, strict=True))
        else:
            gone += were
            added.update(dict.fromkeys(are))
    return gone, added


def links_of(chain: ast.Compare) -> list[ast.Compare]:
    """Split `a < b < c` into its comparisons. There are none if that would evaluate `b` twice."""
    operands = chain.left, *chain.comparators
    if not all(isinstance(one, ast.Name | ast.Constant) for one in operands[1:-1]):
        return []
    links = zip(operands, chain.ops, chain.comparators, strict=False)
    return [ast.Compare(left, [operator], [right]) for left, operator, right in links]


def _has_moved(old: ast.Compare, new: ast.Compare) -> bool:
    """Tell whether two comparisons differ only in their operators, or in literal numbers."""
    pairs = (old.left, new.left), (old.comparators[0], new.comparators[0])
    unlike = [one for pair in pairs if ast.dump(pair[0]) != ast.dump(pair[1]) for one in pair]
    operators = {type(old.ops[0]), type(new.ops[0])}
    are_numbers = all(type(getattr(one, "value", "")) in (int, float) for one in unlike)
    return operators <= COMPARISONS.keys() and are_numbers and bool(unlike or len(operators) == 2)


def moved_bounds(old: Any, new: Any) -> Iterator[tuple[ast.Compare, int, ast.Compare]]:
    """Yield each comparison whose bound has moved, with the link that did and its old version."""
    if type(old) is not type(new) or not isinstance(new, ast.AST):
        return
    if isinstance(new, ast.Compare):
        for link, (was, now) in enumerate(zip(links_of(old), links_of(new), strict=False)):
            if _has_moved(was, now):
                yield new, link, was
    for name, held in ast.iter_fields(new):
        were, are = (one if isinstance(one, list) else [one] for one in (getattr(old, name), held))
        for was, now in zip(were, are, strict=False):
            if name not in _NOT_EVALUATED and not isinstance(now, _BLOCKS):
                yield from moved_bounds(was, now)


def _blocks_of(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield each statement, handler and case directly inside a node, after its field's name."""
    for name, held in ast.iter_fields(node):
        for inner in held if isinstance(held, list) else ():
            if isinstance(inner, _BLOCKS):
                yield name, inner


def _units(node: Any, context: str) -> Iterator[Unit]:
    """Yield the units of a statement in a function, with those of all that is inside it."""
    yield from _own_units(node, context)
    for name, inner in _blocks_of(node):
        is_a_function = isinstance(node, Definition)
        yield from _units(
            inner, context if is_a_function else f"{context}{type(node).__name__}.{name} "
        )


def _own_units(node: Any, context: str, owner: str = "") -> Iterator[Unit]:
    """Yield the units of one statement, without those of the statements inside it."""
    if _does_nothing(node):
        return
    if isinstance(node, Definition):
        yield from _of_a_definition(node, context)
    elif isinstance(node, ast.Import | ast.ImportFrom):
        source = f"{getattr(node, 'level', '')}{getattr(node, 'module', '')}"
        for alias in node.names:
            yield Unit(
                "statement", context, source + ast.dump(alias), node, alias, node.lineno, owner
            )
    else:
        branches: list[tuple[str, ast.expr]] = []
        kind: Any = "statement" if isinstance(node, ast.stmt) else "block"
        line = getattr(node, "pattern", node).lineno
        yield Unit(kind, context, _text(node, branches), node, node, line, owner)
        for name, branch in branches:  # a branch adds those within it as it is read
            inner: list[tuple[str, ast.expr]] = []
            text = _text(branch, inner)
            branches += [(f"{name} {label}", one) for label, one in inner]
            yield Unit("branch", context + name, text, branch, node, branch.lineno, owner)


def _does_nothing(node: Any) -> bool:
    is_a_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_a_hint = isinstance(node, ast.AnnAssign) and not node.value
    is_a_try = type(node).__name__ in ("Try", "TryStar")
    return (
        is_a_constant
        or is_a_hint
        or is_a_try
        or isinstance(node, ast.Pass | ast.Global | ast.Nonlocal)
    )


def _is_an_overload(node: ast.AST) -> bool:
    """Tell whether a statement is a stub under `typing.overload`, which is only an annotation."""
    if not isinstance(node, Definition) or not all(map(_does_nothing, node.body)):
        return False
    return any(isinstance(one, Load) and name_of(one) == "overload" for one in node.decorator_list)


def _of_a_definition(node: Definition, context: str) -> Iterator[Unit]:
    """Yield the unit for how a function is called, and one for each default value."""
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [
        *zip(positional[len(positional) - len(given.defaults) :], given.defaults, strict=True),
        *zip(given.kwonlyargs, given.kw_defaults, strict=True),
    ]
    groups = given.posonlyargs, given.args, [given.vararg], given.kwonlyargs, [given.kwarg]
    names = [[one.arg for one in group if one] for group in groups]
    is_a_generator = any(isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(node))
    header = type(node).__name__, node.name, names, is_a_generator
    text = repr([header, *map(ast.dump, node.decorator_list)])
    yield Unit("function", context, text, node, node, node.lineno)
    for parameter, default in defaults:
        if default:
            text, place = f"{parameter.arg}={ast.dump(default)}", (node, parameter.arg)
            yield Unit("default", f"{context}default ", text, place, default, default.lineno)


def _text(node: Any, branches: list[tuple[str, ast.expr]]) -> str:
    """Write a node as text, without its blocks. Its branches are added to the list instead."""
    if isinstance(node, list):
        return (
            f"[{', '.join(_text(one, branches) for one in node if not isinstance(one, _BLOCKS))}]"
        )
    if not isinstance(node, ast.AST):
        return repr(node)
    parts = []
    for name, held in ast.iter_fields(node):
        if name in _NOT_EVALUATED:
            continue
        always, sometimes = _split(node, name, held)
        branches += [(f"{type(node).__name__}.{name}", one) for one in sometimes]
        parts.append(f"{_text(always, branches)}+{len(sometimes)}")
    return f"{type(node).__name__}({', '.join(parts)})"


def _split(node: ast.AST, name: str, held: Any) -> tuple[Any, list[ast.expr]]:
    """Split a node's field into what is evaluated whenever the node is, and what only may be."""
    match node, name:
        case (ast.BoolOp(), "values") | (ast.Compare(), "comparators"):
            return held[:1], held[1:]
        case (ast.IfExp(), "body" | "orelse") | (ast.Lambda(), "body"):
            return None, [held]
        case (ast.Assert(), "msg") | (ast.match_case(), "guard") if held:
            return None, [held]
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp(), _:
            if name != "generators":
                return None, [held]
            later = [
                one for at, loop in enumerate(held) for one in [loop.iter, *loop.ifs][not at :]
            ]
            return [held[0].iter, *(loop.target for loop in held)], later
    return held, []
