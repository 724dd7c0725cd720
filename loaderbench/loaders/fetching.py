"""These classes make one batch on threads."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from loaderbench import clock
from loaderbench.batches import pinned
from loaderbench.loaders.buffers import Assembly, Buffers, collate_contiguous
from loaderbench.loaders.introspection import reads_in_bulk
from loaderbench.loaders.rows import Rows, can_gather, collates_by_default, finished
from loaderbench.stages import for_batch, stage

_PARSER_RETRIES = 3  # the clash is rare, so an error that comes more often is the dataset's own


class BatchOrder(NamedTuple):
    """The number and the indices of a batch that is to be made."""

    number: int  # in its epoch
    indices: list[Any]


class Fetcher:
    """Loads and collates items as its loader says. All batches of an epoch share one."""

    def __init__(self, loader: Any) -> None:
        self._batched = loader.batch_sampler is not None
        self.gathers = self._batched and can_gather(loader.dataset, loader.collate_fn)
        self.in_place = collates_by_default(loader)
        self._dataset, self._collate_fn = loader.dataset, loader.collate_fn
        if self.gathers:
            self._dataset, self._collate_fn = Rows(loader.dataset), finished
        elif self.in_place:
            self._collate_fn = collate_contiguous
        self.pin = loader.pin_memory and torch.cuda.is_available()
        self.in_bulk = self._batched and reads_in_bulk(self._dataset)
        self.progress = threading.Event()  # set whenever a batch is done
        self.key = object()  # with a batch's number, it names the batch to the stage timers
        self.buffers = Buffers(self.pin)
        self.turn = threading.Lock()

    def fetch(self, indices: list[Any]) -> Any:
        """Load the items at these indices. An error says at which index it arose."""
        items: list[Any] = []
        dataset: Any = self._dataset
        try:
            with stage("fetch"):
                if self.in_bulk:
                    return dataset.__getitems__(indices)
                for index in indices:
                    items.append(_item(dataset, index))
        except Exception as error:
            where = f"indices {indices}" if self.in_bulk else f"index {indices[len(items)]}"
            _annotate(error, f"while loading the dataset's {where}")
            raise
        return items

    def batchify(self, items: Any, assembly: Assembly | None = None) -> Any:
        """Collate the items, through the `assembly` that holds them if given, and pin them."""
        with stage("batchify"):
            collate = assembly.finish if assembly else self._collate_fn
            batch = collate(items if self._batched else items[0])
        if not self.pin:
            return batch
        with stage("pin"):
            return pinned(batch)


class BatchJob:
    """One batch in the making. Once `done` is set, it has its `batch` or its `error`."""

    def __init__(self, fetcher: Fetcher, order: BatchOrder, whole: bool) -> None:
        self.order, self.done = order, threading.Event()
        self.batch: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0  # of work, over all threads
        self._fetcher, self._lock = fetcher, threading.Lock()
        self._key, self._indices = (fetcher.key, order.number), order.indices
        self._left = len(self._indices)
        self._items: list[Any] = [None] * self._left
        self._errors: dict[int, BaseException] = {}
        in_place = fetcher.in_place and not whole
        self._assembly = Assembly(fetcher.buffers, self._left) if in_place else None

    def load_all(self) -> None:
        """Load and collate the whole batch on this thread."""
        self._finish(lambda: self._fetcher.fetch(self._indices))

    def load_all_in_turn(self) -> None:
        """Load the batch while no other thread loads. Tiny items would only fight for the GIL."""
        with self._fetcher.turn:
            self.load_all()

    def load_one(self, position: int) -> None:
        """Load one item of the batch. The thread that loads the last also collates them."""
        start = clock.now()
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
            self.seconds += clock.now() - start
            self._left -= 1
            last = self._left == 0
        if last:
            self._finish(self._gathered)

    def _gathered(self) -> list[Any]:
        """Return the items that the threads loaded, or raise the first one's error."""
        if self._errors:
            raise self._errors[min(self._errors)]  # the one that a plain loop would meet
        return self._items

    def _finish(self, items: Callable[[], Any]) -> None:
        """Collate what `items` returns, keep the batch or the error, and set `done`."""
        start = clock.now()
        try:
            with for_batch(self._key):
                self.batch = self._fetcher.batchify(items(), self._assembly)
        except BaseException as error:
            self.error = error
        self._items, self._assembly = [], None
        self.seconds += clock.now() - start
        self.done.set()
        self._fetcher.progress.set()


def _item(dataset: Any, index: Any) -> Any:
    """Return `dataset[index]`, trying again after one fault of Python's own.

    Two threads in np.load can trip Python 3.11.7's parser, which reads a file's header.
    """
    for _ in range(_PARSER_RETRIES):
        try:
            return dataset[index]
        except SystemError as error:
            if "AST constructor recursion depth mismatch" not in str(error):
                raise
    return dataset[index]


def _annotate(error: Exception, where: str) -> None:
    """Add `where` to an error: to its message if that is plain text, and else as a note."""
    plain = type(error).__str__ is BaseException.__str__
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({where})",)
    else:
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), where]  # 3.10 has no add_note
