"""`harness.DataLoader` is torch's DataLoader, with batches in shared memory that is used again."""

from typing import Any, TypeVar

import torch
from torch.utils import data

from loaderbench.loaders import memfd
from loaderbench.loaders.context import ReusingContext, is_standard
from loaderbench.loaders.rows import gather_rows

# The oldest and the newest torch against which the loader was checked.
KNOWN_TORCH = (2, 2), (2, 16)
Item = TypeVar("Item", covariant=True)
_torchs_context: Any = vars(data.DataLoader)["multiprocessing_context"]


def knows_this_torch() -> bool:
    """Whether the installed torch is a release whose private parts we have checked."""
    oldest, newest = KNOWN_TORCH
    major, minor, *_ = torch.__version__.split(".")
    return oldest <= (int(major), int(minor)) <= newest


def can_reuse_memory() -> bool:
    """Whether this torch and this system allow workers to send batches in blocks."""
    return knows_this_torch() and memfd.is_available()


class DataLoader(data.DataLoader[Item]):
    """torch's DataLoader, only faster. It has the same arguments, and gives the same batches.

    The workers, samplers and seeds are torch's own. But a worker writes each batch into shared
    memory that it uses again once the batch is dropped, where torch maps new memory every time.
    Small rows of a TensorDataset are gathered in one call.
    """

    @property
    def multiprocessing_context(self) -> Any:
        """Return the user's context, wrapped so that its workers reuse memory if they can."""
        chosen = _torchs_context.fget(self)
        if self.num_workers and is_standard(chosen) and can_reuse_memory():
            return ReusingContext(chosen)
        return chosen

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _torchs_context.fset(self, context.base if type(context) is ReusingContext else context)

    def _get_iterator(self) -> Any:
        """Return torch's iterator, which gathers rows at once if it has no workers."""
        iterator: Any = super()._get_iterator()
        if knows_this_torch() and hasattr(iterator, "_dataset_fetcher"):  # it has no workers
            gather_rows(iterator._dataset_fetcher)
        return iterator

    def __repr__(self) -> str:
        return f"<harness.{type(self).__name__} with {self.describe_workers()}>"

    def describe_workers(self) -> str:
        """Say how it loads, as in "2 worker processes"."""
        if not self.num_workers:
            return "no workers"
        workers = f"{self.num_workers} worker process{'es' if self.num_workers > 1 else ''}"
        if type(self.multiprocessing_context) is not ReusingContext:
            return f"{workers} of plain torch"
        return workers
