"""asv's names of benchmarks and cases, and the patterns that select them."""

import re
from collections.abc import Sequence

from harness.errors import UserError


def is_control(name: str) -> bool:
    """Whether a benchmark or case never calls the library."""
    return ".Control" in name


def brackets(params: Sequence[str]) -> str:
    """What follows a benchmark's name in that of a case."""
    return f"({', '.join(params)})" if params else ""


def check_patterns(patterns: Sequence[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise UserError(
                f"{pattern!r} is not a regular expression ({error}). Put \\ before ( and )."
            ) from None
