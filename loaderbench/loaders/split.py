"""`split_dataloader` makes one loader for each device."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler, Subset, SubsetRandomSampler

from loaderbench.loaders import LoaderError, multisession
from loaderbench.loaders.introspection import (
    Sampling,
    inner_loaders,
    is_resumable,
    repeats_sessions,
    sampling_of,
    with_sampler,
)
from loaderbench.loaders.transfer import on_device

Remainder = Literal["last", "spread", "pad", "drop"]
Device = str | int | torch.device


@dataclass(eq=False, repr=False)
class Shard:
    """A device's part of a loader. Other attributes, such as `batch_size`, are its `loader`'s."""

    loader: Any
    _items: int
    _batches: int
    _cut_off: bool = False  # take so many batches, and never ask for another
    _dealer: "_SubsetDealer | None" = None
    device: torch.device = torch.device("cpu")

    def num_items(self) -> int:
        """Count this shard's items, also those that `drop_last` leaves out of an epoch."""
        return self._items

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose items the next pass gets. Otherwise each takes the next one."""
        if self._dealer:
            self._dealer.set_epoch(epoch)
        for inner in inner_loaders(self.loader):
            if isinstance(inner.sampler, ShardSampler):
                inner.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        if self._dealer:
            self._dealer.deal()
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
    """Yields one shard's part of a permutation that only the seed and the epoch decide."""

    def __init__(
        self,
        indices: Sequence[Any],
        seed: int,
        part: tuple[int, int, Remainder],
        order_seed: int | None = None,
    ) -> None:
        """`part` is the shard's number, that of all shards, and what happens to the remainder.

        `order_seed` shuffles the shard's own items once more, and may differ between ranks.
        """
        self._indices, self._seed, self._part = indices, seed, part
        self._order_seed = order_seed
        self._epoch = self._yielded = 0
        self._next = 0, 0  # the epoch and place at which the next pass begins

    def _own_slice(self, order: Sequence[int]) -> Sequence[int]:
        """Return this shard's slice of an order of all items."""
        number, count, remainder = self._part
        return _slices(order, count, remainder)[number]

    def __len__(self) -> int:
        return len(self._own_slice(range(len(self._indices))))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        if epoch != self._next[0]:  # or it was just resumed within this epoch
            self._next = epoch, 0

    def __iter__(self) -> Iterator[Any]:
        self._epoch, self._yielded = self._next
        return self._draw()

    def _draw(self) -> Iterator[Any]:
        """Yield the shard's indices for this epoch, from the place at which it resumes."""
        # Only now does it count as a pass: torch also makes iterators that it never uses.
        self._next = self._epoch + 1, 0
        order = np.random.default_rng([self._seed, self._epoch]).permutation(len(self._indices))
        mine = list(self._own_slice(order.tolist()))
        if self._order_seed is not None:
            np.random.default_rng([self._order_seed, self._epoch]).shuffle(mine)
        for place in mine[self._yielded :]:
            self._yielded += 1
            yield self._indices[place]

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "order_seed": self._order_seed,
            "epoch": self._epoch,
            "yielded": self._yielded,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self._order_seed = state["seed"], state.get("order_seed")
        self._next = state["epoch"], state["yielded"]


@dataclass
class _SubsetDealer:
    """Gives a shard's sessions other items each epoch, for a loader that takes no sampler."""

    loader: Any
    sessions: list[tuple[Subset, ShardSampler]]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.loader, "epoch"):
            self.loader.epoch = epoch
        for _, sampler in self.sessions:
            sampler.set_epoch(epoch)

    def deal(self) -> None:
        """Put the next epoch's indices into each session's Subset."""
        if hasattr(self.loader, "epoch"):  # which it saves, and keeps until an epoch is through
            self.set_epoch(self.loader.epoch)
        for subset, sampler in self.sessions:
            subset.indices = list(sampler)
        for inner in inner_loaders(self.loader):
            inner._iterator = None  # persistent workers would keep the old items


def split_dataloader(
    loader: Any,
    devices: Iterable[Device],
    remainder: Remainder | None = None,
    *,
    reshuffle: bool | None = None,
    seed: int = 0,
) -> list[Any]:
    """Return one loader for each device, over its part of the items. One device gives `[loader]`.

    `remainder` says where the items go that do not divide evenly: to the `"last"` shard, or
    `"spread"` over the first ones. `"pad"` repeats items and `"drop"` leaves them out, so that all
    shards have as many batches, which DistributedDataParallel needs. The default is `"pad"` once
    torch.distributed is initialised, and else `"last"`.

    With `reshuffle`, each epoch deals all items anew across the shards. The deal follows from
    `seed` alone, so it is the same on every rank. Without it, each shard keeps a contiguous
    slice. The default is to reshuffle if the loader shuffles.
    """
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if remainder is None:
        remainder = "pad" if distributed else "last"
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

    plan = _Plan(len(targets), remainder, reshuffle, seed, distributed)
    parts = _split(loader, plan)
    for message in sorted(plan.warnings):
        warnings.warn(message, stacklevel=2)
    return [replace(part, device=device) for part, device in zip(parts, targets, strict=True)]


def _device(name: Device) -> torch.device:
    """Return the device of this name or CUDA number, or raise LoaderError if there is none."""
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise LoaderError(f"{name!r} is not a device. Name one as 'cpu' or 'cuda:0'.") from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise LoaderError(f"there is no {device}: torch sees {count} CUDA devices. Name another.")
    return device


