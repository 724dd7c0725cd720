"""Rewriting a benchmark's syntax tree, so that the recorder sees each operation in it.

`f(x, k=1)` becomes

    __calls__.after(SITE, __calls__.before(SITE, f, x, k=1)(*__calls__.args, **__calls__.kwargs))

The call is still made from the benchmark's frame, so `super()`, `locals()` and the `stacklevel` of
a warning work as before. An operator becomes a call of its function in the module `operator`.
"""

import ast
import marshal
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import decode_source
from itertools import accumulate
from pathlib import Path
from types import CodeType
from typing import Any

from loaderbench.folders import digest, write_atomically
from loaderbench.gate.observer import CALLS, Calls

LONGEST_TEXT = 60  # characters of a call in the answer, so that its sentence stays readable
LONGEST_UNPARSED = 200  # bytes. A sum of n terms has n sites, each of which holds the earlier ones
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul"},
    **{ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.In: "is_in", ast.NotIn: "is_not_in"},
}
_LEFT_ALONE = "annotation", "returns", "pattern", "type_params"  # fields that are no operations


@dataclass(frozen=True)
class Site:
    """A place in a benchmark at which it may call the library."""

    text: str
    where: str  # its file and line
    kind: str  # "call", "operator", "attribute", "loop" or "value"
    name: str = ""  # of the function or attribute


def rewritten(
    source: bytes, file: str, sites: dict[str, Site], sees_lookups: bool = True
) -> ast.Module:
    """Return a file's rewritten tree, and add its sites to `sites`.

    A site's key names its function and its number there, so that edits elsewhere leave it alone.
    """
    tree = _Rewriter(file, source, sites, sees_lookups).visit(ast.parse(source, file))
    return ast.fix_missing_locations(tree)


@dataclass
class Compiler:
    """Compiles the callers' files in their rewritten form, and gathers their sites.

    `name_of` names a file that is a caller's. The results are kept in `folder`, since many of a
    run's processes import the same files.
    """

    name_of: Callable[[str], str]
    folder: Path
    sees_lookups: bool = True  # of methods. That costs two more calls for each call of one
    sites: dict[str, Site] = field(default_factory=dict)

    def __call__(self, path: str, shown: str) -> CodeType | None:
        """Return the code of the file at `path`, which tracebacks are to call `shown`."""
        if not (name := self.name_of(path)):
            return None
        source = Path(path).read_bytes()
        kept = self.folder / f"{digest(shown, name, source, self.sees_lookups)}.compiled"
        if kept.exists():
            code, sites = pickle.loads(kept.read_bytes())
        else:
            tree = rewritten(source, name, sites := {}, self.sees_lookups)
            code = marshal.dumps(compile(tree, shown, "exec", dont_inherit=True))
            write_atomically(kept, pickle.dumps((code, sites)))
        self.sites |= sites
        return marshal.loads(code)


