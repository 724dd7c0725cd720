"""One loader for each device."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch.utils.data import DataLoader, Subset

from harness.loaders import LoaderError
from harness.loaders.sampling import restricted, visit_of
from harness.loaders.threaded import ThreadedDataLoader
from harness.loaders.transfer import on_device

Remainder = Literal["last", "spread", "pad", "drop"]
Device = str | int | torch.device


@dataclass(frozen=True)
class _Part:
    loader: Any
    items: int
    batches: int
    cut_off: bool = False  # take `batches` batches, and never ask for another


class Shard:
    """A device's part of a loader. Other attributes, such as `batch_size`, are its `loader`'s."""

    def __init__(self, part: _Part, device: torch.device) -> None:
        self.loader, self.device, self._part = part.loader, device, part

    def num_items(self) -> int:
        """The items in this shard, counting those that `drop_last` leaves out of an epoch."""
        return self._part.items

    def __len__(self) -> int:
        return self._part.batches

    def __iter__(self) -> Iterator[Any]:
        batches = islice(self.loader, len(self) if self._part.cut_off else None)
        if not getattr(self.loader, "pad_last", False):
            yield from on_device(batches, self.device)
            return
        # The transfer reads ahead, so each batch travels with its own count.
        counted = ((batch, self.loader.padded) for batch in batches)
        for batch, padded in on_device(counted, self.device):
            self.padded = padded
            yield batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":  # asked for while unpickling
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __repr__(self) -> str:
        return f"Shard({self.num_items()} items, {len(self)} batches, on {self.device})"


def split_dataloader(
    loader: Any, devices: Iterable[Device], remainder: Remainder = "last"
) -> list[Any]:
    """One loader for each device, over contiguous slices of the items. One device gives `[loader]`.

    `remainder` says where the items go that do not divide evenly: to the `"last"` shard, or
    `"spread"` over the first ones. `"pad"` repeats items and `"drop"` leaves them out, so that all
    shards have as many batches, which DistributedDataParallel needs.
    """
    if remainder not in get_args(Remainder):
        choices = ", ".join(get_args(Remainder))
        raise LoaderError(f"there is no remainder {remainder!r}. Choose one of: {choices}.")
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise LoaderError(f"devices must be a list, such as ['cuda:0', 'cuda:1'], not {devices!r}.")
    targets = [_device(device) for device in devices]
    if not targets:
        raise LoaderError("there is no device to split the loader across. Name at least one.")
    if len(targets) == 1:
        return [loader]

    doubts: dict[str, None] = {}

    def cut(indices: Sequence[Any]) -> list[Sequence[Any]]:
        if len(indices) < len(targets):
            effect = "repeat items" if remainder == "pad" and indices else "get none of them"
            count = f"fewer items ({len(indices)}) than devices ({len(targets)})"
            doubts[f"a dataset has {count}, so some shards {effect}."] = None
        return _slices(indices, len(targets), remainder)

    parts = _split(loader, cut, doubts)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return [Shard(part, device) for part, device in zip(parts, targets, strict=True)]


def _device(name: Device) -> torch.device:
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise LoaderError(f"{name!r} is not a device. Name one as 'cpu' or 'cuda:0'.") from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise LoaderError(f"there is no {device}: torch sees {count} CUDA devices. Name another.")
    return device


def _slices(indices: Sequence[Any], count: int, remainder: Remainder) -> list[Sequence[Any]]:
    size, extra = divmod(len(indices), count)
    spread = extra if remainder in ("spread", "pad") else 0
    edges = [n * size + min(n, spread) for n in range(count + 1)]
    if remainder == "last":
        edges[-1] = len(indices)
    slices = [indices[edges[n] : edges[n + 1]] for n in range(count)]
    if remainder == "pad" and extra:
        for n in range(extra, count):  # a short shard borrows the item after its last
            slices[n] = [*slices[n], indices[edges[n + 1] % len(indices)]]
    return slices


_Cut = Callable[[Sequence[Any]], list[Sequence[Any]]]


def _split(loader: Any, cut: _Cut, doubts: dict[str, None]) -> list[_Part]:
    if isinstance(loader, DataLoader | ThreadedDataLoader):
        visit = visit_of(loader)
        slices = cut(visit.indices)
        twins = [restricted(loader, replace(visit, indices=indices)) for indices in slices]
        return [_Part(t, len(s), len(t)) for t, s in zip(twins, slices, strict=True)]
    if isinstance(getattr(loader, "loaders", None), Mapping) and loader.loaders:
        sessions = [_split(session, cut, doubts) for session in loader.loaders.values()]
        return [_cycler(loader, parts, doubts) for parts in zip(*sessions, strict=True)]
    if hasattr(loader, "session_dataloaders") and not hasattr(loader, "session_indices"):
        sessions = [_split(session, cut, doubts) for session in loader.session_dataloaders.values()]
        return [_rotation(loader, parts) for parts in zip(*sessions, strict=True)]
    if hasattr(loader, "session_dataloaders"):
        cuts = [cut(range(len(session))) for session in loader.dataset.datasets]
        return [_concatenation(loader, slices) for slices in zip(*cuts, strict=True)]
    raise LoaderError(
        f"cannot split a {type(loader).__name__}. Give a torch DataLoader, a ThreadedDataLoader "
        "or a multi-session loader."
    )


def _cycler(loader: Any, parts: Sequence[_Part], doubts: dict[str, None]) -> _Part:
    """A loader that takes turns among a mapping of session loaders."""
    # A cycler would wait for ever on a session that has no batch.
    kept = {key: part for key, part in zip(loader.loaders, parts, strict=True) if part.batches}
    for key in loader.loaders:
        if key not in kept:
            doubts[f"session {key!r} is left out of shards where it does not fill a batch."] = None
    items = sum(part.items for part in parts)
    if not kept:
        return _Part((), items, 0)
    twin = type(loader)({key: part.loader for key, part in kept.items()})
    if hasattr(twin, "max_batches") or hasattr(twin, "min_batches"):
        return _Part(twin, items, len(twin), cut_off=True)  # some raise after their last batch
    return _Part(twin, items, sum(part.batches for part in kept.values()))


def _rotation(loader: Any, parts: Sequence[_Part]) -> _Part:
    """A loader whose sessions each have a loader over a dataset of their own."""
    old = loader.session_dataloaders
    new = {key: part.loader for key, part in zip(old, parts, strict=True)}
    twin = copy.deepcopy(loader, {id(old): new, id(loader.dataset): loader.dataset})
    return _Part(twin, sum(part.items for part in parts), len(twin))


def _concatenation(loader: Any, slices: Sequence[Sequence[int]]) -> _Part:
    """A loader over one dataset that joins the sessions."""
    whole = loader.dataset
    sessions = zip(whole.session_names, whole.datasets, slices, strict=True)
    kept = {name: Subset(session, indices) for name, session, indices in sessions if indices}
    if not kept:
        return _Part((), 0, 0)
    names = "batch_size", "shuffle", "num_workers", "pin_memory", "drop_last", "seed"
    settings = {name: getattr(loader, name) for name in names}
    dataset = type(whole)(list(kept.values()), list(kept))
    twin = type(loader)(dataset, **settings, **loader.kwargs)
    return _Part(twin, len(dataset), len(twin))
