"""Caching a function that is defined already, as `run --cache` would have. This is for a fork."""

import gc
from types import FunctionType
from typing import Any

from loaderbench.loaders.cache.declaring import cached
from loaderbench.loaders.cache.functions import CachedFunction
from loaderbench.loaders.introspection import datasets_in
from loaderbench.timing.cacheable import Cacheable


def cache_for_good(found: Cacheable, dataset: Any, limit: int | None) -> None:
    """Put a cached function in the place of the one that was `found`. That cannot be undone."""
    parts = list(datasets_in(dataset))
    gc.disable()
    gc.unfreeze()  # or what the fork has inherited could not be found
    try:
        if found.is_dataset:
            for kind in {type(part) for part in parts if type(part).__name__ == found.name}:
                cached(kind, limit=limit)
        else:
            _replace_everywhere(found, limit)
    finally:
        gc.freeze()
        gc.enable()


def _replace_everywhere(found: Cacheable, limit: int | None) -> None:
    """Replace a function in its class, or else in each module and dataset that has it."""
    everything = gc.get_objects()
    for function in everything:
        if type(function) is not FunctionType or function.__code__.co_filename != found.file:
            continue
        code = function.__code__
        if getattr(code, "co_qualname", code.co_name) != found.function:
            continue
        replacement = CachedFunction(function, limit)
        classes = (one for one in everything if issubclass(type(one), type))
        if kind := next((one for one in classes if vars(one).get(code.co_name) is function), None):
            setattr(kind, code.co_name, replacement)
            replacement.become_method_of(kind, existing=True)
            continue
        own = vars(replacement)
        for holder in gc.get_referrers(function):
            if type(holder) is dict and holder is not own:
                holder.update({name: replacement for name in holder if holder[name] is function})
