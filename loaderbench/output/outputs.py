"""What a call gave, in a form that another process can compare."""

import hashlib
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from loaderbench.output import values
from loaderbench.output.differences import STRICT, Rounding, difference, type_of

Which = Literal["base", "head"]

NOTHING = "nothing"  # the digest of a call that gives no value
RAISES = "raises:"  # starts the digest of an error
VARIES = "it varies from run to run"
ONLY_HEAD_VARIES = "it varies from run to run on the head alone"
PRIVATE = "only private state differs, or cannot be read"
NOT_REPEATED = "it differs, and the test did not pass when it was run again"
LEFT_OUT = VARIES, PRIVATE  # such a value is no evidence either way


class Promises(dict[str, Any]):
    """An output to which a later revision may add entries, such as a library's signatures."""


@dataclass(frozen=True)
class Output:
    """What a call returned, or the error that it raised, or why it was skipped."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    private: str = ""  # a hash of what the arrays leave out
    may_grow: bool = False
    error: str = ""
    error_types: tuple[str, ...] = ()  # its class, and then those that it derives from
    skipped: str = ""

    @classmethod
    def of(cls, value: Any, folders: Collection[str] = (), name: str = "output") -> "Output":
        """Read any value. `folders` are taken out of its text, as they differ between sides."""
        if isinstance(value, Promises):
            return cls({place: np.array(held) for place, held in value.items()}, may_grow=True)
        return cls(*values.as_arrays(value, folders, name))

    @cached_property
    def digest(self) -> str:
        """A hash of the arrays, followed by a space and the private state's hash if it has one."""
        if self.error:
            return RAISES + "".join(self.error_types[:1])
        if not self.arrays:
            return "skipped" if self.skipped else NOTHING
        sums = [
            (place, type_of(array), array.shape, zlib.crc32(array.tobytes()))
            for place, array in sorted(self.arrays.items())
        ]
        return f"{hashlib.sha1(repr(sums).encode()).hexdigest()} {self.private}".strip()


@dataclass(frozen=True)
class Difference:
    """How two sides differ in the output of one check, or in one part of a loader's batches."""

    check: str
    how: str
    right: Which | None = None  # the side that agrees with the reference library
    raises: bool = False  # whether head raises an error where the base does not
    comparable: bool = True
    is_new: bool = False  # the base raises, and no oracle says what head should give

    @property
    def is_worse(self) -> bool:
        """Whether this counts against head: it is a real change, and not a known correction."""
        return self.comparable and self.right != "head"


def between(base: Output, head: Output, rounding: Rounding = STRICT) -> str:
    """Describe how two outputs differ, or return the empty string.

    An error may be reworded, or get a narrower class.
    """
    if base.error and head.error:
        is_caught_alike = set(base.error_types[:1]) <= set(head.error_types)
        return "" if is_caught_alike else f"it raises {head.error}, and the base {base.error}"
    if base.error:
        return f"it returns, where the base raises {base.error}"
    ignored = values.in_other_attributes(base.arrays, head.arrays)
    ignored |= values.in_other_attributes(head.arrays, base.arrays)
    if base.may_grow:
        ignored |= head.arrays.keys() - base.arrays.keys()
    old, new = (
        {place: array for place, array in side.arrays.items() if place not in ignored}
        for side in (base, head)
    )
    return head.error or difference(old, new, rounding)


def hides_a_difference(base: Output, head: Output) -> bool:
    """Say whether two outputs that look the same may differ in what was not compared."""
    other_attributes = base.arrays.keys() != head.arrays.keys() and not base.may_grow
    return other_attributes or base.private != head.private or base.private == values.UNKNOWN
