"""This package holds two faster loaders and a cache, and splits a loader across devices."""

from importlib import import_module
from typing import Any

from loaderbench.errors import UserError

# `harness` has these names too. Here they serve a user who has a module of that name.
_HOMES = {"DataLoader": "processes", "ThreadedDataLoader": "threaded", "cached": "cache.declaring"}


class LoaderError(UserError, ValueError):
    """A loader cannot be built, split or timed as asked. This is a ValueError, as torch's are."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
