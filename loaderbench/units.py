"""Quantities as people write them."""

import math

from loaderbench.errors import UserError

_LEAST_AMBIGUOUS = 0.25  # a bare threshold from here on is too large to be surely a share
_LEAST_PERCENTAGE = 2  # a bare threshold from here on is too large to be a factor such as 1.1
_SECONDS = (1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")


def duration(seconds: float) -> str:
    """Write seconds with three digits and a fitting unit, such as 1.25 ms."""
    seconds = float(f"{seconds:.3g}")
    scale, unit = next((step for step in _SECONDS if abs(seconds) >= step[0]), _SECONDS[-1])
    return f"{number(seconds / scale)} {unit}" if seconds else "0"


def long_duration(seconds: float) -> str:
    """Write seconds as minutes, hours or days, if they make at least two of those."""
    for scale, unit in (86_400, "days"), (3600, "hours"), (60, "minutes"):
        if seconds >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    return duration(seconds)


def number(value: float) -> str:
    """Write a number with three digits, or all before the point, and never with an exponent."""
    places = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    return f"{value:,.{places}f}".rstrip("0").rstrip(".") if places > 0 else f"{value:,.0f}"


def milliseconds(seconds: float) -> str:
    """Write seconds as milliseconds with no unit, for a column whose heading has it."""
    return f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 2}f}"


def size(nbytes: float) -> str:
    """Write bytes in a decimal unit, such as 142 MB."""
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:,.1f} GB"
    if 0 < nbytes < 1e6:
        return f"{nbytes / 1e3:.0f} kB" if nbytes >= 1e3 else f"{nbytes:.0f} B"
    return f"{nbytes / 1e6:,.0f} MB"


def times(ratio: float) -> str:
    """Write a ratio, such as 1.25×, with fewer decimals the larger it is."""
    if ratio < 2:
        return f"{ratio:.2f}×"
    return f"{ratio:.1f}×" if ratio < 20 else f"{ratio:.0f}×"


def share(threshold: str) -> float:
    """Parse a threshold into a share: 5%, 0.05 and 5 all give 0.05.

    A bare number from 0.25 to 2 is refused, since it could be a percentage, a share, or a factor
    such as asv's 1.1.
    """
    try:
        number = float(threshold.strip().removesuffix("%"))
    except ValueError:
        raise UserError(f"the threshold is {threshold!r}. Write a percentage: 5%") from None
    if threshold.strip().endswith("%") or number >= _LEAST_PERCENTAGE:
        return number / 100
    if number >= _LEAST_AMBIGUOUS:
        other = f"{100 * (number - 1):g}%" if number > 1 else f"{100 * number:g}%"
        raise UserError(
            f"the threshold {threshold} could mean {number:g}% or {other}. Write one of those, "
            "with its % sign."
        )
    return number


def plural(count: int, word: str) -> str:
    """Write a count with its noun, such as 1 batch or 2 batches."""
    ending = "" if count == 1 else "es" if word.endswith(("ch", "ss")) else "s"
    return f"{count:,} {word}{ending}"
