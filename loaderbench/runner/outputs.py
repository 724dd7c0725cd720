"""Whether two sides gave the same answer, and which of them is right."""

import hashlib
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from harness.batches import arrays
from loaderbench.runner.messages import Side, describe

# Of an array's range. Results in float64 often come from float32, whose rounding they then carry.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Output:
    """What a check returned, or the error that it raised."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    error: str = ""

    @classmethod
    def of(cls, check: Callable[[], object]) -> "Output":
        try:
            found = arrays(check())
        except Exception as error:
            return cls(error=describe(error))
        for place, array in found.items():
            if array.dtype.hasobject:  # the server cannot import the library's classes
                found[place] = np.asarray(re.sub(r" at 0x\w+", "", repr(array.tolist())))
        return cls(found)

    @property
    def digest(self) -> str:
        if self.error:
            return "raises"
        sums = [
            (place, array.dtype, array.shape, zlib.crc32(array.ravel().view(np.uint8).data))
            for place, array in sorted(self.values.items())
        ]
        return hashlib.sha1(repr(sums).encode()).hexdigest()


def difference_between(base: Output, head: Output) -> str:
    if base.error and head.error:
        return ""
    if base.error:
        return f"it returns, where the base raises {base.error}"
    return head.error or difference(base.values, head.values)


def right_side(base: Output, head: Output, reference: Output | None) -> Side | None:
    """The side that is closer to the reference library's answer, if there is one."""
    if not reference or reference.error:
        return "head" if base.error else None

    def bare(output: Output) -> dict[str, np.ndarray]:
        return {
            place: array.squeeze().astype(float) if array.dtype.kind in "biuf" else array
            for place, array in output.values.items()
        }

    def agreement(side: Output) -> int:
        if side.error or difference(bare(reference), bare(side)):
            return 0
        return 1 if difference(reference.values, side.values) else 2  # 1: in its values alone

    if agreement(base) == agreement(head):
        return None
    return "head" if agreement(head) > agreement(base) else "base"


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
    return (
        f"{differs.sum():,} of {differs.size:,} values differ, "
        f"such as {old.flat[first]!s:.40} and {new.flat[first]!s:.40}"
    )
