"""Whether two sides gave the same answer, and which of them is right."""

import hashlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from harness.batches import arrays
from harness.differences import difference
from loaderbench.gate.worker.messages import Side, describe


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
