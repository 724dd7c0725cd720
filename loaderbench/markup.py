"""Markdown and HTML in which other people's words stay text."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import jinja2

from loaderbench.units import duration, plural, size, times


def code(text: str) -> str:
    """Return text as a Markdown code span, in which it can be neither markup nor a mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, with any | in a cell escaped."""
    lines = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def page(template: Path, **values: object) -> str:
    """Fill an HTML template with these values, which are escaped."""
    return _pages(template.parent).get_template(template.name).render(values)


@cache
def _pages(folder: Path) -> jinja2.Environment:
    """Return the Jinja environment for the templates in a folder and those that all share."""
    loader = jinja2.FileSystemLoader([folder, Path(__file__).parent])
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"duration": duration, "times": times, "plural": plural}
    pages.globals |= {"duration": duration, "size": size}
    return pages
