"""This is the one module that looks inside a loader or copies it.

`benchmark` works without torch, so torch is imported only where a torch loader is at hand. So is
NumPy, as `run --cache` needs this module before the script has set its variables.
"""

import copy
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, repeat
from typing import Any

from loaderbench.loaders import LoaderError

LONGEST = 2000  # members. A longer container holds indices or data, not loaders
_NOT_USERS = (
    "<frozen",
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_PASSES = 4  # over a sampler of an unknown kind, so that a shuffle hardly repeats in all by chance


def is_torch_loader(value: Any) -> bool:
    """Whether it is a DataLoader that loads by torch's own iterators, and not on our threads."""
    kind = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
    return isinstance(value, kind) and not getattr(value, "uses_threads", False)


def is_ours(value: Any) -> bool:
    """Whether it is one of our loaders, or a loader or iterator whose workers reuse memory."""
    processes = sys.modules.get("loaderbench.loaders.processes")
    if isinstance(value, getattr(processes, "DataLoader", ())):
        return True
    context = sys.modules.get("loaderbench.loaders.context")
    if context is None:  # then nothing has made such workers
        return False
    chosen = getattr(value, "multiprocessing_context", None)
    return isinstance(chosen, context.ReusingContext) or context.reuses_memory(value)


def _is_loader(value: Any) -> bool:
    """Whether it can be looped over, and is no container, dataset or running iterator."""
    kind = type(value)
    others = "__getitem__", "__next__"
    return (
        hasattr(kind, "__iter__")
        and not any(hasattr(kind, name) for name in others)
        and hasattr(value, "__dict__")
    )


def is_one_shot(value: Any) -> bool:
    """Whether it is an iterator that cannot start again, as a generator is."""
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


def _held_by(loader: Any) -> Iterator[Any]:
    """Yield a loader's attributes but its dataset and samplers, with lists and dicts opened."""
    for name, held in vars(loader).items():
        if name == "dataset" or name.endswith("sampler"):
            continue
        if isinstance(held, dict | list | tuple) and len(held) <= LONGEST:
            yield from held.values() if isinstance(held, dict) else held
        else:
            yield held


def inner_loaders(value: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield each loader, `value` included, that has a dataset and no other loader inside it.

    A shard holds one, and a multi-session loader holds one for each session.
    """
    seen = set() if seen is None else seen
    if id(value) not in seen and _is_loader(value):
        seen.add(id(value))
        inner = [loader for part in _held_by(value) for loader in inner_loaders(part, seen)]
        yield from inner or ([value] if "dataset" in vars(value) else [])


def loaders_in(value: Any) -> Iterator[Any]:
    """Yield `value`, and every loader and node of torchdata's that it is made of."""
    found = {id(value): value} if hasattr(value, "__dict__") else {}
    waiting = list(found.values())
    while waiting:
        yield (loader := waiting.pop())
        for part in _held_by(loader):
            if id(part) not in found and (_is_loader(part) or is_node(part)):
                found[id(part)] = part
                waiting.append(part)


def is_node(value: Any) -> bool:
    """Whether it is a node of a torchdata.nodes pipeline."""
    return isinstance(value, getattr(sys.modules.get("torchdata.nodes"), "BaseNode", ()))


def samplers_of(loader: Any) -> Iterator[Any]:
    """Yield the loader's samplers that have attributes, and the samplers that those wrap."""
    seen, waiting = {id(loader)}, [loader]
    while waiting:
        for name, held in vars(waiting.pop()).items():
            if name.endswith("sampler") and hasattr(held, "__dict__") and id(held) not in seen:
                seen.add(id(held))
                waiting.append(held)
                yield held


def datasets_in(dataset: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the dataset and all that it wraps. `outer` has the ids of its wrappers, for cycles."""
    if id(dataset) not in outer and isinstance(getattr(dataset, "__dict__", None), dict):
        yield dataset
        one = vars(dataset).get("dataset", vars(dataset).get("__wrapped__"))
        several = vars(dataset).get("datasets")
        for inner in [one, *(several if type(several) is list else ())]:
            yield from datasets_in(inner, (*outer, id(dataset)))


def setting(loader: Any, name: str, default: int = 0) -> int:
    """Return a count such as `num_workers`, or `default` if the loader has no such number."""
    value = getattr(loader, name, None)
    return value if isinstance(value, int) else default


def burst_of(loader: Any) -> int:
    """Count the batches that arrive together: one from each worker process of each loader."""
    inside = inner_loaders(loader)
    bursts = [max(1, one.num_workers) if is_torch_loader(one) else 1 for one in inside]
    return sum(bursts) or 1


def repeats_sessions(loader: Any) -> bool:
    """Whether it cycles over other loaders for `len(loader)` batches. Some raise after those."""
    return hasattr(loader, "max_batches") or hasattr(loader, "min_batches")


def sampler_of_batches(loader: Any) -> str | None:
    """Name the attribute from which a plain DataLoader draws each batch's indices.

    Return None for any loader whose batches may not follow that sampler one for one.
    """
    data = sys.modules.get("torch.utils.data")
    if not data or not isinstance(loader, data.DataLoader):
        return None
    loops_as_torch = type(loader).__iter__.__module__.startswith(("torch.", "loaderbench.loaders."))
    in_order = getattr(loader, "in_order", True) and not getattr(loader, "pad_last", False)
    if not (loops_as_torch and in_order) or isinstance(loader.dataset, data.IterableDataset):
        return None
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


def is_sharded(loader: Any) -> bool:
    """Whether it has a DistributedSampler, or one like it."""
    batcher = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), batcher, getattr(batcher, "sampler", None)
    return any(hasattr(sampler, "num_replicas") for sampler in samplers)


def running_iterators(loader: Any) -> list[str]:
    """Name the attributes in which a loader keeps an iterator of torch's, and so its workers."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return [name for name, held in vars(loader).items() if isinstance(held, _BaseDataLoaderIter)]


def arguments_of(loader: Any, *more: str) -> dict[str, Any]:
    """Return the arguments that give a new loader the same batches, and those named in `more`."""
    from torch.utils.data import IterableDataset

    names = ["collate_fn", "pin_memory", "generator", *more]
    if loader.batch_size is None and loader.batch_sampler is not None:
        names.append("batch_sampler")
    else:
        names += ["batch_size", "drop_last"]
        if not isinstance(loader.dataset, IterableDataset):
            names.append("sampler")
    return {name: getattr(loader, name) for name in names if hasattr(loader, name)}


def overwrite(loader: Any, **settings: Any) -> None:
    """Change the settings of a loader of our own making, which DataLoader would forbid."""
    for name, value in settings.items():
        object.__setattr__(loader, name, value)


def reads_in_bulk(dataset: Any) -> bool:
    """Whether the dataset loads a whole batch in one call of `__getitems__`."""
    from torch.utils.data import Subset

    # A Subset's `__getitems__` only passes the call on.
    passes_on = getattr(Subset, "__getitems__", object())  # from torch 2.1
    while getattr(type(dataset), "__getitems__", None) is passes_on:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


@cache
def is_users(file: str) -> bool:
    """Whether this source file is none of Python's, of an installed package's or of ours."""
    return not (file.startswith(_NOT_USERS) or "-packages" + os.sep in file)


@dataclass(frozen=True)
class Sampling:
    """The indices of an epoch, and whether their order changes between epochs."""

    indices: Sequence[Any]
    shuffled: bool = False
    generator: Any = None


def sampling_of(loader: Any) -> Sampling:
    """Find which items a DataLoader draws, or raise LoaderError if they cannot be split."""
    import numpy as np
    from torch import Tensor
    from torch.utils import data

    if isinstance(loader.dataset, data.IterableDataset):
        raise _refusal(
            "its dataset is iterable, so it has no indices to share out",
            "Use a map-style dataset, or build a loader over its own files for each device",
        )
    if next(inner_loaders(loader), loader) is not loader:
        raise _refusal(
            "it only passes on the batches of another loader, as one from accelerate's `prepare` "
            "does",
            "Split the loader that you gave it, or leave the sharding to accelerate",
        )
    sampler = loader.sampler if loader.batch_sampler is None else _batcher(loader).sampler
    if _behaves_as(sampler, data.SequentialSampler):
        return Sampling(range(len(sampler)))
    if _behaves_as(sampler, data.SubsetRandomSampler):
        return Sampling(_listed(sampler.indices), True, sampler.generator)
    if isinstance(sampler, data.WeightedRandomSampler):
        raise _refusal("its weighted sampler draws from all items, and a shard has only some")
    if _behaves_as(sampler, data.RandomSampler):
        if sampler.replacement or len(sampler) != len(sampler.data_source):
            raise _refusal("its sampler draws other items each epoch (replacement, num_samples)")
        return Sampling(range(len(sampler)), True, sampler.generator)
    if isinstance(sampler, Sequence | np.ndarray | Tensor):
        return Sampling(_listed(sampler))
    return _try_out(sampler, loader.generator)


def _try_out(sampler: Any, generator: Any) -> Sampling:
    """Learn from a few passes whether a sampler keeps its items, and their order."""
    name = type(sampler).__name__
    if hasattr(sampler, "set_epoch"):
        raise _refusal(f"its {name} picks a rank's or an epoch's items itself")
    if not isinstance(sampler, Sized):
        raise _refusal(f"its {name} has no length", "Give the sampler a __len__")
    first, *others = (_listed(islice(sampler, len(sampler))) for _ in range(_PASSES))  # type: ignore[call-overload]
    if all(other == first for other in others):
        return Sampling(first)
    if isinstance(first[0], list) or any(Counter(other) != Counter(first) for other in others):
        raise _refusal(f"its {name} draws other items each epoch")
    # Sorted, so that every rank cuts the same slices.
    return Sampling(sorted(first), True, getattr(sampler, "generator", generator))


def with_sampler(loader: Any, sampler: Any) -> Any:
    """Return a copy of the loader, of its own class and settings, that draws from `sampler`."""
    # A subclass may take any arguments, and DataLoader forbids setting these attributes.
    twin = copy.copy(loader)
    state = vars(twin)
    state["sampler"] = sampler
    if loader.batch_sampler is not None:
        batcher = _batcher(loader)
        state["batch_sampler"] = _copy_with_sampler(batcher, sampler)
        if batcher is not loader.batch_sampler:
            state["batch_sampler"] = _copy_with_sampler(
                loader.batch_sampler, state["batch_sampler"]
            )
    return started_anew(twin)


def started_anew(twin: Any) -> Any:
    """Make a shallow copy of a loader start from the beginning, with workers of its own."""
    from torch.utils.data import DataLoader

    state = vars(twin)
    # These hold the threaded loader's progress, and torchdata's saved place.
    fresh = {"_has_started": False, "next_iter_state": None, "_initial_iter_for_state_dict": False}
    state.update({name: value for name, value in fresh.items() if name in state})
    running = running_iterators(twin)
    state.update(dict.fromkeys(running))
    for name in set(running) - {"_iterator"}:  # torch starts that one again itself
        # A subclass that started its workers when it was built: ours start at the first batch.
        state[name] = chain.from_iterable(map(DataLoader.__iter__, repeat(copy.copy(twin))))
    return twin


def _batcher(loader: Any) -> Any:
    """Return the loader's BatchSampler, which may sit in a wrapper that only repeats it."""
    from torch.utils.data import BatchSampler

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


def _copy_with_sampler(wrapper: Any, sampler: Any) -> Any:
    """Return a shallow copy of a batch sampler that draws from another sampler."""
    wrapper = copy.copy(wrapper)
    wrapper.sampler = sampler
    return wrapper


def _behaves_as(sampler: Any, kind: Any) -> bool:
    """Whether the sampler iterates by the code of torch's class `kind`, or torchdata's twin."""
    loop = getattr(type(sampler), "__iter__", None)
    # torchdata's do what torch's of the same name do, and can save their place.
    resumable = _is_torchdatas(loop) and loop and loop.__qualname__ == kind.__iter__.__qualname__
    return loop is kind.__iter__ or bool(resumable)


def _is_torchdatas(code: Any) -> bool:
    """Whether this function or class is from torchdata's stateful loader."""
    return getattr(code, "__module__", "").startswith("torchdata.stateful_dataloader")


def is_resumable(loader: Any) -> bool:
    """Whether it is torchdata's StatefulDataLoader, which can resume within an epoch."""
    return _is_torchdatas(getattr(type(loader), "__iter__", None))


def _listed(indices: Any) -> list[Any]:
    """List the indices, with tensors and NumPy values turned into plain Python."""
    return [index.tolist() if hasattr(index, "tolist") else index for index in indices]


def _refusal(reason: str, remedy: str = "Build a loader and sampler for each device") -> Exception:
    """Return the error for a loader that cannot be split."""
    return LoaderError(f"cannot split this loader faithfully: {reason}. {remedy}.")
