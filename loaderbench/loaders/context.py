"""A multiprocessing context whose workers hand their batches over in memory that is used again.

torch's iterator takes its queues and processes from the loader's context, so nothing of torch's
is replaced. Libraries that rebuild a loader from its arguments, as accelerate does, pass it on.
"""

import multiprocessing
import multiprocessing.queues
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import _DatasetKind
from torch.utils.data._utils.collate import default_collate_fn_map

from loaderbench.loaders.blocks import BlockPool, MappedBlocks
from loaderbench.loaders.messages import (
    PickledBatch,
    Storages,
    WorkerMessage,
    received_storages,
    unpack,
)
from loaderbench.loaders.recycling import Recycler
from loaderbench.loaders.rows import (
    gather_rows,
    is_default_collate,
    is_numpys_stack,
    reads_single_items,
    stacks_as_torch_does,
)
from loaderbench.loaders.stacking import ArrayStackingReader, BlockStacker, StackingReader

_SENDING = "while sending a batch from its worker"
_pool: BlockPool | None = None  # in a worker
_unsent: deque[Callable[[], None]] = deque()  # in a worker


class ReusingContext(BaseContext):
    """Starts processes as `base` does, or by the default method if that is None."""

    def __init__(self, base: BaseContext | None) -> None:
        self.base = base

    def get_context(self, method: str | None = None) -> Any:
        return (self.base or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self.base or multiprocessing).get_start_method(allow_none)

    def Process(self, *, target: Callable[..., None], **arguments: Any) -> Any:
        """Make a process. If it is a DataLoader's worker, its loop runs inside `_work`."""
        if getattr(target, "__name__", "") == "_worker_loop":  # torch's, or torchdata's
            target = partial(_work, target)
        return self.get_context().Process(target=target, **arguments)

    def Queue(self, maxsize: int = 0) -> Any:
        """Make a queue that carries a worker's batches in blocks."""
        queue = _MessageQueue(maxsize, ctx=self.get_context())
        if self.get_start_method() == "fork":
            queue.inherited = received_storages()
        return queue


def is_standard(context: Any) -> bool:
    """Whether a loader's `multiprocessing_context` starts workers in one of Python's own ways."""
    return context is None or type(context).__module__ == "multiprocessing.context"


def reuses_memory(iterator: Any) -> bool:
    """Whether one of torch's iterators got its workers from a `ReusingContext`."""
    return type(getattr(iterator, "_worker_result_queue", None)) is _MessageQueue


def ways_of_travel(iterator: Any) -> set[type]:
    """Return the set that gains the kind of `Memory` of each storage that this iterator gets."""
    return vars(iterator._worker_result_queue).setdefault("_ways", set())


class _MessageQueue(multiprocessing.queues.Queue):
    """A worker's batch is pickled when it is put, and sent when the worker asks for its next task.

    That comes at once. But the worker's loop has dropped the batch in between, so whatever still
    refers to one of its storages belongs to the dataset or to `collate_fn`.
    """

    inherited: Storages = {}

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """Pickle a worker's batch for the next `get` to send. Other processes send at once."""
        if _pool is None:
            return super().put(obj, block, timeout)
        number, _ = obj
        try:
            _unsent.append(partial(self._send, number, PickledBatch(obj, _pool)))
        except Exception:  # torch would print it, and wait for the batch for ever
            super().put((number, ExceptionWrapper(where=_SENDING)))

    def _send(self, number: Any, batch: PickledBatch) -> None:
        """Send a batch, or in its place the error that keeps it from being sent."""
        try:
            super().put(batch.message(self.inherited))
        except Exception:
            super().put((number, ExceptionWrapper(where=_SENDING)))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Send what this worker has put, then return the next value, with a batch unpacked."""
        while _unsent:
            _unsent.popleft()()
        message = super().get(block, timeout)
        if type(message) is not WorkerMessage:
            return message
        vars(self).setdefault("_ways", set()).update(map(type, message.storages))
        blocks = vars(self).setdefault("_blocks", defaultdict(MappedBlocks))
        recycler = vars(self).setdefault("_recycler", Recycler())
        return unpack(message, blocks[message.worker], self.inherited, recycler)


def _work(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Run a worker's loop. What is changed here is this worker's copy, and ends with it."""
    global _pool
    _pool = pool = BlockPool()
    stacker = BlockStacker(pool)
    if stacks_as_torch_does():  # torch documents this table as the way to change default_collate
        default_collate_fn_map[torch.Tensor] = stacker
    create = _DatasetKind.create_fetcher

    def create_fetcher(*arguments: Any) -> Any:
        fetcher: Any = create(*arguments)
        if gather_rows(fetcher) or not reads_single_items(fetcher):
            return fetcher
        if is_default_collate(fetcher.collate_fn):
            fetcher.dataset = StackingReader(fetcher.dataset, stacker)
        elif is_numpys_stack(fetcher.collate_fn):
            fetcher.dataset = ArrayStackingReader(fetcher.dataset, pool)
            fetcher.collate_fn = fetcher.dataset.collate
        else:
            return fetcher
        fetcher.fetch = partial(fetcher.dataset.fetch, fetcher.fetch)
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]
    loop(*args, **kwargs)
