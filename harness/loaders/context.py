"""A multiprocessing context whose workers hand their batches over in memory that is used again.

torch's iterator takes its queues and processes from the loader's context, so nothing of torch's
is replaced. Libraries that rebuild a loader from its arguments, as accelerate does, pass it on.
"""

import multiprocessing
import multiprocessing.queues
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from harness.loaders.blocks import Borrower, Pool
from harness.loaders.parcels import LARGE, Parcel, pack, unpack

_pool: Pool | None = None  # in a worker


class ReusingContext(BaseContext):
    """Starts processes as `base` does, or by the default method if that is None."""

    def __init__(self, base: BaseContext | None) -> None:
        self.base = base

    def get_context(self, method: str | None = None) -> Any:
        return (self.base or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.base or multiprocessing).get_start_method(allow_none)

    def Process(self, *, target: Callable[..., None], **arguments: Any) -> Any:
        return self.get_context().Process(target=partial(_work, target), **arguments)

    def Queue(self, maxsize: int = 0) -> Any:
        return _Queue(maxsize, ctx=self.get_context())


class _Queue(multiprocessing.queues.Queue):
    """What a worker puts into it travels as a parcel."""

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if _pool is not None:
            try:
                obj = pack(obj, _pool)
            except Exception:  # torch would print it, and wait for the batch for ever
                number, _ = obj
                obj = number, ExceptionWrapper(where="while sending a batch from its worker")
        super().put(obj, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        received = super().get(block, timeout)
        if type(received) is not Parcel:
            return received
        borrowers = vars(self).setdefault("_borrowers", defaultdict(Borrower))
        return unpack(received, borrowers[received.worker])


def _work(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    global _pool
    _pool = Pool()
    # torch documents this table as the way to change default_collate. It is this worker's copy.
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = partial(_stack, _pool)
    loop(*args, **kwargs)


def _stack(pool: Pool, items: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    """Stack tensors as a worker of torch's does, but into a block and not into new memory."""
    first = items[0]
    if first.layout != torch.strided or first.is_nested or first.is_quantized or not first.is_cpu:
        return collate_tensor_fn(items, collate_fn_map=collate_fn_map)
    nbytes = sum(item.numel() for item in items) * first.element_size()
    if nbytes >= LARGE:
        storage = pool.take(nbytes)
    else:
        storage = torch.from_numpy(np.empty(nbytes, np.uint8)).untyped_storage()
    out = first.new(storage).resize_(len(items), *first.size())
    return torch.stack(list(items), 0, out=out)
