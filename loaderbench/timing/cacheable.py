"""Which functions are worth caching, by the samples of their time and the calls that were seen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import dropwhile

from loaderbench.loaders.cache.store import default_limit
from loaderbench.timing import guard
from loaderbench.timing.calls import Function, SeenFunction
from loaderbench.timing.result import Result

_LEAST_SAVED = 0.25  # of the time of fetching. A cache that saves less is not worth its room
_MOST_NAMED = 3  # functions, so that `--tune` has others to try if the first will not do
_HIT_SECONDS = 1e-5  # that a hit takes at least, as scripts/cache_speed.py measures it
_HIT_BYTES_A_SECOND = 1e9  # at which it copies a large result, by the same script


@dataclass(frozen=True)
class Cacheable(Result):
    """A slow function that drew no random numbers in the calls that were seen."""

    name: str  # for `run --cache`
    file: str
    function: str  # its qualified name
    before: str  # the first random member of its Compose, if only the work before that is fixed
    saved: float  # seconds of work for a batch, in the epochs after the first
    size: int  # bytes, for all items
    share_kept: float  # of that size, which fits within the default limit

    @property
    def is_dataset(self) -> bool:
        """Say whether `name` is that of a dataset's class, and not that of the function."""
        return not self.function.endswith(self.name)


def cacheable(
    seen: Iterable[SeenFunction],
    sampled: Mapping[Function, float],
    fetch: float,
    members: Mapping[str, float],
    items: int,
    batch_size: int,
) -> list[Cacheable]:
    """List what is worth caching in a dataset of so many `items`, the largest saving first.

    A function takes at least the time of those that it calls, so that is the outermost. `sampled`,
    `fetch` and `members` are seconds a batch: in each function, in all, and in each member of a
    Compose.
    """
    seen = list(seen)
    is_only_dataset = sum(one.is_item for one in seen) == 1
    found = []
    for returned, one in enumerate(filter(lambda one: one.is_fixed, seen)):
        # Where it is all of the fetching, the timer knows better than the samples.
        is_all = one.is_item and is_only_dataset
        seconds = fetch if is_all else min(fetch, sampled.get(one.function, 0))
        if one.first_random:
            seconds -= sum(members[name] for name in dropwhile(one.first_random.__ne__, members))
        size = items * one.calls * one.size
        limit = guard.attempt(guard.LOAD, default_limit) or 0
        share = min(1, limit / max(1, size))
        hits = batch_size * one.calls * (_HIT_SECONDS + one.size / _HIT_BYTES_A_SECOND)
        if (saved := share * (seconds - hits)) >= _LEAST_SAVED * fetch:
            before = one.first_random.partition(" ")[2]
            candidate = Cacheable(one.name, *one.function, before, saved, math.ceil(size), share)
            found.append((seconds, returned, candidate))
    found.sort(key=lambda one: one[:2], reverse=True)  # of equals, the outer one returned later
    return [candidate for *_, candidate in found[:_MOST_NAMED]]
