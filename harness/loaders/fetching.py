"""Making one batch: from a map-style dataset, from arrays in memory, or from streams."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)

from harness.batches import pinned
from harness.loaders.buffers import Assembly, Buffers
from harness.loaders.generators import Generators
from harness.loaders.introspection import reads_in_bulk
from harness.loaders.workers import Worker, current
from harness.stages import for_batch, stage

Order = tuple[int, list[Any], int]  # a batch's number, its indices, and how many are padding
_LARGE_ROW = 65_536  # bytes; larger ones are quicker when threads copy them into recycled memory


class Exhausted(Exception):
    """Every stream has ended."""


class Fetcher:
    """What the threads of one epoch share. It refers to no iterator, so that one can be dropped."""

    def __init__(self, loader: Any, workers: Sequence[Worker]) -> None:
        self.workers, self.collate_fn = workers, loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.pin = loader.pin_memory and torch.cuda.is_available()
        self.in_bulk = self.batched and reads_in_bulk(loader.dataset)
        self.in_place = self.batched and loader.collate_fn is default_collate
        # Whole batches go to the workers in turn, as in torch, where it may matter which has one.
        self.dealt = bool(loader.worker_init_fn) or not loader.in_order
        plain = loader.collate_fn in (default_collate, default_convert)
        self.keeps = plain and not (self.in_bulk or self.dealt)  # the items that the check loaded
        self.progress = threading.Event()  # set whenever a batch is done
        self.key = object()  # with a batch's number, it names the batch to the stage timers
        self.buffers = Buffers(self.pin)
        self.turn = threading.Lock()
        self.batch_of: dict[int, int] = {}  # for the stage timers of the check's items
        self.ready: dict[int, tuple[Any, Any]] = {}  # the check's items, by the index's identity

    def fetch(self, indices: list[Any]) -> Any:
        items: list[Any] = []
        worker = current.worker or self.workers[0]
        dataset, outer, current.info = worker.dataset, current.info, worker.info
        try:
            with stage("fetch"):
                if self.in_bulk:
                    return dataset.__getitems__(indices)
                if not self.ready:
                    for index in indices:
                        items.append(dataset[index])
                for index in indices[len(items) :]:
                    ready = self.ready.pop(id(index), None)
                    items.append(ready[1] if ready else dataset[index])
        except Exception as error:
            where = f"indices {indices}" if self.in_bulk else f"index {indices[len(items)]}"
            _annotate(error, f"while loading the dataset's {where}")
            raise
        finally:
            current.info = outer
        return items

    def try_out(self, index: Any) -> Any:
        """One item for the check, through the user's collate_fn too: threads share that as well."""
        with for_batch((self.key, self.batch_of.pop(id(index), None))):
            items = self.fetch([index])
            return items[0] if self.keeps else self.collate_fn(items if self.batched else items[0])

    def batchify(self, items: Any, assembly: Assembly | None = None) -> Any:
        with stage("batchify"):
            collate = assembly.finish if assembly else self.collate_fn
            batch = collate(items if self.batched else items[0])
        if not self.pin:
            return batch
        with stage("pin"):
            return pinned(batch)


class Gatherer(Fetcher):
    """Takes all rows of a batch from each array in one call."""

    def __init__(self, loader: Any, workers: Sequence[Worker]) -> None:
        super().__init__(loader, workers)
        subsets, self._source = _unwrapped(loader.dataset)
        self._maps = [np.asarray(subset.indices) for subset in subsets]
        self.collate_fn = lambda found: (
            default_collate(list(found)) if type(found) is tuple else found
        )

    @staticmethod
    def takes(loader: Any) -> bool:
        _, source = _unwrapped(loader.dataset)
        plain = loader.batch_sampler is not None and loader.collate_fn is default_collate
        return plain and not loader.worker_init_fn and all(map(_has_small_rows, _arrays(source)))

    def fetch(self, indices: list[Any]) -> Any:
        rows = np.array(indices) if indices and isinstance(indices[0], int | np.integer) else None
        if rows is not None and all(_is_index(each) for each in (rows, *self._maps)):
            try:
                with stage("fetch"):
                    for chosen in self._maps:
                        rows = chosen[rows]
                    found = [_take(array, rows) for array in _arrays(self._source)]
                return found if isinstance(self._source, TensorDataset) else found[0]
            except IndexError:
                pass  # the plain way names the index
        return tuple(super().fetch(indices))


def _unwrapped(dataset: Any) -> tuple[list[Subset], Any]:
    subsets = []
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        if type(dataset).__getitems__ is not Subset.__getitems__:
            break
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def _arrays(source: Any) -> Sequence[Any]:
    plain = getattr(type(source), "__getitem__", None) is TensorDataset.__getitem__
    return source.tensors if plain and not hasattr(source, "__getitems__") else [source]


