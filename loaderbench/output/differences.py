"""How two sets of arrays differ, beyond rounding.

Integers and text must be equal. A float may differ by a share of its own size, or by a share of
the spread among its neighbours, since a small value may be what is left when large ones cancel.
Both shares follow from the precision of its type.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# Each tolerance is a power of the type's epsilon, so that a wider type is held to more digits.
OWN_SIZE = 5 / 6  # 1.7e-6 of a float32's own size: the rounding of some ten operations
NEIGHBOURS = 3 / 4  # 6.4e-6 of its neighbours' spread: the rounding that is left when terms cancel
MOST_CANCELLED = 3 / 7  # 1e-3 of its own size: the most in a flat region, whatever lies around it

FEW = 5  # values. Fewer have no spread to speak of
BLOCK = 32  # values that count as neighbours along a single axis, so that a trend adds little
SAMPLE = 256  # values that stand for a larger slice, since sorting all would be slow

_SHOWN_TEXT = 50  # characters of two texts that differ, so that both fit in a line
_SHOWN_VALUE = 40  # characters of any other value, for the same reason
_SHOWN_DIGITS = range(4, 18)  # of a float. 17 tell any two float64 values apart


class Rounding(NamedTuple):
    """What a suite allows its floats beyond the rounding of their own type."""

    computed_in: str = ""  # a narrower type, such as "float32", whose rounding they may carry
    tolerance: float = 0  # a share of a value's own size, or of its neighbours' spread


STRICT = Rounding()


def labelled(array: np.ndarray, kind: str, epsilon: float | None = None) -> np.ndarray:
    """Attach the name and the precision of the original type, such as bfloat16, to an array."""
    return array.view(np.dtype(array.dtype, metadata={"kind": kind, "epsilon": epsilon}))


def _label(array: np.ndarray, name: str) -> Any:
    """Return the "kind" or the "epsilon" that `labelled` attached, or None."""
    return array.dtype.metadata and array.dtype.metadata.get(name)


def label_of(array: np.ndarray) -> tuple[str, float | None] | None:
    """Return what `labelled` was given for this array, or None if it has no label."""
    return (kind, _label(array, "epsilon")) if (kind := _label(array, "kind")) else None


def type_of(array: np.ndarray) -> str:
    """Name the type of the value that an array stands for. Text of any length is one type."""
    if array.dtype.kind == "U":
        return "text"
    return _label(array, "kind") or str(array.dtype)


def difference(
    base: Mapping[str, np.ndarray], head: Mapping[str, np.ndarray], rounding: Rounding = STRICT
) -> str:
    """Describe the first place at which two sets of arrays differ, or return the empty string."""
    for place in {**base, **head}:
        if place not in base or place not in head:
            return f"{place} is {'new' if place in head else 'gone'}"
        if how := largest_difference(base[place], head[place], rounding)[1]:
            return f"{place}: {how}"
    return ""


def largest_difference(old: np.ndarray, new: np.ndarray, rounding: Rounding) -> tuple[float, str]:
    """Return the size of the largest difference between two arrays, and describe it.

    The size is infinite unless numbers differ. The description is empty if nothing does.
    """
    if old.shape != new.shape:
        return math.inf, f"shape {old.shape} became {new.shape}"
    if type_of(old) != type_of(new):
        if not old.ndim:
            was, now = (f"{one.item()!r:.{_SHOWN_VALUE}} ({type_of(one)})" for one in (old, new))
            return math.inf, f"{was} became {now}"
        return math.inf, f"dtype {type_of(old)} became {type_of(new)}"
    if old.dtype.names:
        fields = [{name: side[name] for name in old.dtype.names} for side in (old, new)]
        return math.inf, difference(fields[0], fields[1], rounding)
    differs = np.asarray((old != new) & ((old == old) | (new == new)))  # NaN equals NaN here
    if old.dtype.kind in "fc" and differs.any():
        differs = differs & ~_is_rounding(old, new, differs, rounding)
    if not differs.any():
        return 0, ""
    places = np.flatnonzero(differs)
    sizes = _distances(old.ravel()[places], new.ravel()[places])
    size, most = float(sizes.max()), int(places[sizes.argmax()])
    was, now = _as_texts(old.flat[most], new.flat[most])
    if not old.ndim:
        return size, f"{was} became {now}"
    index = ", ".join(map(str, np.unravel_index(most, old.shape)))
    counted = f"{len(places):,} of {differs.size:,} values differ"
    return size, f"{counted}, most at [{index}]: {was} became {now}"


def _distances(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return how far apart the values are. That is infinite unless both are finite numbers."""
    if old.dtype.kind not in "biufc":
        return np.full(old.shape, np.inf)
    wide = complex if old.dtype.kind == "c" else float
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(new.astype(wide) - old.astype(wide)), nan=np.inf, posinf=np.inf)


