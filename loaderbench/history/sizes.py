"""Where a stored size, such as a peak of memory, rose or fell, and its level in between."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

from asv.step_detect import detect_steps

from loaderbench.history.steps import MEMORY_STEP, UNDONE_SHARE

LASTING = 3  # values in a row that must show a change before it undoes another. One may be noise


def jumps(sizes: Mapping[int, float]) -> Iterator[tuple[int, int]]:
    """Yield the neighbouring places whose sizes differ by more than their noise."""
    for base, head in pairwise(sizes):
        if max(sizes[base], sizes[head]) > MEMORY_STEP * min(sizes[base], sizes[head]):
            yield base, head


def undone_at(sizes: Mapping[int, float], base: int, head: int) -> int | None:
    """Return the place from which most of the jump from `base` to `head` stays given back.

    The newest values are too few to show that, so they count only if they begin with a jump.
    """
    jump, jumped = math.log(sizes[head] / sizes[base]), {place for _, place in jumps(sizes)}
    later = [place for place in sizes if place > head]
    is_back = [math.log(sizes[head] / sizes[place]) / jump >= UNDONE_SHARE for place in later]
    for index, place in enumerate(later):
        window = is_back[index : index + LASTING]
        if all(window) and (len(window) == LASTING or place in jumped):
            return place
    return None


def level(sizes: Mapping[int, float]) -> dict[int, float]:
    """Return the sizes with the noise taken out. It moves at jumps, and where asv sees a step."""
    places, found = list(sizes), dict[int, float]()
    edges = [0, *(places.index(head) for _, head in jumps(sizes)), len(places)]
    for start, end in pairwise(edges):
        stretch = places[start:end]
        for first, after, value, *_ in detect_steps([sizes[place] for place in stretch]):
            found |= dict.fromkeys(stretch[first:after], value)
    return found
