"""Caching a function that is defined already, as `run --cache` would have. This is for a fork."""

import sys
from types import FunctionType
from typing import Any

from loaderbench.loaders.cache import identities
from loaderbench.loaders.cache.declaring import cached
from loaderbench.loaders.cache.functions import CachedFunction
from loaderbench.loaders.introspection import datasets_in, is_users
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.calls import function_of


def cache_for_good(found: Cacheable, dataset: Any, limit: int | None) -> None:
    """Put a cached function in the place of the one that was `found`. That cannot be undone."""
    parts = list(datasets_in(dataset))
    owners = [*parts, *(held for part in parts for held in vars(part).values())]
    if found.is_dataset:
        classes = {type(part) for part in parts if type(part).__name__ == found.name}
        for kind in classes:
            cached(kind, limit=limit)
    else:
        classes = _replace_methods(found, owners, limit)
        _replace_functions(found, parts, limit)
    for owner in owners:
        if not classes.isdisjoint(type(owner).__mro__):
            identities.identify(owner, type(owner).__qualname__)


def _is_found(value: Any, found: Cacheable) -> bool:
    is_function = type(value) is FunctionType
    return is_function and function_of(value.__code__) == (found.file, found.function)


def _replace_methods(found: Cacheable, owners: list[Any], limit: int | None) -> set[type]:
    """Replace the function in each class of these objects that has it, and return those classes."""
    name, classes = found.function.rpartition(".")[2], set()
    for kind in {base for owner in owners for base in type(owner).__mro__}:
        method = vars(kind).get(name)
        if isinstance(method, staticmethod) and _is_found(method.__func__, found):
            setattr(kind, name, cached(method, limit=limit))
        elif method and _is_found(method, found):
            setattr(kind, name, replacement := CachedFunction(method, limit))
            replacement.become_method_of(kind)
            classes.add(kind)
    return classes


def _replace_functions(found: Cacheable, parts: list[Any], limit: int | None) -> None:
    """Replace the function in the user's modules, in the datasets, and in their Composes."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    holders = [names for names in modules if is_users(names.get("__file__") or "<frozen")]
    holders += map(vars, parts)
    places: list[tuple[Any, Any]] = [(holder, key) for holder in holders for key in holder]
    for held in (held for part in parts for held in vars(part).values() if callable(held)):
        if isinstance(members := getattr(held, "transforms", None), list):
            places += [(members, position) for position in range(len(members))]
    for holder, key in places:
        if _is_found(holder[key], found):
            holder[key] = CachedFunction(holder[key], limit)
