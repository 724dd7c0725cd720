"""One loader for each device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, get_args

import torch
from torch.utils.data import DataLoader, Subset

from harness import library
from harness.loaders import LoaderError
from harness.loaders.introspection import sampling_of, with_sampling
from harness.loaders.threaded import ThreadedDataLoader
from harness.loaders.transfer import on_device

Remainder = Literal["last", "spread", "pad", "drop"]
Device = str | int | torch.device


@dataclass(eq=False, repr=False)
class Shard:
    """A device's part of a loader. Other attributes, such as `batch_size`, are its `loader`'s."""

    loader: Any
    _items: int
    _batches: int
    _cut_off: bool = False  # take so many batches, and never ask for another
    device: torch.device = torch.device("cpu")

    def num_items(self) -> int:
        """The items in this shard, counting those that `drop_last` leaves out of an epoch."""
        return self._items

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        batches = islice(self.loader, len(self) if self._cut_off else None)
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

    messages: set[str] = set()

    def cut(indices: Sequence[Any]) -> list[Sequence[Any]]:
        if len(indices) < len(targets):
            effect = "repeat items" if remainder == "pad" and indices else "get none of them"
            count = f"fewer items ({len(indices)}) than devices ({len(targets)})"
            messages.add(f"a dataset has {count}, so some shards {effect}.")
        return _slices(indices, len(targets), remainder)

    parts = _split(loader, cut, messages.add)
    for message in sorted(messages):
        warnings.warn(message, stacklevel=2)
    return [replace(part, device=device) for part, device in zip(parts, targets, strict=True)]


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


def _split(loader: Any, cut: _Cut, warn: Callable[[str], object]) -> list[Shard]:
    if isinstance(loader, DataLoader | ThreadedDataLoader):
        sampling = sampling_of(loader)
        slices = cut(sampling.indices)
        twins = [with_sampling(loader, replace(sampling, indices=indices)) for indices in slices]
        return [Shard(t, len(s), len(t)) for t, s in zip(twins, slices, strict=True)]
    if loaders := library.session_loaders(loader):
        parts = {key: _split(session, cut, warn) for key, session in loaders.items()}
        return [_of_loaders(loader, each, warn) for each in _by_device(parts)]
    if datasets := library.session_datasets(loader):
        subsets = {
            key: [Subset(session, indices) for indices in cut(range(len(session)))]
            for key, session in datasets.items()
        }
        return [_of_datasets(loader, each) for each in _by_device(subsets)]
    raise LoaderError(
        f"cannot split a {type(loader).__name__}. Give a torch DataLoader, a ThreadedDataLoader "
        "or a multi-session loader."
    )


def _by_device(sessions: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(sessions, each, strict=True)) for each in zip(*sessions.values(), strict=True)]


def _of_loaders(loader: Any, parts: Mapping[str, Shard], warn: Callable[[str], object]) -> Shard:
    items, cycler = sum(part.num_items() for part in parts.values()), library.is_cycler(loader)
    kept = {key: part.loader for key, part in parts.items() if len(part) or not cycler}
    for key in parts.keys() - kept.keys():
        warn(f"session {key!r} is left out of shards where it does not fill a batch.")
    if not kept:
        return Shard((), items, 0)
    twin = library.with_session_loaders(loader, kept)
    if cycler and not library.repeats_sessions(twin):
        return Shard(twin, items, sum(map(len, parts.values())))
    return Shard(twin, items, len(twin), _cut_off=cycler)


def _of_datasets(loader: Any, subsets: Mapping[str, Subset]) -> Shard:
    if not (kept := {key: subset for key, subset in subsets.items() if len(subset)}):
        return Shard((), 0, 0)
    twin = library.with_session_datasets(loader, kept)
    return Shard(twin, len(twin.dataset), len(twin))
