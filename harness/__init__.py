"""Time any dataloader, split it across devices, cache its fixed work, or replace it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loaderbench.loaders.cache.declaring import cached
    from loaderbench.loaders.processes import DataLoader
    from loaderbench.loaders.split import split_dataloader
    from loaderbench.loaders.threaded import ThreadedDataLoader
    from loaderbench.stages import stage
    from loaderbench.timing.benchmark import benchmark
    from loaderbench.timing.compare import compare
    from loaderbench.timing.diagnose import diagnose
    from loaderbench.timing.watch import watch

__all__ = [
    "DataLoader",
    "ThreadedDataLoader",
    "benchmark",
    "cached",
    "compare",
    "diagnose",
    "split_dataloader",
    "stage",
    "watch",
]

# Imported on first use, so that `import harness` does not import torch.
_HOMES = {
    "DataLoader": "loaderbench.loaders.processes",
    "ThreadedDataLoader": "loaderbench.loaders.threaded",
    "benchmark": "loaderbench.timing.benchmark",
    "cached": "loaderbench.loaders.cache.declaring",
    "compare": "loaderbench.timing.compare",
    "diagnose": "loaderbench.timing.diagnose",
    "split_dataloader": "loaderbench.loaders.split",
    "stage": "loaderbench.stages",
    "watch": "loaderbench.timing.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