def _slices(indices: Sequence[Any], count: int, remainder: Remainder) -> list[Sequence[Any]]:
    """Cut the indices into `count` contiguous slices, and treat the rest as `remainder` says."""
    size, extra = divmod(len(indices), count)
    spread = extra if remainder in ("spread", "pad") else 0
    edges = [n * size + min(n, spread) for n in range(count + 1)]
    if remainder == "last":
        edges[-1] = len(indices)
    slices = [indices[edges[n] : edges[n + 1]] for n in range(count)]
    if remainder == "pad" and extra:
        for n in range(extra, count):  # a short shard repeats the item after its last
            slices[n] = [*slices[n], indices[edges[n + 1] % len(indices)]]
    return slices


@dataclass
class _Plan:
    """The arguments of one split, and the warnings that arise as it is made."""

    count: int
    remainder: Remainder
    reshuffle: bool | None  # None to do as the loader does
    seed: int
    distributed: bool
    warnings: set[str] = field(default_factory=set)

    def cut(self, indices: Sequence[Any]) -> list[Sequence[Any]]:
        """Cut the indices into a slice for each device, and note a warning if they are too few."""
        if len(indices) < self.count:
            effect = "repeat items" if self.remainder == "pad" and indices else "get none of them"
            fewer = f"fewer items ({len(indices)}) than devices ({self.count})"
            self.warnings.add(f"a dataset has {fewer}, so some shards {effect}.")
        return _slices(indices, self.count, self.remainder)

    def deals(self, shuffled: bool) -> bool:
        """Whether items move between shards each epoch, for a loader that shuffles or not."""
        return shuffled if self.reshuffle is None else self.reshuffle

    def dealers(self, indices: Sequence[Any], order_seed: int | None = None) -> list[ShardSampler]:
        """Return a sampler for each device. Together they deal the indices anew each epoch."""
        parts = [(number, self.count, self.remainder) for number in range(self.count)]
        return [ShardSampler(indices, self.seed, part, order_seed) for part in parts]

    def samplers(self, sampling: Sampling, resumable: bool) -> list[Any]:
        """Return a sampler or a list of indices for each device, shuffled as the loader was."""
        slices, generator = self.cut(sampling.indices), sampling.generator
        if self.deals(sampling.shuffled):
            if self.reshuffle or self.distributed:
                return self.dealers(sampling.indices)
            # As before the split, another seed of the loader's gives other batches.
            source = generator if isinstance(generator, torch.Generator) else torch
            return self.dealers(sampling.indices, source.initial_seed())
        if not sampling.shuffled:
            return slices
        if resumable:  # torch's sampler would resume in another order
            seeds = torch.randint(2**62, [self.count], generator=generator).tolist()
            return [ShardSampler(*each, (0, 1, "last")) for each in zip(slices, seeds, strict=True)]
        return [SubsetRandomSampler(indices, generator) for indices in slices]


def _split(loader: Any, plan: _Plan) -> list[Shard]:
    """Split a DataLoader or a multi-session loader into shards that have no device yet."""
    if isinstance(loader, DataLoader):
        samplers = plan.samplers(sampling_of(loader), is_resumable(loader))
        twins = [with_sampler(loader, sampler) for sampler in samplers]
        pairs = zip(twins, samplers, strict=True)
        return [Shard(twin, len(sampler), len(twin)) for twin, sampler in pairs]
    if loaders := multisession.session_loaders(loader):
        parts = {key: _split(session, plan) for key, session in loaders.items()}
        return [_shard_of_loaders(loader, each, plan.warnings.add) for each in _by_device(parts)]
    if datasets := multisession.session_datasets(loader):
        subsets = {
            key: [Subset(session, indices) for indices in plan.cut(range(len(session)))]
            for key, session in datasets.items()
        }
        shards = [_shard_of_datasets(loader, each) for each in _by_device(subsets)]
        if plan.deals(loader.shuffle):
            dealers = {key: plan.dealers(range(len(session))) for key, session in datasets.items()}
            for number, shard in enumerate(shards):
                sessions = [(subsets[key][number], dealers[key][number]) for key in datasets]
                shard._dealer = _SubsetDealer(shard.loader, sessions) if len(shard) else None
        return shards
    raise LoaderError(
        f"cannot split a {type(loader).__name__}. Give a torch DataLoader, one of ours, "
        "or a multi-session loader."
    )


def _by_device(sessions: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Turn each session's list of parts into each device's dict of sessions."""
    return [dict(zip(sessions, each, strict=True)) for each in zip(*sessions.values(), strict=True)]


def _shard_of_loaders(
    loader: Any, parts: Mapping[str, Shard], warn: Callable[[str], object]
) -> Shard:
    """Build one device's multi-session loader from its shard of each session's loader."""
    items = sum(part.num_items() for part in parts.values())
    cycler = multisession.is_cycler(loader)
    kept = {key: part.loader for key, part in parts.items() if len(part) or not cycler}
    for key in parts.keys() - kept.keys():
        warn(f"session {key!r} is left out of shards where it does not fill a batch.")
    if not kept:
        return Shard((), items, 0)
    twin = multisession.with_session_loaders(loader, kept)
    if cycler and not repeats_sessions(twin):
        return Shard(twin, items, sum(map(len, parts.values())))
    return Shard(twin, items, len(twin), _cut_off=cycler)


def _shard_of_datasets(loader: Any, subsets: Mapping[str, Subset]) -> Shard:
    """Build one device's multi-session loader from its Subset of each session's dataset."""
    if not (kept := {key: subset for key, subset in subsets.items() if len(subset)}):
        return Shard((), 0, 0)
    twin = multisession.with_session_datasets(loader, kept)
    return Shard(twin, len(twin.dataset), len(twin))
