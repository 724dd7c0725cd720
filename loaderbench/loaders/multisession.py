"""This knows experanto's datasets and multi-session loaders by their attributes, not by import."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any


def device_methods(dataset: Any) -> Iterator[tuple[Any, str, str]]:
    """Yield each device of a ChunkDataset, with a method that is worth timing and its stage."""
    devices = getattr(vars(dataset).get("_experiment"), "devices", None)
    for device in devices.values() if isinstance(devices, dict) else ():
        encoded = any(
            getattr(trial, "encoded", False) is True or "Encoded" in type(trial).__name__
            for trial in getattr(device, "trials", ())
        )
        yield device, "interpolate", "decode" if encoded else "read"
        yield device, "rescale_frame", "transform"


def is_cycler(loader: Any) -> bool:
    """Whether it takes turns among its sessions' loaders, and so waits for ever on an empty one."""
    return isinstance(getattr(loader, "loaders", None), Mapping) and bool(loader.loaders)


def session_loaders(loader: Any) -> Mapping[str, Any] | None:
    """Return the loader of each session, or None unless each has a dataset of its own."""
    if is_cycler(loader):
        return loader.loaders
    joined = hasattr(loader, "session_indices")
    return None if joined else getattr(loader, "session_dataloaders", None)


def with_session_loaders(loader: Any, loaders: Mapping[str, Any]) -> Any:
    """Return a multi-session loader like this one, over other loaders for its sessions."""
    if is_cycler(loader):
        return type(loader)(loaders)
    replaced = {id(loader.session_dataloaders): loaders, id(loader.dataset): loader.dataset}
    return copy.deepcopy(loader, replaced)


def session_datasets(loader: Any) -> dict[str, Any] | None:
    """Return each session's dataset from a loader that joins them, and None from any other."""
    if not hasattr(loader, "session_dataloaders"):
        return None
    return dict(zip(loader.dataset.session_names, loader.dataset.datasets, strict=True))


def with_session_datasets(loader: Any, datasets: Mapping[str, Any]) -> Any:
    """Return a multi-session loader like this one, over other datasets for its sessions."""
    names = "batch_size", "shuffle", "num_workers", "pin_memory", "drop_last", "seed"
    settings = {name: getattr(loader, name) for name in names}
    joined = type(loader.dataset)(list(datasets.values()), list(datasets))
    return type(loader)(joined, **settings, **loader.kwargs)
