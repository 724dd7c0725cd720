"""The loaders inside a loader: a shard holds one, and a multi-session loader one a session."""

from collections.abc import Iterator
from typing import Any

# A longer container holds indices or data, not loaders.
LONGEST = 2000


def is_loader(value: Any) -> bool:
    """An object that can be looped over, and is no container, dataset or running iterator."""
    kind = type(value)
    others = "__getitem__", "__next__"
    return (
        hasattr(kind, "__iter__")
        and not any(hasattr(kind, name) for name in others)
        and hasattr(value, "__dict__")
    )


def members(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Each loader, `value` included, that has a dataset and no other loader inside it."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    inner = []
    if is_loader(value):
        for name, held in vars(value).items():
            parts = held.values() if isinstance(held, dict) else held
            if not isinstance(held, dict | list | tuple) or len(held) > LONGEST:
                parts = [held]
            if name != "dataset" and not name.endswith("sampler"):
                inner += [loader for part in parts for loader in members(part, seen)]
        yield from inner or ([value] if "dataset" in vars(value) else [])


def setting(loader: Any, name: str, default: int = 0) -> int:
    """A count such as `num_workers`, which a loader may lack or leave as None."""
    value = getattr(loader, name, None)
    return value if isinstance(value, int) else default
