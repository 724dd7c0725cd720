"""Reading Python source without running it."""

import ast
import warnings


def parse(content: bytes) -> ast.Module | None:
    """Return a file's syntax tree, or None if Python would refuse to compile it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(content, "", "exec", dont_inherit=True)
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):
        return None
