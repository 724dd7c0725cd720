"""Waiting for CUDA, so that the GPU's work counts for the stage that queued it."""

import sys
from collections.abc import Collection
from typing import Any

from loaderbench.batches import is_tensor, leaves


def uses_cuda() -> bool:
    return (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized()


def cuda_devices(batch: Any) -> set[Any]:
    """Return the CUDA devices on which the tensors of a batch lie."""
    found = leaves(batch, repeats=0) if uses_cuda() else ()
    return {leaf.device for _, leaf in found if is_tensor(leaf) and leaf.is_cuda}


def finish_cuda(devices: Collection[Any]) -> None:
    """Wait until these devices, or else the current one, have done their work.

    Only their current streams are waited for: a loader may be copying ahead on another.
    """
    for device in devices or ([None] if uses_cuda() else []):
        sys.modules["torch"].cuda.current_stream(device).synchronize()
