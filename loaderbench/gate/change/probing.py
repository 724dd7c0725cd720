"""Putting probes into a syntax tree. `observer.py` has what they need when they run."""

import ast
from collections import defaultdict
from typing import Any

from loaderbench.gate.change.conditions import Operand
from loaderbench.gate.change.units import COMPARISONS, Definition, Unit, docstrings_in, links_of
from loaderbench.gate.observer import BOUND, DEFAULT, FRESH, OPERAND, PROBES


class Probing(ast.NodeTransformer):
    """Collects the probes for one file, and then rewrites its tree. No line changes its number."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._before: dict[ast.AST, list[int]] = defaultdict(list)  # a statement or an expression
        self._inside: dict[ast.AST, list[int]] = defaultdict(list)  # at the start of a body
        self._defaults: dict[ast.AST, dict[str, list[int]]] = defaultdict(dict)
        self._bounds: dict[ast.AST, dict[int, tuple[ast.Compare, int]]] = defaultdict(dict)
        self._deciding: dict[ast.AST, list[tuple[Operand, int]]] = defaultdict(list)

    def at(self, unit: Unit, probe: int) -> None:
        """Have a probe fire when this unit is evaluated, or for a default when that is used."""
        if unit.kind == "default":
            function, name = unit.node
            self._defaults[function].setdefault(name, []).append(probe)
        elif unit.kind in ("function", "block"):
            self.inside(unit.node, probe)
        elif getattr(unit.node, "module", "") == "__future__":  # nothing may come before it
            self.inside(self._tree, probe)
        else:
            self.before(unit.node, probe)

    def at_a_bound(self, chain: ast.Compare, link: int, old: ast.Compare, probe: int) -> None:
        """Have a probe fire when a comparison comes out otherwise than its old version would."""
        self._bounds[chain][link] = old, probe

    def when_it_decides(self, operand: Operand, probe: int) -> None:
        """Have a probe fire when an operand settles its `and` or `or`."""
        self._deciding[operand.node].append((operand, probe))

    def before(self, node: ast.AST, probe: int) -> None:
        self._before[node].append(probe)

    def inside(self, node: ast.AST, probe: int) -> None:
        self._inside[node].append(probe)

    def tree(self) -> ast.Module:
        """Rewrite the tree in place, and return it."""
        return ast.fix_missing_locations(self.visit(self._tree))

    def visit(self, node: Any) -> Any:
        probes, deciding = self._before.get(node, []), self._deciding.get(node, [])
        if bounds := self._bounds.get(node):
            links = [ast.copy_location(one, node) for one in links_of(node)]
            for link, (old, probe) in bounds.items():
                links[link] = _compared_both_ways(links[link], old, probe)  # type: ignore[call-overload]
            node = (
                ast.copy_location(ast.BoolOp(ast.And(), [*links]), node) if links[1:] else links[0]
            )
        self.generic_visit(node)
        opening = [_statement(probe, node) for probe in self._inside.get(node, ())]
        for name, of_a_default in self._defaults.get(node, {}).items():
            opening += _with_a_stand_in(node, name, of_a_default)
        if node in self._defaults:
            node.decorator_list.append(_parsed(f"{DEFAULT}.hidden", node)[0].value)
        if opening:
            start = _start_of_the_body(node)
            node.body[start:start] = opening
        for operand, probe in deciding:
            node = _firing_if_it_decides(node, operand, probe)
        if not probes:
            return node
        if isinstance(node, ast.stmt):
            return [*(_statement(probe, node) for probe in probes), node]
        # Each gives None, so `or` goes on to the expression itself.
        firing = [_expression(probe, node) for probe in probes]
        return ast.copy_location(ast.BoolOp(ast.Or(), [*firing, node]), node)


def _start_of_the_body(node: Any) -> int:
    """Return the place after a body's docstring and its imports from `__future__`."""
    start = docstrings_in(node) if isinstance(node, ast.Module | Definition) else 0
    futures = [one for one in node.body if getattr(one, "module", "") == "__future__"]
    return start + len(futures)


def _statement(probe: int, at: ast.AST) -> ast.stmt:
    return _parsed(f"{PROBES}[{probe}] = {FRESH}", at)[0]


def _expression(probe: int, at: ast.AST) -> ast.expr:
    """Return an expression that fires a probe, and gives None."""
    return _parsed(f"{PROBES}.__setitem__({probe}, {FRESH})", at)[0].value


def _firing_if_it_decides(node: ast.expr, operand: Operand, probe: int) -> ast.expr:
    """Wrap an operand's `node` in a probe. Python asks for its truth no more often than before."""
    firing = _expression(probe, node)
    wrapped: ast.expr
    if operand.is_a_value:
        given = node, ast.Constant(operand.decides_if), ast.Constant(probe)
        wrapped = ast.Call(ast.Name(OPERAND, ast.Load()), [*given], [])
    elif operand.decides_if:
        wrapped = ast.BoolOp(ast.And(), [node, ast.UnaryOp(ast.Not(), firing)])
    else:
        wrapped = ast.BoolOp(ast.Or(), [node, firing])
    return ast.copy_location(wrapped, node)


def _compared_both_ways(new: ast.Compare, old: ast.Compare, probe: int) -> ast.expr:
    """Turn a comparison into a call of `observer.compare`. The old one keeps only its numbers."""
    numbers = [
        getattr(one, "value", None) if isinstance(one, ast.Constant) else None
        for one in (old.left, *old.comparators)
    ]
    given = probe, COMPARISONS[type(new.ops[0])], COMPARISONS[type(old.ops[0])], *numbers
    call = _parsed(f"{BOUND}()", new)[0].value
    call.args = [new.left, *new.comparators, *map(ast.Constant, given)]
    return call


def _with_a_stand_in(function: Definition, name: str, probes: list[int]) -> list[ast.stmt]:
    """Wrap a parameter's default in a stand-in, and return the statements that unwrap it."""
    given = function.args
    if name in (keywords := [one.arg for one in given.kwonlyargs]):
        defaults: Any = given.kw_defaults
        index = keywords.index(name)
    else:
        positional = [one.arg for one in (*given.posonlyargs, *given.args)]
        defaults, index = given.defaults, positional.index(name) - len(positional)
    defaults[index] = ast.Call(ast.Name(DEFAULT, ast.Load()), [defaults[index]], [])
    firing = "; ".join(f"{PROBES}[{probe}] = {FRESH}" for probe in probes)
    return _parsed(f"if {name}.__class__ is {DEFAULT}: {name} = {name}.value; {firing}", function)


def _parsed(text: str, at: ast.AST) -> list[Any]:
    """Parse statements that claim the line of another node, so that errors still name that."""
    statements = ast.parse(text).body
    place = at if hasattr(at, "lineno") else getattr(at, "pattern", statements[0])
    for node in (node for statement in statements for node in ast.walk(statement)):
        ast.copy_location(node, place)
    return statements
