"""Measuring a loader under torchrun: each rank takes its shard, and rank 0 hears from all.

with joined() as rank:
    result = measure(rank.shard(loader))
    everyone = rank.gather(RankResult(rank.index, batches, items, seconds, result))
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harness.loaders import LoaderError
from harness.loaders.split import Remainder, split_dataloader

_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


@dataclass(frozen=True)
class RankResult:
    rank: int
    batches: int
    items: int | None  # None where they cannot be counted
    seconds: float  # spent on those batches
    detail: Any = None  # anything that pickles

    @property
    def batch_time(self) -> float:
        return self.seconds / self.batches if self.batches else 0.0


@dataclass(frozen=True)
class Ranks:
    """Every rank's result, in order of rank. The totals add up the ranks' own rates."""

    results: tuple[RankResult, ...]

    @property
    def batches_per_second(self) -> float:
        return sum(r.batches / r.seconds for r in self.results if r.batches)

    @property
    def items_per_second(self) -> float | None:
        measured = [r for r in self.results if r.batches]
        if any(r.items is None for r in measured):
            return None
        return sum((r.items or 0) / r.seconds for r in measured)

    @property
    def straggler(self) -> RankResult:
        """The rank with the slowest batches, for which all others wait in a synchronous step."""
        return max(self.results, key=lambda result: result.batch_time)


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device
    group: Any

    def shard(self, loader: Any, remainder: Remainder = "pad") -> Any:
        """This rank's part. A loader with a DistributedSampler is one already."""
        samplers = getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)
        samplers += (getattr(samplers[1], "sampler", None),)  # type: ignore[assignment]
        if any(hasattr(sampler, "num_replicas") for sampler in samplers):
            return loader
        return split_dataloader(loader, [self.device] * self.count, remainder)[self.index]

    def wait_for_all(self) -> None:
        """Call before measuring, so that the ranks compete for the disk as they do in training."""
        dist.barrier(self.group)

    def gather(self, result: RankResult) -> Ranks | None:
        """All results on rank 0, and None on the others. Every rank must call it."""
        results: Any = [None] * self.count if self.index == 0 else None
        dist.gather_object(result, results, dst=0, group=self.group)
        return Ranks(tuple(results)) if results else None


def under_torchrun() -> bool:
    return all(name in os.environ for name in _VARIABLES)


@contextmanager
def joined() -> Iterator[Rank]:
    """Join torchrun's ranks. Enter after the user's code has run: it may start a group itself."""
    if not dist.is_available():
        raise LoaderError("this torch has no torch.distributed. Run without torchrun.")
    device = torch.device("cpu")
    if gpus := torch.cuda.device_count():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
    # Results are small Python objects, so gloo serves on any machine.
    if dist.is_initialized():
        group = dist.new_group(backend="gloo")
    else:
        dist.init_process_group("gloo")
        group = None
    try:
        yield Rank(dist.get_rank(), dist.get_world_size(), device, group)
    finally:
        dist.destroy_process_group(group)
