"""The arithmetic of intervals, and the filter that is built on it."""

import itertools
import re
from functools import partial
from typing import Any

import numpy as np

from benchmarks.scenarios.common import feature, interpolator, member
from benchmarks.scenarios.recordings import Sequence, written
from loaderbench.operation import Checks

LISTS: dict[str, list[tuple[float, float]]] = {
    "none": [],
    "one": [(2.5, 7.25)],
    "touching": [(1.0, 2.5), (2.5, 4.0), (7.25, 10.0)],
    "unsorted and nested": [(6.0, 9.1), (0.3, 5.0), (1.1, 1.7), (4.5, 5.5), (11.0, 11.0)],
    "of one start": [(3.0, 8.0), (3.0, 4.0), (3.0, 6.5)],
    "ending where two touch": [(1.5, 2.5)],
    "many": [(0.7 + 1.3 * n, 0.9 + 1.37 * n) for n in range(9)],
    "beyond both ends": [(-3.0, -1.0), (-0.5, 1.4), (3.0, 4.0), (9.5, 14.0), (15.0, 16.0)],
}
RANGES = (1.0, 10.0), (0.0, 12.3), (2.5, 7.25), (3.2, 3.7), (4.0, 4.0), (5.0, 2.0)


def _function(name: str) -> Any:
    return feature("intervals", name)


def _list(name: str) -> list[Any]:
    return [_function("TimeInterval")(*ends) for ends in LISTS[name]]


def _one_interval() -> dict[str, Any]:
    interval, times = _list("one")[0], np.array([7.25, 1, 2.5, 5, 7.26, np.nan])
    meet = member(interval, "find_intersection_between_two_intervals")
    return {
        "in": [time in interval for time in times],
        "intersect": interval.intersect(times),
        "intersections": {name: [*map(meet, _list(name))] for name in LISTS},
        "repr": repr(interval),
    }


def _called(name: str, *arguments: Any) -> dict[str, Any]:
    """Call the library's function of this name, which must leave its arguments as they were."""
    return {"result": _function(name)(*arguments), "its arguments afterwards": arguments}


def _on_each(name: str) -> dict[str, Any]:
    """Call the library's function of this name on each list of intervals."""
    return {one: _called(name, _list(one)) for one in LISTS}


def _on_pairs(name: str) -> dict[Any, Any]:
    """Call the library's function of this name on each pair of lists."""
    return {pair: _called(name, *map(_list, pair)) for pair in itertools.product(LISTS, LISTS)}


def _on_several(name: str) -> dict[Any, Any]:
    """Call the library's function of this name on each group of up to three lists."""
    groups = (group for count in (1, 2, 3) for group in itertools.combinations(LISTS, count))
    return {group: _called(name, [*map(_list, group)]) for group in groups}


def _complements() -> dict[Any, Any]:
    complement = partial(_called, "find_complement_of_interval_array")
    return {(one, ends): complement(*ends, _list(one)) for one in LISTS for ends in RANGES[:4]}


def _statistics() -> dict[Any, Any]:
    """Return the figures in the library's text on intervals. Its words may change."""
    describe = _function("get_stats_for_valid_interval")
    texts = {(one, ends): describe(_list(one), *ends) for one in LISTS for ends in RANGES}
    return {key: " ".join(re.findall(r"-?\d+\.?\d*|\bnan\b", text)) for key, text in texts.items()}


def scenario_arithmetic() -> Checks:
    _function("TimeInterval")
    ways = {
        "uniquefy_interval_array": _on_each,
        "find_intersection_between_two_interval_arrays": _on_pairs,
        "find_intersection_across_arrays_of_intervals": _on_several,
        "find_union_across_arrays_of_intervals": _on_several,
    }
    checks: Checks = {name: partial(way, name) for name, way in ways.items()}
    return checks | {
        "a TimeInterval": _one_interval,
        "find_complement_of_interval_array": _complements,
        "get_stats_for_valid_interval": _statistics,
    }


def scenario_nan_filter() -> Checks:
    nan_filter = feature("filters.common_filters", "nan_filter")

    def valid(rows: tuple[int, ...], **options: float) -> Any:
        return nan_filter(**options)(device_=interpolator(written(Sequence(nans=rows))))

    return {
        "no NaN": partial(valid, ()),
        "NaNs": partial(valid, (20, 21, 47)),
        "NaNs, with vicinity=0.31": partial(valid, (20, 21, 47), vicinity=0.31),
        "NaNs at both ends": partial(valid, (0, 30, 82), vicinity=0.2),
    }
