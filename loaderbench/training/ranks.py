"""Measuring a loader under torchrun: each rank takes its shard, and rank 0 hears from all."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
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
from loaderbench.timing.watch.ranks import in_lockstep
from loaderbench.units import duration


def job_as_text(reports: Sequence[Report]) -> str:
    """Show each rank's report, and then the job's total rates and its straggler."""
    totals = _totals(reports)
    total = f"Total: {totals['batches_per_second']:,.1f} batches/s"
    if totals["items_per_second"] is not None:
        total += f", {totals['items_per_second']:,.1f} items/s"
    straggler = in_lockstep(reports).straggler
    pace = duration(reports[straggler].seconds_per_batch)
    each = [f"Rank {rank}\n{report}" for rank, report in enumerate(reports)]
    return "\n\n".join([*each, f"{total}.\nStraggler: rank {straggler}, at {pace} a batch."])


def job_as_dict(reports: Sequence[Report]) -> dict[str, Any]:
    """Return each rank's report, the job's total rates and its straggler, for `--json`."""
    return {
        "version": VERSION,
        "ranks": [report.to_dict() for report in reports],
        **_totals(reports),
        "straggler": in_lockstep(reports).straggler,
    }


def _totals(reports: Sequence[Report]) -> dict[str, float | None]:
    """Add up the ranks' own rates. Items are counted only if every rank could count its own."""
    item_rates: list[Any] = [report.timing.items_per_second for report in reports]
    return {
        "batches_per_second": sum(1 / report.seconds_per_batch for report in reports),
        "items_per_second": None if None in item_rates else sum(item_rates),
    }


def _own_part(loader: Any, devices: list[torch.device], rank: int, group: Any) -> Any:
    """Return this rank's shard, or the loader itself if the user's code has sharded it.

    Every rank must call this. The loader is split only if it holds the same items on all of them.
    """
    if is_sharded(loader):
        return loader
    try:
        with warnings.catch_warnings():  # what is in a shard does not matter here
            warnings.simplefilter("ignore")
            shard, refusal = split_dataloader(loader, devices, "pad")[rank], ""
        held = [_identity_of_items(inner) for inner in inner_loaders(loader)]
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


def _identity_of_items(loader: Any) -> list[Any]:
    """Return a digest of the indices that a loader and its Subsets pick, and the data's length."""
    held = [sampling_of(loader).indices] if isinstance(loader, DataLoader) else []
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        held.append(sorted(map(int, dataset.indices)))
        dataset = dataset.dataset
    return [digest(held), len(dataset)]


def own_device() -> torch.device:
    """Return this rank's GPU, after making it the current one, or else the CPU."""
    if not (gpus := torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
    torch.cuda.set_device(device)
    return device


def on_each_rank(loader: Any, measure: Callable[[Any, int], Any]) -> list[Any]:
    """Call `measure(shard, rank)` on every rank, and give rank 0 all the results in order.

    The other ranks get an empty list. Call this after the user's code has run, since that may start
    a process group itself.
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