def _ours(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(CALLS, ast.Load()), name, ast.Load())


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, file: str, source: bytes, sites: dict[str, Site], sees_lookups: bool
    ) -> None:
        self._file, self._sites, self._sees_lookups = file, sites, sees_lookups
        self._source = decode_source(source).encode()  # as the tree's columns count it
        self._starts = [0, 0, *accumulate(map(len, self._source.splitlines(keepends=True)))]
        self._scope: list[str] = []
        self._counts: Counter[str] = Counter()

    def generic_visit(self, node: ast.AST) -> ast.AST:
        kept = {name: vars(node).pop(name) for name in _LEFT_ALONE if name in vars(node)}
        super().generic_visit(node)
        vars(node).update(kept)
        return node

    def _text_of(self, node: Any) -> str:
        """Write a node on one line. Of a long one, only the start of its source is taken."""
        start = self._starts[node.lineno] + node.col_offset
        if self._starts[node.end_lineno] + node.end_col_offset - start <= LONGEST_UNPARSED:
            return ast.unparse(node)
        return " ".join(
            self._source[start : start + LONGEST_UNPARSED].decode(errors="ignore").split()
        )

    def _site(self, node: Any, kind: str, name: str = "", text: str = "") -> ast.expr:
        """Add a site for a node that is not rewritten yet, and return its key."""
        scope = f"{self._file}:{'.'.join(self._scope)}"
        self._counts[scope] += 1
        text = text or self._text_of(node)
        text = text if len(text) <= LONGEST_TEXT else f"{text[: LONGEST_TEXT - 3]}..."
        key = f"{scope}:{self._counts[scope]}"
        self._sites[key] = Site(text, f"{self._file}:{node.lineno}", kind, name)
        return ast.Constant(key)

    def _operation(
        self, at: ast.AST, site: ast.expr, function: ast.expr, args: Any, keywords: Any = ()
    ) -> ast.expr:
        announced = ast.Call(_ours("before"), [site, function, *args], [*keywords])
        passed: Any = [ast.Starred(_ours("args"), ast.Load())], [ast.keyword(None, _ours("kwargs"))]
        made = ast.copy_location(ast.Call(announced, *passed), at)
        return ast.copy_location(ast.Call(_ours("after"), [site, made], []), at)

    def _operator(self, node: ast.AST, name: str, *operands: ast.expr, kind: str = "") -> ast.expr:
        site = self._site(node, kind or "operator", getattr(node, "attr", ""))
        function = _ours(name)
        if not hasattr(Calls, name):
            function = ast.Attribute(_ours("operator"), name, ast.Load())
        return self._operation(node, site, function, [*map(self.visit, operands)])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        site = self._site(node, "call", getattr(node.func, "attr", getattr(node.func, "id", "")))
        function = node.func
        if isinstance(function, ast.Attribute):  # looking a method up is part of its call
            function.value = self.visit(function.value)
            if self._sees_lookups:
                function.value = ast.Call(_ours("owner"), [function.value], [])
                function = ast.Call(_ours("method"), [site, function], [])
        else:
            function = self.visit(function)
        args, keywords = [*map(self.visit, node.args)], [*map(self.visit, node.keywords)]
        return self._operation(node, site, function, args, keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._operator(node, _OPERATORS[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return self._operator(node, _OPERATORS[type(node.op)], node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if node.ops[1:] or type(node.ops[0]) not in _OPERATORS:
            return self.generic_visit(node)
        return self._operator(node, _OPERATORS[type(node.ops[0])], node.left, *node.comparators)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.ctx, ast.Load) or node.attr.startswith("_"):
            return self.generic_visit(node)
        name = ast.Constant(node.attr)
        return self._operator(node, "getattr", node.value, name, kind="attribute")

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        return self._operator(node, "getitem", node.value, node.slice)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Attribute(value=owner, attr=name)] if not name.startswith("_"):
                made = self._operator(node, "set_attribute", node.value, owner, ast.Constant(name))
            case [ast.Subscript(value=owner, slice=key)]:
                made = self._operator(node, "set_item", node.value, owner, key)
            case _:
                return self.generic_visit(node)
        return ast.copy_location(ast.Expr(made), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        name = f"i{_OPERATORS[type(node.op)].rstrip('_')}"
        made = self._operator(node, name, ast.Name(node.target.id, ast.Load()), node.value)
        return ast.copy_location(ast.Assign([node.target], made), node)

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        match node.targets:
            case [ast.Subscript(value=owner, slice=key)]:
                return ast.copy_location(
                    ast.Expr(self._operator(node, "delitem", owner, key)), node
                )
        return self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        items, node.iter = node.iter, ast.Constant(None)
        self.generic_visit(node)
        if getattr(node, "is_async", False):
            node.iter = self.visit(items)
        else:
            node.iter = self._operator(items, "iter", items, kind="loop")
        return node

    visit_comprehension = visit_For

    def visit_Await(self, node: ast.Await) -> ast.AST:
        site = self._site(node, "value")
        made: Any = self.generic_visit(node)
        return ast.copy_location(ast.Call(_ours("produced"), [site, made], []), node)

    def visit_With(self, node: ast.With) -> ast.AST:
        sites = [
            self._site(item.context_expr, "operator", text=f"with {ast.unparse(item.context_expr)}")
            for item in node.items
        ]
        self.visit_Try(node)
        for site, item in zip(sites, node.items, strict=True):
            item.context_expr = ast.Call(_ours("managed"), [site, item.context_expr], [])
        return node

    def visit_Try(self, node: Any) -> ast.AST:
        """Rewrite a statement that may catch an error, so that the recorder sees that first."""
        self.generic_visit(node)
        node.body = _telling_of_errors(node.body)
        return node

    visit_TryStar = visit_AsyncWith = visit_Try

    def visit_FunctionDef(self, node: Any) -> list[ast.stmt]:
        """Rewrite a definition. What a library's decorator or metaclass makes of it is output."""
        is_a_class = isinstance(node, ast.ClassDef)
        is_made = node.decorator_list or (is_a_class and (node.bases or node.keywords))
        text = f"{'class' if is_a_class else 'def'} {node.name}"
        site = self._site(node, "value", text=text) if is_made else None
        self._scope.append(node.name)
        self.generic_visit(node)
        self._scope.pop()
        if not is_a_class:
            start = 0 if ast.get_docstring(node, clean=False) is None else 1
            node.body[start:] = _telling_of_errors(node.body[start:])
        if not site:
            return [node]
        made = ast.Call(_ours("produced"), [site, ast.Name(node.name, ast.Load())], [])
        return [node, ast.copy_location(ast.Expr(made), node)]

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


def _telling_of_errors(body: list[ast.stmt]) -> list[ast.stmt]:
    """Wrap statements so that the recorder is told of an error on its way out of them."""
    if not body:
        return body
    telling: list[ast.stmt] = [ast.Expr(ast.Call(_ours("raised"), [], [])), ast.Raise()]
    wrapped = ast.Try(body, [ast.ExceptHandler(None, None, telling)], [], [])
    return [ast.copy_location(wrapped, body[0])]
