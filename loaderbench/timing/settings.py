"""The settings of a DataLoader, as a report shows them."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loaderbench.loaders.introspection import datasets_in, is_ours, samplers_of, setting
from loaderbench.timing.result import Result

_MOST_COLUMNS = 9  # members of a tuple that are looked at. A longer one holds items, not columns


@dataclass(frozen=True)
class LoaderSettings(Result):
    """The arguments of a DataLoader that bear on its speed, and facts of its dataset."""

    type: str
    dataset: str
    length: int | None  # of the dataset; None for a stream
    batches: int | None  # in an epoch
    batch_size: int | None
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory: bool
    stream: bool
    default_collate: bool
    in_memory: bool  # the dataset holds an array or a table with a row for each item
    threads: bool = False  # whether its workers are threads, and not processes
    needs_set_epoch: bool = False  # its sampler shuffles by the epoch that it is told
    reuses_memory: bool = False  # it is harness.DataLoader, or loads as that does


def settings_of(source: Any) -> LoaderSettings:
    """Read the settings of a DataLoader, or of torch's iterator, which has them privately."""

    def get(name: str) -> Any:
        return getattr(source, name, getattr(source, f"_{name}", None))

    dataset, index_sampler = get("dataset"), get("index_sampler")
    is_stream = isinstance(dataset, sys.modules["torch.utils.data"].IterableDataset)
    items = batches = None
    if not is_stream:  # a stream may have to be read to learn its length
        with suppress(Exception):
            items, batches = len(dataset), len(index_sampler)
    *_, innermost = dataset, *datasets_in(dataset)
    return LoaderSettings(
        type="DataLoader" if hasattr(source, "__next__") else type(source).__name__,
        dataset=type(innermost).__name__,
        length=items,
        batches=batches,
        batch_size=get("batch_size") or setting(index_sampler, "batch_size") or None,
        num_workers=get("num_workers") or 0,
        prefetch_factor=get("prefetch_factor"),
        persistent_workers=bool(get("persistent_workers")),
        pin_memory=bool(get("pin_memory")),
        stream=is_stream,
        default_collate=getattr(get("collate_fn"), "__name__", "") == "default_collate",
        in_memory=items is not None and _most_rows_held(innermost) >= items,
        threads=bool(get("uses_threads")),
        needs_set_epoch=any(map(_needs_set_epoch, samplers_of(source))),
        reuses_memory=is_ours(source),
    )


def _needs_set_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and vars(sampler).get("shuffle") is True


def _most_rows_held(dataset: Any) -> int:
    """Return the rows of the longest table that a dataset is, or holds, also within a tuple."""
    held = [dataset, *getattr(dataset, "__dict__", {}).values()]
    columns = [column for one in held if type(one) is tuple for column in one[:_MOST_COLUMNS]]
    return max(map(_rows, held + columns))


def _rows(value: Any) -> int:
    """Return the length of an array with two axes or more, and 0 for anything else."""
    with suppress(Exception):
        if hasattr(type(value), "shape") and len(value.shape) > 1:
            return int(value.shape[0])
    return 0
