"""Where two snapshots differ beyond rounding, and whether a caller can see that."""

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from loaderbench.output.differences import STRICT, Rounding, largest_difference
from loaderbench.output.snapshots import BLANK, Shown
from loaderbench.output.values import without_run_details

LONG_LIST = 16  # numbers. A longer list is judged as one array, and a shorter one by each item
KEY_DEPTH = 4  # levels of an object that tell it from other keys of a mapping, or members of a set
SHOWN_KEY = 60  # characters of a key in a place's name, so that a sentence stays readable
_NUMBERS = int, float, complex, np.number, np.bool_


class Mismatch(NamedTuple):
    """One place at which two snapshots differ.

    It is "public" if a caller can see the difference. It is "hidden" if the place lies in private
    state, and "layout" if an object keeps its state under other names. Only asking the object can
    show whether those two matter.
    """

    place: str
    how: str
    kind: Literal["public", "hidden", "layout"]
    size: float = math.inf  # of the difference, if it is one of numbers


@dataclass(frozen=True)
class Judging:
    """How two snapshots are compared."""

    rounding: Rounding = STRICT

    def mismatches(self, old: Any, new: Any, name: str) -> Iterator[Mismatch]:
        """Yield each place at which two loaded snapshots differ, the outermost first."""
        waiting, seen = deque([(name, old, new, False)]), set[tuple[int, int]]()
        while waiting:
            place, old, new, is_private = waiting.popleft()
            if type(old) is type(new) and type(old) in (str, bytes, int, float) and old == new:
                continue
            is_an_array = _is_an_array(old) and _is_an_array(new)
            before, after = (None, None) if is_an_array else (self._items(old), self._items(new))
            if before is None or after is None:
                size, how = self._between_leaves(old, new)
                if how:
                    is_an_object = Shown in (type(old), type(new))
                    kind: Any = "layout" if is_an_object and None not in (old, new) else "public"
                    yield Mismatch(place, how, "hidden" if is_private else kind, size)
                continue
            if (id(old), id(new)) in seen:
                continue
            seen.add((id(old), id(new)))
            for inner, one, other, is_inner_private in _paired(place, old, new, before, after):
                if one is not _ABSENT and other is not _ABSENT:
                    waiting.append((inner, one, other, is_private or is_inner_private))
                elif found := _one_sided(inner, one is _ABSENT, old, new, is_private):
                    yield found

    def _items(self, value: Any) -> dict[str, Any] | None:
        """Return a container's items by the text of their keys, or None for a leaf."""
        if isinstance(value, dict):
            pairs: Any = dict.items(value)
        elif isinstance(value, set | frozenset):
            pairs = ((member, True) for member in value)
        elif isinstance(value, list | tuple):
            return {str(index): item for index, item in enumerate(value)}
        else:
            return None
        found: dict[str, Any] = {}
        for key, item in pairs:
            text = self._text(key, KEY_DEPTH)
            while text in found:  # two objects may look alike
                text += "'"
            found[text] = item
        return found

    def _text(self, key: Any, depth: int) -> str:
        """Write a key so that equal keys of two processes get the same text."""
        if isinstance(key, np.generic):
            return repr(key.item())
        if not isinstance(key, Shown | tuple | list | frozenset | set | dict):
            return _cleaned(repr(key))
        if not depth:
            return "..."
        if isinstance(key, dict):
            held = {**dict(dict.items(key)), **getattr(key, "__dict__", {})}
            parts = [f"{name}={self._text(one, depth - 1)}" for name, one in held.items()]
        else:
            parts = [self._text(one, depth - 1) for one in key]
        return f"({', '.join(parts if isinstance(key, tuple | list) else sorted(parts))})"

    def _between_leaves(self, old: Any, new: Any) -> tuple[float, str]:
        """Return the size of the difference between two values, and its words. Those may be ""."""
        arrays = self._array(old), self._array(new)
        if arrays[0] is not None and arrays[1] is not None:
            return largest_difference(arrays[0], arrays[1], self.rounding)
        was, now = _described(old), _described(new)
        return math.inf, "" if old is new else f"{was} became {now}"

    def _array(self, leaf: Any) -> np.ndarray | None:
        """Return a leaf as an array, or None if it is a container or None itself."""
        if isinstance(leaf, str):
            return np.array(_cleaned(leaf).replace("\0", "\\0"))
        if isinstance(leaf, bytes | bytearray):
            return np.frombuffer(leaf, np.uint8)
        if _is_an_array(leaf) or isinstance(leaf, (*_NUMBERS, np.ndarray, np.generic)):
            array = np.asarray(leaf)
            return array.astype(str) if array.dtype.hasobject else array  # for huge integers
        return None


_ABSENT = object()


def _cleaned(text: str) -> str:
    """Remove the blanked folders from a text, and what else differs between any two runs."""
    blanked = set(re.findall(f"/{BLANK}{{8,}}", text)) if BLANK in text else ()
    return without_run_details(text, sorted(blanked, key=len, reverse=True))


def _is_an_array(items: Any) -> bool:
    """Tell whether a value is a long list that holds only numbers of one type."""
    if not isinstance(items, list | tuple):
        return False
    is_long = len(items) > LONG_LIST and isinstance(items[0], _NUMBERS)
    return is_long and len({*map(type, items)}) == 1


def _paired(
    place: str, old: Any, new: Any, before: dict[str, Any], after: dict[str, Any]
) -> Iterator[tuple[str, Any, Any, bool]]:
    """Yield each item and attribute of two containers: its place, both values, and if private."""
    if (
        not (before or after)
        and _sort_of(old) != _sort_of(new)
        and Shown not in map(type, (old, new))
    ):
        yield place, _described(old), _described(new), False
    for key in before | after:
        yield (
            f"{place}[{key:.{SHOWN_KEY}}]",
            before.get(key, _ABSENT),
            after.get(key, _ABSENT),
            False,
        )
    held = getattr(old, "__dict__", {}), getattr(new, "__dict__", {})
    for name in held[0] | held[1]:
        one, other = (side.get(name, _ABSENT) for side in held)
        yield f"{place}.{name}", one, other, name.startswith("_")


def _one_sided(place: str, is_new: bool, old: Any, new: Any, is_private: bool) -> Mismatch | None:
    """Judge a place that only one of two containers has. A new attribute is no change."""
    how = "it is new" if is_new else "it is gone"
    if not place.endswith("]"):
        return None if is_new else Mismatch(place, how, "layout")
    if is_private:
        return Mismatch(place, how, "hidden")
    # An object may keep elsewhere what the other side has as a plain item.
    is_of_other_classes = getattr(old, "_class", None) != getattr(new, "_class", None)
    return Mismatch(place, how, "layout" if is_of_other_classes else "public")


def _sort_of(container: Any) -> str:
    if isinstance(container, dict):
        return "a mapping"
    return "a set" if isinstance(container, set | frozenset) else "a sequence"


def _described(value: Any) -> str:
    """Name a value in a few words, for one that has become something of another kind."""
    if isinstance(value, Shown):
        return f"an object of the class {value._class}" if "_class" in vars(value) else "an object"  # type: ignore[attr-defined]
    if isinstance(value, dict | set | frozenset | list | tuple):
        return f"{_sort_of(value)} of {len(value):,}"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"an array of the shape {value.shape}"
    return f"{value.item() if isinstance(value, np.ndarray | np.generic) else value!r:.{SHOWN_KEY}}"


def without_positions(place: str) -> str:
    """Return a place without its keys and indices, so that all items of a container are one."""
    return re.sub(r"\[.*?\]", "[]", place)
