"""Measuring a loader under torchrun: each rank takes its shard, and rank 0 hears from all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from harness.loaders import LoaderError
from harness.loaders.introspection import is_sharded
from harness.loaders.split import split_dataloader
from harness.timing.result import VERSION
from harness.units import duration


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

    def __str__(self) -> str:
        items, slowest = self.items_per_second, self.straggler
        total = f"Total: {self.batches_per_second:,.1f} batches/s"
        total += "." if items is None else f", {items:,.1f} items/s."
        straggler = f"Straggler: rank {slowest.rank}, at {duration(slowest.batch_time)} a batch."
        each = [f"Rank {result.rank}\n{result.detail}" for result in self.results]
        return "\n\n".join([*each, f"{total}\n{straggler}"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "ranks": [result.detail.to_dict() for result in self.results],
            "batches_per_second": self.batches_per_second,
            "items_per_second": self.items_per_second,
            "straggler": self.straggler.rank,
        }


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    device: torch.device
    group: Any

    def shard(self, loader: Any) -> Any:
        """This rank's part. A loader with a DistributedSampler is one already."""
        if is_sharded(loader):
            return loader
        return split_dataloader(loader, [self.device] * self.count, "pad")[self.index]

    def wait_for_all(self) -> None:
        """Call before measuring, so that the ranks compete for the disk as they do in training."""
        dist.barrier(self.group)

    def gather(self, result: RankResult) -> Ranks | None:
        """All results on rank 0, and None on the others. Every rank must call it."""
        results: Any = [None] * self.count if self.index == 0 else None
        dist.gather_object(result, results, dst=0, group=self.group)
        return Ranks(tuple(results)) if results else None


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
