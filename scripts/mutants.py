"""One-line bugs, made by rule in any Python package.

Messages, logging, annotations, docstrings and imports are left alone: no result depends on them.
"""

import ast
import copy
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

KINDS = (
    "operator",
    "constant",
    "bound",
    "swapped arguments",
    "dropped argument",
    "dropped statement",
)
_OPERATORS: dict[Any, Any] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.FloorDiv: ast.Mult, ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult},
    **{ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is},
    **{ast.In: ast.NotIn, ast.NotIn: ast.In},
}
_BOUNDS: dict[Any, Any] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_DROPPED = ast.Assign, ast.AugAssign, ast.Expr, ast.Raise, ast.Assert, ast.Continue, ast.Delete


@dataclass(frozen=True)
class Mutant:
    """A file with one bug in it."""

    file: str  # from the top of the repository
    line: int
    column: int
    kind: str
    number: int  # among those of its kind at this place
    owner: str  # the class or function at the top of its file
    content: bytes = field(repr=False)  # of the whole file

    @property
    def name(self) -> str:
        return f"{self.file}:{self.line}:{self.column} {self.kind} {self.number}"


def sample(
    top: Path, package: str, count: int, seed: int, lines: Collection[tuple[str, int]] | None = None
) -> list[Mutant]:
    """Draw a seeded sample of a package's bugs, taking each kind in turn.

    With `lines`, they are only in those lines, each named with its file.
    """
    files = sorted({top / file for file, _ in lines} if lines else (top / package).rglob("*.py"))
    every = [one for file in files for one in _of_file(top, file)]
    every = [one for one in every if not lines or (one.file, one.line) in lines]
    random.Random(seed).shuffle(every)
    in_turn = zip_longest(*([one for one in every if one.kind == kind] for kind in KINDS))
    return [*filter(None, chain.from_iterable(in_turn))][:count]


def _of_file(top: Path, file: Path) -> Iterator[Mutant]:
    """Yield every bug that the rules can make in a file."""
    content, seen = file.read_bytes(), list[tuple[int, int, str]]()
    starts = [0]
    for line in content.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    for owner in ast.parse(content).body:
        for node in _nodes(owner):
            for kind, changed in _changes(node):
                text = ast.unparse(changed)
                text = f"({text})" if isinstance(node, ast.expr) else text
                start = starts[node.lineno - 1] + node.col_offset
                end = starts[node.end_lineno - 1] + node.end_col_offset
                seen.append(place := (node.lineno, node.col_offset, kind))
                yield Mutant(
                    file.relative_to(top).as_posix(),
                    *place,
                    number=seen.count(place),
                    owner=getattr(owner, "name", ""),
                    content=content[:start] + text.encode() + content[end:],
                )


def _nodes(node: Any) -> Iterator[Any]:
    """Yield the expressions and statements of a syntax tree on which a result may depend."""
    is_a_warning = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("warn")
    if isinstance(node, ast.JoinedStr) or _is_logging(node) or is_a_warning:
        return
    if isinstance(node, ast.Expr) and (
        isinstance(node.value, ast.Constant) or _is_logging(node.value)
    ):
        return
    if isinstance(node, ast.expr | ast.stmt):
        yield node
    for name, held in ast.iter_fields(node):
        if name not in ("annotation", "returns", "exc", "msg"):
            for child in held if isinstance(held, list) else [held]:
                yield from _nodes(child) if isinstance(child, ast.AST) else ()


def _is_logging(node: Any) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).startswith(("logg", "print"))


def _changes(node: Any) -> Iterator[tuple[str, ast.AST]]:
    """Yield each wrong version of one node, after the kind of its bug."""

    def changed(**fields: Any) -> ast.AST:
        twin = copy.copy(node)
        vars(twin).update(fields)
        return twin

    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in _OPERATORS:
            yield "operator", changed(op=_OPERATORS[type(op)]())
        case ast.UnaryOp():
            yield "operator", node.operand
        case ast.Compare():
            for index, kind in enumerate(map(type, node.ops)):
                other = (_BOUNDS | _OPERATORS)[kind]()
                ops = [*node.ops[:index], other, *node.ops[index + 1 :]]
                yield "bound" if kind in _BOUNDS else "operator", changed(ops=ops)
        case ast.Constant(value=bool()):
            yield "constant", ast.Constant(not node.value)
        case ast.Constant(value=int(number) | float(number)):
            yield "constant", ast.Constant(number + 1)
        case ast.Call():
            if len(node.args) > 1 and ast.dump(node.args[0]) != ast.dump(node.args[1]):
                yield "swapped arguments", changed(args=[*node.args[1::-1], *node.args[2:]])
            if len(node.args) > 1:
                yield "dropped argument", changed(args=node.args[:-1])
            for dropped in node.keywords:
                others = [one for one in node.keywords if one is not dropped]
                yield "dropped argument", changed(keywords=others)
    if isinstance(node, _DROPPED):
        yield "dropped statement", ast.Pass()
