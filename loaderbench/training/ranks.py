"""Measuring a loader under torchrun: each rank takes its shard, and rank 0 hears from all."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

from loaderbench.batches import digest
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import inner_loaders, is_sharded, sampling_of
from loaderbench.loaders.split import split_dataloader
from loaderbench.timing.report import Report
from loaderbench.timing.result import VERSION
from loaderbench.units import duration


class RankReports:
    """Every rank's report, in order of rank. The totals add up the ranks' own rates."""

    def __init__(self, reports: list[Report]) -> None:
        self.reports = reports
        # Of the whole loop: the wait for a batch, and the step.
        self.batch_times = [report.seconds_per_batch for report in reports]
        self.batches_per_second = sum(1 / seconds for seconds in self.batch_times)
        rates: list[Any] = [report.timing.items_per_second for report in reports]
        self.items_per_second = None if None in rates else sum(rates)
        # In a synchronous step, all others wait for this rank.
        self.straggler = self.batch_times.index(max(self.batch_times))

    def __str__(self) -> str:
        total = f"Total: {self.batches_per_second:,.1f} batches/s"
        if self.items_per_second is not None:
            total += f", {self.items_per_second:,.1f} items/s"
        slowest = f"Straggler: rank {self.straggler}, at {duration(max(self.batch_times))} a batch."
        each = [f"Rank {rank}\n{report}" for rank, report in enumerate(self.reports)]
        return "\n\n".join([*each, f"{total}.\n{slowest}"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "ranks": [report.to_dict() for report in self.reports],
            "batches_per_second": self.batches_per_second,
            "items_per_second": self.items_per_second,
            "straggler": self.straggler,
        }


def _own_part(loader: Any, devices: list[torch.device], rank: int, group: Any) -> Any:
    """The rank's shard, or the loader itself if the user's code has sharded it."""
    if is_sharded(loader):
        return loader
    try:
        with warnings.catch_warnings():  # what is in a shard does not matter here
            warnings.simplefilter("ignore")
            shard, refusal = split_dataloader(loader, devices, "pad")[rank], ""
        held = [_items(inner) for inner in inner_loaders(loader)]
    except LoaderError as error:
        shard, refusal, held = loader, str(error), []
    everyones: list[Any] = [None] * len(devices)
    dist.all_gather_object(everyones, (refusal, held), group)
    if not refusal and all(each == everyones[0] for each in everyones):
        return shard
    if rank == 0:
        why = f"It is not split ({refusal.partition('. ')[0]})" if refusal else "It differs by rank"
        print(f"Note: each rank measures its loader as it is. {why}.", file=sys.stderr)
    return loader


def _items(loader: Any) -> list[Any]:
    """Which items it loads, as far as its indices and those of a Subset tell."""
    held = [sampling_of(loader).indices] if isinstance(loader, DataLoader) else []
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        held.append(sorted(map(int, dataset.indices)))
        dataset = dataset.dataset
    return [digest(held), len(dataset)]


def own_device() -> torch.device:
    """The rank's GPU, which is made current, or else the CPU."""
    if not (gpus := torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    return device


def on_each_rank(loader: Any, measure: Callable[[Any, int], Any]) -> list[Any]:
    """What `measure(shard, rank)` gave on every rank. The list is empty except on rank 0.

    Call it after the user's code has run, which may start a process group itself.
    """
    if not dist.is_available():
        raise LoaderError("this torch has no torch.distributed. Run without torchrun.")
    device = own_device()
    # Results are small Python objects, so gloo serves on any machine.
    if dist.is_initialized():
        group = dist.new_group(backend="gloo")
    else:
        dist.init_process_group("gloo")
        group = None
    try:
        rank, count = dist.get_rank(), dist.get_world_size()
        loader = _own_part(loader, [device] * count, rank, group)
        dist.barrier(group)  # so that the ranks compete for the disk as they do in training
        results = [None] * count if rank == 0 else None
        dist.gather_object(measure(loader, rank), results, dst=0, group=group)
        return results or []
    finally:
        dist.destroy_process_group(group)
