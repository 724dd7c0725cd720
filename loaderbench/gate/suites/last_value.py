"""What a benchmark computes. Most return nothing, but end in the call that matters."""

import ast
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

MOST_VALUES = 20  # of a last expression in a loop, so that a long loop takes little memory
_VALUES = "__values__"  # a name of this form is not mangled in a class


def last_value(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a function, and return its result, or else its last expression's value, or else None."""
    inner: Any = inspect.unwrap(getattr(function, "__func__", function))
    original = getattr(inner, "__code__", None)
    returning = original and _returning_its_last_value(original)
    if not returning:
        return function(*arguments)
    inner.__code__ = returning  # so that its decorators and its closure stay as they are
    try:
        return function(*arguments)
    finally:
        inner.__code__ = original


def _returning_its_last_value(code: CodeType) -> CodeType | None:
    """Compile a function anew from its file, so that it returns its last value.

    It is None for a generator, and for a function whose source cannot be found.
    """
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return None
    try:
        tree = ast.parse(Path(code.co_filename).read_bytes())
    except (OSError, SyntaxError, ValueError):  # it was made by exec, say
        return None
    place = code.co_name, code.co_firstlineno
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and _place(node) == place:
            _rewrite(node)
            ast.fix_missing_locations(tree)
            module = compile(tree, code.co_filename, "exec", dont_inherit=True)
            return next(c for c in _code_in(module) if (c.co_name, c.co_firstlineno) == place)
    return None


def _place(function: ast.FunctionDef) -> tuple[str, int]:
    """Return a function's name and first line, as its code object has them."""
    return function.name, min([function.lineno, *(one.lineno for one in function.decorator_list)])


def _rewrite(function: ast.FunctionDef) -> None:
    """Change a function to collect the values of its last statement, and to return them."""
    _keep_last(function.body)
    function.body = [
        *_parsed(f"{_VALUES} = []", function.body[0]),
        *function.body,
        *_parsed(
            f"return ({_VALUES} if {_VALUES}[1:] else {_VALUES}[0]) if {_VALUES} else None",
            function.body[-1],
        ),
    ]


def _keep_last(block: list[ast.stmt]) -> None:
    """Have the block's last statement add its value to the list, on each branch."""
    if not block:
        return
    match last := block[-1]:
        case ast.Expr(value=ast.Constant()):  # a docstring
            pass
        case ast.Expr():
            block[-1:] = _keeping(last.value, last)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name)):
            block += _keeping(ast.Name(name, ast.Load()), last)
        case ast.With() | ast.For() | ast.While():
            _keep_last(last.body)
        case ast.If():
            _keep_last(last.body)
            _keep_last(last.orelse)
        case ast.Try():
            _keep_last(last.orelse or last.body)


def _keeping(value: ast.expr, at: ast.stmt) -> list[ast.stmt]:
    """Return statements that add an expression's value to the list, up to `MOST_VALUES`."""
    statements: list[Any] = _parsed(f"{_VALUES}.append(0); del {_VALUES}[{MOST_VALUES}:]", at)
    statements[0].value.args = [value]
    return statements


def _parsed(text: str, at: ast.stmt) -> list[ast.stmt]:
    """Parse statements that claim the line of another, so that errors still name the right one."""
    statements = ast.parse(text).body
    for statement in statements:
        for node in ast.walk(statement):
            ast.copy_location(node, at)
    return statements


def _code_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of every function and class that is defined within this code."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_in(constant)
