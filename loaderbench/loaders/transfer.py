"""These functions put batches on a device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from loaderbench.batches import map_leaves, pinned
from loaderbench.stages import stage


def on_device(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Yield each batch on the device. For CUDA, the next is copied in the meantime."""
    if device.type == "cuda":
        return _overlapped(batches, device)
    return (_moved(batch, device, lambda tensor: tensor.to(device)) for batch in batches)


def _moved(batch: Any, device: torch.device, send: Callable[[Any], Any]) -> Any:
    """Return the batch with `send` applied to its tensors, and `to(device)` to other objects."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf)
        return leaf.to(device) if hasattr(type(leaf), "to") else leaf

    with stage("transfer"):
        return map_leaves(move, batch, "to")


def _overlapped(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Copy the next batch on a stream of our own, while the GPU works on this one."""
    stream = torch.cuda.Stream(device)

    def start(batch: Any) -> tuple[Any, list[torch.Tensor], Any]:
        copies = []

        def send(tensor: torch.Tensor) -> torch.Tensor:
            if not can_copy_ahead(tensor):
                return tensor.to(device)
            with torch.cuda.stream(stream):
                copies.append(tensor.to(device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(device), stage("pin"):
            batch = pinned(batch)
        return _moved(batch, device, send), copies, stream.record_event()

    for batch, copies, copied in one_ahead(map(start, _drawn_on(device, batches))):
        consumer = torch.cuda.current_stream(device)
        consumer.wait_event(copied)
        for tensor in copies:
            # Or a later copy could reuse this memory while queued kernels still read it.
            tensor.record_stream(consumer)
        yield batch


def can_copy_ahead(tensor: torch.Tensor) -> bool:
    """Whether a tensor may be copied on a stream other than the consumer's.

    The consumer's stream may still be writing one that is on a GPU. And the copy needs
    `record_stream`, which torch lacks for sparse, nested and quantized tensors.
    """
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return tensor.is_cpu and is_dense


def _drawn_on(device: torch.device, batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches, and draw the first with `device` current, as pinning will use that."""
    with torch.cuda.device(device):
        first = list(islice(rest := iter(batches), 1))
    if first:
        yield first.pop()
        yield from rest


def one_ahead(values: Iterator[Any]) -> Iterator[Any]:
    """Yield each value once the next is under way. An error still comes in its own turn."""
    ready = list(islice(values, 1))
    while ready:
        try:
            ready.extend(islice(values, 1))
        except Exception:
            yield ready.pop()
            raise
        yield ready.pop(0)
