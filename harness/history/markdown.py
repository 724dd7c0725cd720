"""Markdown in which other people's words stay text."""

import re
from collections.abc import Iterable, Sequence


def code(text: str) -> str:
    """A code span, in which the library's words can be neither markup nor a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