def _is_rounding(
    old: np.ndarray, new: np.ndarray, differs: np.ndarray, rounding: Rounding
) -> np.ndarray:
    """Return a mask of the floats that are close enough for rounding to explain the change."""
    computed_in, tolerance = rounding
    epsilon = _label(old, "epsilon") or float(np.finfo(old.dtype).eps)
    carried = max(epsilon, float(np.finfo(computed_in).eps)) if computed_in else epsilon
    wide = np.promote_types(old.dtype, np.float32)
    with np.errstate(all="ignore"):
        old, new = old.astype(wide, copy=False), new.astype(wide, copy=False)
        error, size = np.abs(new - old), np.where(np.isfinite(old), np.abs(old), 0)
        close = error <= max(epsilon**OWN_SIZE, tolerance) * size
        if (close | ~differs).all():
            return close
        least, most = _spreads(size if old.dtype.kind == "c" else old)
        close |= error <= max(carried**NEIGHBOURS, tolerance) * least
        # A flat region has no spread of its own. It may borrow its surroundings', but only for a
        # change that is small beside the value itself.
        borrowed = np.minimum(epsilon**OWN_SIZE * most, epsilon**MOST_CANCELLED * size)
        return close | (error <= borrowed)


def _spreads(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each value, the least and the greatest spread of the slices that hold it.

    One of those slices is its channel, whichever axis that is. So a rate is judged among the rates,
    and not by the price beside it.
    """
    array = values.squeeze()
    if array.ndim < 2:
        width = min(BLOCK, array.size)
        blocks = np.pad(array.ravel(), (0, -array.size % width), "reflect").reshape(-1, width)
        spread = _spread(blocks).repeat(width)[: array.size].reshape(values.shape)
        return spread, spread
    least, most = np.full(array.shape, np.inf, array.dtype), np.zeros(array.shape, array.dtype)
    for axis, length in enumerate(array.shape):
        slices, count = np.moveaxis(array, axis, 0), array.size // length
        if axis == 0 and count < FEW:  # an item with a few channels
            continue
        chosen = np.random.default_rng(0).choice(count, min(count, SAMPLE), replace=False)
        places: Any = slice(None), *np.unravel_index(chosen, slices.shape[1:])
        sample = slices[places]
        spread = _spread(sample) if count >= FEW else _finite(np.abs(sample)).max(axis=1)
        spread = spread.reshape(length, *[1] * (array.ndim - axis - 1))
        np.minimum(least, spread, out=least)
        np.maximum(most, spread, out=most)
    return least.reshape(values.shape), most.reshape(values.shape)


def _spread(rows: np.ndarray) -> np.ndarray:
    """Return, for each row, the distance from its median that three in four values stay within."""
    return _quantile(np.abs(rows - _quantile(rows, 0.5)[:, None]), 0.75)


def _quantile(rows: np.ndarray, share: float) -> np.ndarray:
    """Return a quantile of each row's finite values, or 0 for a row that has none."""
    finite = np.isfinite(rows)
    ordered = np.sort(np.where(finite, rows, np.inf), axis=1)
    places = (share * np.maximum(finite.sum(axis=1) - 1, 0)).astype(int)
    return _finite(ordered[np.arange(len(rows)), places])


def _finite(values: np.ndarray) -> np.ndarray:
    """Replace NaN and the infinities with 0."""
    return np.where(np.isfinite(values), values, 0)


def _as_texts(was: object, now: object) -> tuple[str, str]:
    """Format two values briefly, but with enough of each to tell them apart."""
    if isinstance(was, str) and isinstance(now, str):
        shared = len(os.path.commonprefix([was, now]))
        start = max(0, shared - _SHOWN_TEXT // 2)
        shown = slice(start, start + _SHOWN_TEXT)
        return repr(str(was[shown])), repr(str(now[shown]))
    if not isinstance(was, np.inexact) or not isinstance(now, np.inexact):
        return str(was)[:_SHOWN_VALUE], str(now)[:_SHOWN_VALUE]
    for digits in _SHOWN_DIGITS:
        texts = f"{was:.{digits}g}", f"{now:.{digits}g}"
        if texts[0] != texts[1]:
            break
    return texts
