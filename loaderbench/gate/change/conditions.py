"""Edits to the logic of a condition: an operand that is added or dropped, and `and` for `or`.

Running such a line shows nothing, unless the edited operand decides the outcome. An operand of
`and` does that by being false, and one of `or` by being true. What a function returns or assigns
may be a condition too.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loaderbench.gate.change.units import Function


class Operand(NamedTuple):
    """A part of a condition."""

    node: ast.expr
    decides_if: bool  # the truth value with which it settles its `and` or `or`
    is_a_value: bool  # so more of it may be used than its truth

    def __str__(self) -> str:
        return f"{ast.unparse(self.node)} is {'true' if self.decides_if else 'false'}"


class _Condition(NamedTuple):
    node: ast.expr
    is_a_value: bool = False

    @property
    def joins(self) -> list[list[Operand]]:
        """The operands of each of its `and` and `or`."""
        return [
            [Operand(one, isinstance(join.op, ast.Or), self.is_a_value) for one in join.values]
            for join in _joins_in(self.node)
        ]

    @property
    def leaves(self) -> list[Operand]:
        """The operands that hold no further `and` or `or`. A plain condition is its own."""
        leaves = [one for join in self.joins for one in join if not any(_joins_in(one.node))]
        return leaves or [Operand(self.node, True, self.is_a_value)]


def extra_operands(function: Function, other: Function) -> Iterator[Operand]:
    """Yield the operands by which a function's conditions extend those of its other version."""
    tests = (one for one in _conditions(other) if one.joins or not one.is_a_value)
    known = {text for one in tests for text in _texts(one.leaves)}
    shorter = [set(_texts(one.leaves)) for one in _only_in(other, function)]
    for condition in _only_in(function, other):
        leaves = dict(zip(_texts(condition.leaves), condition.leaves, strict=True))
        if extended := [texts for texts in shorter if texts < leaves.keys()]:
            kept = known.union(*extended)
            yield from (one for text, one in leaves.items() if text not in kept)


def swapped_connectives(old: Function, new: Function) -> Iterator[tuple[Operand, Operand]]:
    """Yield the last operand in both versions, wherever `and` and `or` have changed places.

    If either decides, the two versions differ: all operands before it have had the other value.
    """
    earlier = {
        (_texts(join), join[-1].decides_if): join[-1]
        for one in _only_in(old, new)
        for join in one.joins
    }
    for join in (join for one in _only_in(new, old) for join in one.joins):
        if was := earlier.get((_texts(join), not join[-1].decides_if)):
            yield was, join[-1]


def _conditions(function: Function) -> Iterator[_Condition]:
    for node in (one for definition in function.nodes for one in ast.walk(definition)):
        if isinstance(node, ast.If | ast.While | ast.IfExp | ast.Assert):
            yield _Condition(node.test)
        elif isinstance(node, ast.comprehension):
            yield from map(_Condition, node.ifs)
        elif isinstance(node, ast.match_case) and node.guard:
            yield _Condition(node.guard)
        elif isinstance(node, ast.Return | ast.Assign | ast.AnnAssign) and node.value:
            yield _Condition(node.value, is_a_value=True)


def _only_in(function: Function, other: Function) -> list[_Condition]:
    """Return the conditions that a function has more often than its other version."""
    own = list(_conditions(function))
    more = Counter(_texts(own)) - Counter(_texts(_conditions(other)))
    return [one for one, text in zip(own, _texts(own), strict=True) if more[text]]


def _joins_in(node: ast.expr) -> Iterator[ast.BoolOp]:
    """Yield each `and` and `or` that a condition is made of."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield from _joins_in(node.operand)
    elif isinstance(node, ast.BoolOp):
        yield node
        for value in node.values:
            yield from _joins_in(value)


def _texts(parts: Iterable[Operand | _Condition]) -> tuple[str, ...]:
    return tuple(ast.dump(one.node) for one in parts)
