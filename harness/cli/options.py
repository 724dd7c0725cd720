"""The options that several commands share."""

from typing import Annotated

import typer

from harness.errors import UserError

Bench = Annotated[
    list[str] | None,
    typer.Option("--bench", "-b", metavar="REGEX", help="Cases, by asv's names. Repeatable."),
]
Budget = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="For a comparison. [default: 6 a case, at least 30]"),
]
Threshold = Annotated[
    str, typer.Option(metavar="PERCENT", help="The smallest change that matters: 5% or 0.05.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def share(threshold: str) -> float:
    """5%, 5 and 0.05 are all five percent."""
    try:
        number = float(threshold.removesuffix("%"))
    except ValueError:
        raise UserError(f"the threshold is {threshold!r}. Write a percentage: 5%") from None
    return number / 100 if threshold.endswith("%") or number >= 1 else number
