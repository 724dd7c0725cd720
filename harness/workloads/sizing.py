"""How much memory a loader needs, from its configuration and the sizes of its sessions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loaderbench.memory import Need

Config = Mapping[str, Any]
WORKER = 20_000_000  # bytes that a forked worker comes to own, beside its data


@dataclass(frozen=True)
class Device:
    """What the estimate of memory needs to know of one device of a session."""

    kind: str  # sequence, phase_shifted, screen, encoded, time_interval, spikes or custom
    start: float = -math.inf
    end: float = math.inf
    shape: tuple[int, ...] = ()  # of one sample
    dtype: str = "float32"
    nbytes: int = 0  # with cache_data
    mapped: bool = True  # false if it is held in memory even without cache_data
    longest: int = 0  # the bytes of the largest trial, which is read whole
    mixed: bool = False  # the trials differ in their frame size
    onsets: Any = None  # of each trial
    labels: tuple[tuple[Any, ...], ...] = ()  # each trial's tier, modality and valid_trial


Devices = Mapping[str, Device]  # of one session


def setting(config: Config, device: str, name: str) -> Any:
    """Return a device's sampling_rate or chunk_size, unless a global one overrides it."""
    dataset = config["dataset"]
    return dataset.get(f"global_{name}") or dataset["modality_config"][device].get(name)


def batch_bytes(session: Devices, config: Config) -> int:
    """Estimate the bytes of one batch from this session."""
    dataset, total = config["dataset"], 0
    for name, device in session.items():
        if name in dataset["modality_config"]:
            options = dataset["modality_config"][name].get("interpolation") or {}
            values = math.prod(options.get("rescale_size") or device.shape)
            if name == "screen" and dataset.get("add_behavior_as_channels"):
                behavior = filter(None, map(session.get, ("eye_tracker", "treadmill")))
                values *= 1 + sum(math.prod(other.shape) for other in behavior)
            wide = device.dtype == "float64" or options.get("interpolation_mode") == "linear"
            total += (setting(config, name, "chunk_size") or 1) * values * (8 if wide else 4)
    return total * (config["dataloader"].get("batch_size") or 1)


def need(sessions: Sequence[Devices], config: Config, threads: bool = False) -> Need:
    """Estimate the peak of a loader that gives each session its own workers, beside the imports."""
    loading, caching = config["dataloader"], config["dataset"].get("cache_data")
    workers = loading.get("num_workers") or 0
    prefetch = loading.get("prefetch_factor") or 2
    batches = [batch_bytes(session, config) for session in sessions]
    devices = [device for session in sessions for device in session.values()]
    held = sum(device.nbytes for device in devices if caching or not device.mapped)
    reading = 0 if caching else max((device.longest for device in devices), default=0)
    if threads:
        return Need(held + (prefetch + 2) * sum(batches) + workers * len(sessions) * reading, 0)
    if not workers:  # the batch in use, the items of the next, and that batch
        return Need(held + 3 * max(batches) + reading, 0)
    making = workers * (sum(batches) + len(sessions) * (WORKER + reading))
    return Need(held + making, workers * prefetch * sum(batches) + max(batches))
