"""One loader for each device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler, Subset, SubsetRandomSampler

from harness import library
from harness.loaders import LoaderError
from harness.loaders.introspection import (
    Sampling,
    inner_loaders,
    is_resumable,
    sampling_of,
    with_sampler,
)
from harness.loaders.transfer import on_device

Remainder = Literal["last", "spread", "pad", "drop"]
Device = str | int | torch.device
_SHUFFLED = (
    "this loader shuffles, but each shard keeps one contiguous slice of the items for ever. If "
    "they are sorted by class or time, pass reshuffle=True to deal them anew each epoch."
)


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

    def set_epoch(self, epoch: int) -> None:
        """With `reshuffle`, choose the next permutation. Otherwise each pass takes the next one."""
        for inner in inner_loaders(self.loader):
            if isinstance(inner.sampler, ShardSampler):
                inner.sampler.set_epoch(epoch)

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


class ShardSampler(Sampler[Any]):
    """One shard's part of a permutation that only the seed and the epoch decide."""

    def __init__(self, indices: Sequence[Any], seed: int, part: tuple[int, int, Remainder]) -> None:
        """`part` is the shard's number, that of all shards, and what happens to the remainder."""
        self._indices, self._seed, self._part = indices, seed, part
        self._epoch = self._yielded = 0
        self._next = 0, 0  # the epoch and place at which the next pass begins

    def _mine(self, order: Sequence[int]) -> Sequence[int]:
        return _slices(order, *self._part[1:])[self._part[0]]

    def __len__(self) -> int:
        return len(self._mine(range(len(self._indices))))

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._next[0]:  # or it was just resumed within this epoch
            self._next = epoch, 0

    def __iter__(self) -> Iterator[Any]:
        self._epoch, self._yielded = self._next
        return self._draw()

    def _draw(self) -> Iterator[Any]:
        # Only now does it count as a pass: torch also makes iterators that it never uses.
        self._next = self._epoch + 1, 0
        order = np.random.default_rng([self._seed, self._epoch]).permutation(len(self._indices))
        for place in self._mine(order.tolist())[self._yielded :]:
            self._yielded += 1
            yield self._indices[place]

    def state_dict(self) -> dict[str, int]:
        return {"seed": self._seed, "epoch": self._epoch, "yielded": self._yielded}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._seed, self._next = state["seed"], (state["epoch"], state["yielded"])


def split_dataloader(
    loader: Any,
    devices: Iterable[Device],
    remainder: Remainder = "last",
    *,
    reshuffle: bool = False,
    seed: int = 0,
) -> list[Any]:
    """One loader for each device, over contiguous slices of the items. One device gives `[loader]`.

    `remainder` says where the items go that do not divide evenly: to the `"last"` shard, or
    `"spread"` over the first ones. `"pad"` repeats items and `"drop"` leaves them out, so that all
    shards have as many batches, which DistributedDataParallel needs.

    With `reshuffle`, each epoch deals a new permutation of all items across the shards. It follows
    from `seed` alone, so it is the same on every rank.
    """
    if not isinstance(seed, Integral) or seed < 0:
        raise LoaderError(f"seed must be a whole number, 0 or more, not {seed!r}.")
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

    plan = _Plan(len(targets), remainder, seed if reshuffle else None)
    parts = _split(loader, plan)
    for message in sorted(plan.warnings):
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


@dataclass
class _Plan:
    count: int
    remainder: Remainder
    seed: int | None  # None for contiguous slices
    warnings: set[str] = field(default_factory=set)

    def cut(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        if len(indices) < self.count:
            effect = "repeat items" if self.remainder == "pad" and indices else "get none of them"
            fewer = f"fewer items ({len(indices)}) than devices ({self.count})"
            self.warnings.add(f"a dataset has {fewer}, so some shards {effect}.")
        return _slices(indices, self.count, self.remainder)

    def samplers(self, sampling: Sampling, resumable: bool) -> list[Any]:
        slices, generator = self.cut(sampling.indices), sampling.generator
        if self.seed is not None:
            parts = ((number, self.count, self.remainder) for number in range(self.count))
            return [ShardSampler(sampling.indices, self.seed, part) for part in parts]
        if not sampling.shuffled:
            return slices
        self.warnings.add(_SHUFFLED)
        if resumable:  # torch's sampler would resume in another order
            seeds = torch.randint(2**62, [self.count], generator=generator).tolist()
            return [ShardSampler(*each, (0, 1, "last")) for each in zip(slices, seeds, strict=True)]
        return [SubsetRandomSampler(indices, generator) for indices in slices]


def _split(loader: Any, plan: _Plan) -> list[Shard]:
    if isinstance(loader, DataLoader):
        samplers = plan.samplers(sampling_of(loader), is_resumable(loader))
        twins = [with_sampler(loader, sampler) for sampler in samplers]
        return [Shard(t, len(s), len(t)) for t, s in zip(twins, samplers, strict=True)]
    if loaders := library.session_loaders(loader):
        parts = {key: _split(session, plan) for key, session in loaders.items()}
        return [_of_loaders(loader, each, plan.warnings.add) for each in _by_device(parts)]
    if datasets := library.session_datasets(loader):
        if plan.seed is not None:
            raise LoaderError(
                f"a {type(loader).__name__} draws its own indices, so it cannot be reshuffled. "
                "Leave reshuffle out, or use the multi-session loader."
            )
        subsets = {
            key: [Subset(session, indices) for indices in plan.cut(range(len(session)))]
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
