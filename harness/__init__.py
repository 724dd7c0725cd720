"""Time any dataloader, split it across devices, or replace it with a faster one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.loaders.processes import DataLoader
    from harness.loaders.split import split_dataloader
    from harness.loaders.threaded import ThreadedDataLoader
    from harness.stages import stage
    from harness.timing.benchmark import benchmark
    from harness.timing.compare import compare
    from harness.timing.diagnose import diagnose
    from harness.timing.watch import watch

__all__ = [
    "DataLoader",
    "ThreadedDataLoader",
    "benchmark",
    "compare",
    "diagnose",
    "split_dataloader",
    "stage",
    "watch",
]

# Imported on first use, so that `import harness` does not import torch.
_HOMES = {
    "DataLoader": "harness.loaders.processes",
    "ThreadedDataLoader": "harness.loaders.threaded",
    "benchmark": "harness.timing.benchmark",
    "compare": "harness.timing.compare",
    "diagnose": "harness.timing.diagnose",
    "split_dataloader": "harness.loaders.split",
    "stage": "harness.stages",
    "watch": "harness.timing.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
