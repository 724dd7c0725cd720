"""Edits to the logic of a condition: an operand that is added or dropped, and `and` for `or`.

Running such a line shows nothing, unless the edited operand decides the outcome. An operand of
`and` does that by being false, and one of `or` by being true. What a function returns or assigns
may be a condition too.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loaderbench.gate.change.plan import BASE, HEAD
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


def edited_operands(old: Function, new: Function) -> Iterator[dict[int, Operand]]:
    """Yield each edit to the logic of a function's conditions, as its operand on each side."""
    before, after = list(_conditions(old)), list(_conditions(new))
    gone, added = _only_in(before, after), _only_in(after, before)
    yield from ({HEAD: one} for one in _extra_operands(added, gone, before))
    yield from ({BASE: one} for one in _extra_operands(gone, added, after))
    yield from ({BASE: was, HEAD: now} for was, now in _swapped_connectives(gone, added))


def _extra_operands(
    edited: list[_Condition], replaced: list[_Condition], others: list[_Condition]
) -> Iterator[Operand]:
    """Yield the operands by which the `edited` conditions extend the `replaced` ones.

    `others` are all conditions of the version that has the replaced ones. An operand that stands
    in any of those has only moved.
    """
    tests = (one for one in others if one.joins or not one.is_a_value)
    known = {text for one in tests for text in _texts(one.leaves)}
    shorter = [set(_texts(one.leaves)) for one in replaced]
    for condition in edited:
        leaves = dict(zip(_texts(condition.leaves), condition.leaves, strict=True))
        if extended := [texts for texts in shorter if texts < leaves.keys()]:
            kept = known.union(*extended)
            yield from (one for text, one in leaves.items() if text not in kept)


def _swapped_connectives(
    gone: list[_Condition], added: list[_Condition]
) -> Iterator[tuple[Operand, Operand]]:
    """Yield the last operand in both versions, wherever `and` and `or` have changed places.

    If either decides, the two versions differ: all operands before it have had the other value.
    """
    earlier = {(_texts(join), join[-1].decides_if): join[-1] for one in gone for join in one.joins}
    for join in (join for one in added for join in one.joins):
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


def _only_in(own: list[_Condition], others: list[_Condition]) -> list[_Condition]:
    """Return the conditions that a function has more often than its other version."""
    more = Counter(_texts(own)) - Counter(_texts(others))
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