def _has_small_rows(array: Any) -> bool:
    if type(array) is np.ndarray:
        plain = array.dtype.kind in "biufc" and array.dtype.isnative
    else:
        plain = type(array) is torch.Tensor and array.is_cpu and array.layout == torch.strided
        plain = plain and not (array.requires_grad or array.is_nested or array.is_quantized)
    return plain and array.ndim > 0 and array.nbytes < _LARGE_ROW * len(array)


def _is_index(rows: np.ndarray) -> bool:
    return rows.ndim == 1 and rows.dtype.kind in "iu"


def _take(array: Any, rows: np.ndarray) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.ascontiguousarray(array[rows]))
    index = torch.from_numpy(rows.astype(np.int64, copy=False))
    return (array.index_select(0, index) if rows.min() >= 0 else array[index]).contiguous()


class Streams(Fetcher):
    """Takes a batch from each worker's stream in turn, as torch does, but on one thread."""

    def __init__(self, loader: Any, workers: Sequence[Worker]) -> None:
        super().__init__(loader, workers)
        self.generators, self._drop_last = Generators(), loader.drop_last
        self._next: deque[tuple[Worker, Iterator[Any] | None]] = deque((w, None) for w in workers)

    @property
    def is_starting(self) -> bool:
        return any(stream is None for _, stream in list(self._next))

    def fetch(self, indices: list[Any]) -> Any:
        while self._next:
            worker, stream = self._next.popleft()
            with stage("fetch"), ExitStack() as undo:
                # Only while the consumer waits can a stream have the generators to itself.
                if worker.states and (stream is None or self.generators.were_seeded):
                    undo.enter_context(self.generators.borrowed(worker.states))
                if stream is None:
                    undo.enter_context(self.generators.watched())
                undo.callback(setattr, current, "info", current.info)
                current.info = worker.info
                stream = iter(worker.dataset) if stream is None else stream
                self._next.append((worker, stream))
                items = list(islice(stream, len(indices)))
            if len(items) < len(indices):
                self._next.pop()
            if len(items) == len(indices) or (items and not self._drop_last):
                return items
        raise Exhausted


def fetcher_for(loader: Any, workers: Sequence[Worker]) -> Fetcher:
    if isinstance(loader.dataset, IterableDataset):
        return Streams(loader, workers)
    return (Gatherer if Gatherer.takes(loader) else Fetcher)(loader, workers)


class Job:
    """One batch in the making. Once `done` is set, it has its `batch` or its `error`."""

    def __init__(self, fetcher: Fetcher, order: Order, whole: bool) -> None:
        self.order, self.done, self.begun = order, threading.Event(), False
        self.batch: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0  # of work, over all threads
        self._fetcher, self._lock = fetcher, threading.Lock()
        self._key, self._indices = (fetcher.key, order[0]), order[1]
        self._left = len(self._indices)
        self._items: list[Any] = [None] * self._left
        self._errors: dict[int, BaseException] = {}
        in_place = fetcher.in_place and not whole
        self._assembly = Assembly(fetcher.buffers, self._left) if in_place else None

    def load_all(self) -> None:
        self._finish(lambda: self._fetcher.fetch(self._indices))

    def load_all_in_turn(self) -> None:
        """For streams, and for tiny items, over which two threads would only fight for the GIL."""
        self.begun = True
        with self._fetcher.turn:
            self.load_all()

    def load_one(self, position: int) -> None:
        start = perf_counter()
        try:
            with for_batch(self._key):
                (item,) = self._fetcher.fetch([self._indices[position]])
                if self._assembly:
                    with stage("batchify"):
                        item = self._assembly.place(position, item)
            self._items[position] = item
        except BaseException as error:
            self._errors[position] = error
        with self._lock:
            self.seconds += perf_counter() - start
            self._left -= 1
            last = self._left == 0
        if last:
            self._finish(self._gathered)

    def _gathered(self) -> list[Any]:
        if self._errors:
            raise self._errors[min(self._errors)]  # the one that a plain loop would meet
        return self._items

    def _finish(self, items: Callable[[], Any]) -> None:
        start = perf_counter()
        try:
            with for_batch(self._key):
                self.batch = self._fetcher.batchify(items(), self._assembly)
        except BaseException as error:
            self.error = error
        self._items, self._assembly = [], None
        self.seconds += perf_counter() - start
        self.done.set()
        self._fetcher.progress.set()


def _annotate(error: Exception, where: str) -> None:
    """In the message where that is plain text; else in a note, as with a KeyError's key."""
    plain = type(error).__str__ is BaseException.__str__
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), where]  # 3.10 has no add_note
