"""Putting batches on a device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from harness.batches import map_leaves, pinned
from harness.stages import for_batch, stage


def on_device(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    if device.type == "cuda":
        return _overlapped(batches, device)
    return (_moved(n, batch, device, lambda t: t.to(device)) for n, batch in enumerate(batches))


def _moved(number: int, batch: Any, device: torch.device, send: Callable[[Any], Any]) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf)
        return leaf.to(device) if hasattr(type(leaf), "to") else leaf

    with for_batch(number), stage("transfer"):
        return map_leaves(move, batch, "to")


def _overlapped(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Copy the next batch on a stream of our own, while the GPU works on this one."""
    stream = torch.cuda.Stream(device)

    def start(number: int, batch: Any) -> tuple[Any, list[torch.Tensor], Any]:
        copies = []

        def send(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:  # work on the consumer's stream may still be writing it
                return tensor.to(device)
            with torch.cuda.stream(stream):
                copies.append(tensor.to(device, non_blocking=True))
            return copies[-1]

        with torch.cuda.device(device), for_batch(number), stage("pin"):
            batch = pinned(batch)
        return _moved(number, batch, device, send), copies, stream.record_event()

    for batch, copies, copied in one_ahead(start(*each) for each in enumerate(batches)):
        consumer = torch.cuda.current_stream(device)
        consumer.wait_event(copied)
        for tensor in copies:
            # Or a later copy could reuse this memory while queued kernels still read it.
            tensor.record_stream(consumer)
        yield batch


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
