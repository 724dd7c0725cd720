"""How two outputs differ, beyond rounding."""

import os
from collections.abc import Mapping

import numpy as np

# Of an array's range. Results in float64 often come from float32, whose rounding they then carry.
ROUNDING = 1e-5


def difference(base: Mapping[str, np.ndarray], head: Mapping[str, np.ndarray]) -> str:
    """The first way in which two sets of arrays differ, or the empty string."""
    for place in sorted({*base, *head}):
        if place not in base or place not in head:
            return f"{place} is {'new' if place in head else 'gone'}"
        if how := _difference(base[place], head[place]):
            return f"{place}: {how}"
    return ""


def _difference(old: np.ndarray, new: np.ndarray) -> str:
    if old.shape != new.shape:
        return f"shape {old.shape} became {new.shape}"
    if old.dtype != new.dtype and not old.dtype.kind == new.dtype.kind == "U":
        return f"dtype {old.dtype} became {new.dtype}"
    if old.dtype.kind == "f":
        finite = old[np.isfinite(old)]
        spread = float(finite.max()) - float(finite.min()) if finite.size else 0.0
        relative = 8 * float(np.finfo(old.dtype).eps)
        differs = ~np.isclose(new, old, relative, ROUNDING * spread, equal_nan=True)
    else:
        differs = np.asarray(old != new)
    if not differs.any():
        return ""
    first = int(differs.argmax())
    was, now = old.flat[first], new.flat[first]
    if isinstance(was, str) and isinstance(now, str):
        start = max(0, len(os.path.commonprefix([was, now])) - 15)  # shortly before they part
        was, now = (repr(str(text[start : start + 34])) for text in (was, now))
    digits = next((n for n in range(4, 17) if _shown(was, n) != _shown(now, n)), 17)
    example = f"{_shown(was, digits)} and {_shown(now, digits)}"
    return f"{differs.sum():,} of {differs.size:,} values differ, such as {example}"


def _shown(value: object, digits: int) -> str:
    return f"{value:.{digits}g}" if isinstance(value, np.floating) else f"{value!s:.40}"
