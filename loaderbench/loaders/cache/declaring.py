"""`harness.cached` takes a function, a method, a dataset or a dataset's class."""

import math
import sys
from functools import partial
from numbers import Real
from types import FunctionType
from typing import Any

from loaderbench.loaders.cache import CacheError
from loaderbench.loaders.cache.functions import CachedFunction
from loaderbench.loaders.cache.items import CachedItems, require_indexed


def cached(target: Any = None, /, *, limit: float | None = None) -> Any:
    """Declare that a function gives the same result for the same arguments, and compute it once.

    @harness.cached
    def mel(self, index): ...

    A dataset, or its class, has each item kept as it is before the first random member of its
    Compose. All workers, epochs and ranks of a job on one machine share the results, and each call
    gets a copy of its own. They may take `limit` bytes. By default, all cached functions together
    take up to half of the free memory or disk. What does not fit is computed each time.
    """
    if limit is not None:
        if not isinstance(limit, Real) or not 0 <= limit < math.inf:
            raise CacheError(f"limit must be a number of bytes, such as 8e9, not {limit!r}.")
        limit = min(int(limit), sys.maxsize)
    if target is None:
        return partial(cached, limit=limit)
    if isinstance(target, CachedFunction):
        return target
    if isinstance(target, staticmethod):
        return staticmethod(cached(target.__func__, limit=limit))
    if isinstance(target, type):
        return _with_cached_items(target, limit)
    if callable(target):
        function = CachedFunction(target, limit)
        if kind := _finished_class_of(target):
            function.become_method_of(kind, existing=True)
        return function
    if not hasattr(type(target), "__getitem__"):
        raise CacheError(
            f"a {type(target).__name__} cannot be cached. Give a function, a method, or a dataset "
            "with __getitem__."
        )
    from loaderbench.loaders.cache.datasets import cached_dataset

    return cached_dataset(target, limit)


def _with_cached_items(kind: Any, limit: int | None) -> Any:
    """Make a dataset's class give its items from the cache."""
    require_indexed(kind)
    if not isinstance(vars(kind).get("__getitem__"), CachedItems):
        items = CachedItems(kind.__getitem__, limit, kind.__name__)
        try:
            kind.__getitem__ = items
        except TypeError:
            raise CacheError(f"the class {kind.__name__} is built in. Cache an instance.") from None
        items.become_method_of(kind, existing=True)
    return kind


def _finished_class_of(function: Any) -> type | None:
    """Find the class that has this method already, as in `Clips.mel = cached(Clips.mel)`."""
    if type(function) is not FunctionType:
        return None
    *outer, name = function.__qualname__.split(".")
    found: Any = sys.modules.get(function.__module__)
    for part in outer:
        found = getattr(found, part, None)
    return found if isinstance(found, type) and vars(found).get(name) is function else None
