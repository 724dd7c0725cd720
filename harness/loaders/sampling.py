"""Reading which items a loader visits, and copying it to visit some of them."""

import copy
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from harness.loaders import LoaderError

_PROBES = 4  # passes over a sampler of an unknown kind


@dataclass(frozen=True)
class Visit:
    """The indices of an epoch, and whether their order changes between epochs."""

    indices: Sequence[Any]
    shuffled: bool = False
    generator: torch.Generator | None = None


def visit_of(loader: Any) -> Visit:
    if isinstance(loader.dataset, IterableDataset):
        raise _refusal(
            "its dataset is iterable, so it has no indices to share out",
            "Use a map-style dataset, or build a loader over its own files for each device",
        )
    sampler = sampler_of(loader)
    if _behaves_as(sampler, SequentialSampler):
        return Visit(range(len(sampler)))
    if _behaves_as(sampler, SubsetRandomSampler):
        return Visit(_listed(sampler.indices), True, sampler.generator)
    if isinstance(sampler, WeightedRandomSampler):
        raise _refusal("its weighted sampler draws from all items, and a shard has only some")
    if _behaves_as(sampler, RandomSampler):
        if sampler.replacement or len(sampler) != len(sampler.data_source):
            raise _refusal("its sampler draws other items each epoch (replacement, num_samples)")
        return Visit(range(len(sampler)), True, sampler.generator)
    if isinstance(sampler, Sequence | np.ndarray | torch.Tensor):
        return Visit(_listed(sampler))
    return _probe(sampler, loader.generator)


def sampler_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else _batcher(loader).sampler


def _probe(sampler: Any, generator: torch.Generator | None) -> Visit:
    """Learn from a few passes whether a sampler keeps its items, and their order."""
    name = type(sampler).__name__
    if hasattr(sampler, "set_epoch"):
        raise _refusal(f"its {name} picks a rank's or an epoch's items itself")
    if not isinstance(sampler, Sized):
        raise _refusal(f"its {name} has no length", "Give the sampler a __len__")
    first, *others = (_listed(islice(sampler, len(sampler))) for _ in range(_PROBES))  # type: ignore[call-overload]
    if all(other == first for other in others):
        return Visit(first)
    if isinstance(first[0], list) or any(Counter(other) != Counter(first) for other in others):
        raise _refusal(f"its {name} draws other items each epoch")
    # Sorted, so that every rank cuts the same slices.
    return Visit(sorted(first), True, getattr(sampler, "generator", generator))


def restricted(loader: Any, visit: Visit) -> Any:
    """A copy of the loader, of its own class and settings, that makes this visit."""
    sampler: Any = visit.indices
    if visit.shuffled:
        sampler = SubsetRandomSampler(visit.indices, visit.generator)
    # A subclass may take any arguments, and DataLoader forbids setting these attributes.
    twin = copy.copy(loader)
    state = vars(twin)
    state["sampler"] = sampler
    if loader.batch_sampler is not None:
        batcher = _batcher(loader)
        state["batch_sampler"] = _over(batcher, sampler)
        if batcher is not loader.batch_sampler:
            state["batch_sampler"] = _over(loader.batch_sampler, state["batch_sampler"])
    running = [name for name, value in state.items() if isinstance(value, _BaseDataLoaderIter)]
    state.update(dict.fromkeys(running))
    for name in set(running) - {"_iterator"}:  # torch starts that one again itself
        # A subclass that started its workers when it was built: ours start at the first batch.
        state[name] = chain.from_iterable(map(DataLoader.__iter__, repeat(copy.copy(twin))))
    return twin


def _batcher(loader: Any) -> Any:
    """The loader's BatchSampler, which may sit in a wrapper that only repeats it."""
    outer = loader.batch_sampler
    if _behaves_as(outer, BatchSampler):
        return outer
    wraps_only = list(getattr(outer, "__dict__", ())) == ["sampler"]
    if wraps_only and _behaves_as(outer.sampler, BatchSampler):
        return outer.sampler
    raise _refusal(
        f"its batch sampler ({type(outer).__name__}) groups items by rules of its own",
        "Use batch_size with a sampler, or build a loader for each device",
    )


def _over(wrapper: Any, sampler: Any) -> Any:
    wrapper = copy.copy(wrapper)
    wrapper.sampler = sampler
    return wrapper


def _behaves_as(sampler: Any, kind: Any) -> bool:
    return getattr(type(sampler), "__iter__", None) is kind.__iter__


def _listed(indices: Any) -> list[Any]:
    return [index.tolist() if hasattr(index, "tolist") else index for index in indices]


def _refusal(reason: str, remedy: str = "Build a loader and sampler for each device") -> Exception:
    return LoaderError(f"cannot split this loader faithfully: {reason}. {remedy}.")
