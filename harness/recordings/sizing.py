"""What a configuration makes of some sessions: how many chunks, and how much memory."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from harness.errors import UserError
from harness.recordings.survey import LABELS, Session
from harness.timing.memory import Need, amount

Config = Mapping[str, Any]
WORKER = 20_000_000  # bytes that a forked worker comes to own, beside its data


def setting(config: Config, device: str, name: str) -> Any:
    """A device's sampling_rate or chunk_size, unless a global one overrides it."""
    dataset = config["dataset"]
    return dataset.get(f"global_{name}") or dataset["modality_config"][device].get(name)


def stretches(session: Session, config: Config) -> list[tuple[float, int]]:
    """Each run of admitted trials: its first chunk's start, and how many chunks start in it.

    Filters are left out, as they read all the data. They can only lower the counts.
    """
    options = config["dataset"]["modality_config"]
    used = [device for name, device in session.devices.items() if name in options]
    margin = config["dataset"].get("safe_interval_threshold", 0.5) or 0
    low, high = max(d.start for d in used) + margin, min(d.end for d in used) - margin
    rate, chunk = (setting(config, "screen", name) for name in ("sampling_rate", "chunk_size"))
    wanted = options["screen"].get("valid_condition") or {}
    conditions = [wanted] if isinstance(wanted, Mapping) else list(wanted)
    conditions += [{"tier": "blank"}] * bool(options["screen"].get("include_blanks"))
    screen = session.devices["screen"]

    def admitted(trial: int) -> bool:
        label = dict(zip(LABELS, screen.labels[trial], strict=True))
        return any(all(label.get(k) == v for k, v in c.items()) for c in conditions)

    def step(trial: int) -> int:
        time = screen.onsets[trial] if trial < len(screen.onsets) else high
        return math.ceil((min(max(time, low), high) - low) * rate)

    found = []
    for good, run in groupby(range(len(screen.labels)), admitted):
        trials = list(run)
        first, last = step(trials[0]), step(trials[-1] + 1)
        if good and last - first >= chunk:
            found.append((low + first / rate, last - first - chunk + 1))
    return found


def items(session: Session, config: Config) -> int:
    """The length of the session's dataset, at most."""
    stride = config["dataset"]["modality_config"]["screen"].get("sample_stride") or 1
    return math.ceil(sum(starts for _, starts in stretches(session, config)) / stride)


def too_short(session: Session, config: Config, chunks: int) -> str | None:
    """The complaint, if so many chunks make no batch. experanto would wait for one for ever."""
    loading = config["dataloader"]
    needed = (loading.get("batch_size") or 1) if loading.get("drop_last") else 1
    if chunks >= needed:
        return None
    devices = [d for n, d in session.devices.items() if n in config["dataset"]["modality_config"]]
    overlap = max(0, min(d.end for d in devices) - max(d.start for d in devices))
    tiers = sorted({str(label[0]) for label in session.devices["screen"].labels})
    return (
        f"{session.folder} is shorter than one batch: it has {chunks} chunks, and a batch takes "
        f"{needed}. Its devices overlap for {overlap:,.1f} s, with the tiers {', '.join(tiers)}. "
        "Leave it out, lower batch_size or chunk_size, or check valid_condition and the filters."
    )


def batch_bytes(session: Session, config: Config) -> int:
    dataset, total = config["dataset"], 0
    for name, device in session.devices.items():
        if name in dataset["modality_config"]:
            options = dataset["modality_config"][name].get("interpolation") or {}
            values = math.prod(options.get("rescale_size") or device.shape)
            if name == "screen" and dataset.get("add_behavior_as_channels"):
                behavior = filter(None, map(session.devices.get, ("eye_tracker", "treadmill")))
                values *= 1 + sum(math.prod(other.shape) for other in behavior)
            wide = device.dtype == "float64" or options.get("interpolation_mode") == "linear"
            total += (setting(config, name, "chunk_size") or 1) * values * (8 if wide else 4)
    return total * (config["dataloader"].get("batch_size") or 1)


def need(sessions: Sequence[Session], config: Config, threads: bool = False) -> Need:
    """The peak of a loader that gives each session its own workers, on top of the imports."""
    loading, caching = config["dataloader"], config["dataset"].get("cache_data")
    workers = loading.get("num_workers") or 0
    prefetch = loading.get("prefetch_factor") or 2
    batches = [batch_bytes(session, config) for session in sessions]
    devices = [device for session in sessions for device in session.devices.values()]
    held = sum(device.nbytes for device in devices if caching or not device.mapped)
    reading = 0 if caching else max(device.longest for device in devices)
    if threads:
        return Need(held + (prefetch + 2) * sum(batches) + workers * len(sessions) * reading, 0)
    if not workers:  # the batch in use, the items of the next, and that batch
        return Need(held + 3 * max(batches) + reading, 0)
    making = workers * (sum(batches) + len(sessions) * (WORKER + reading))
    return Need(held + making, workers * prefetch * sum(batches) + max(batches))


def estimate_in_words(sessions: Sequence[Session], config: Config) -> str:
    memory, shm = need(sessions, config)
    return (
        f"{_what(sessions, config)} should take about {amount(memory + shm)} of memory, "
        f"{amount(shm)} of it in /dev/shm."
    )


def require_fit(sessions: Sequence[Session], config: Config, limit: float | None) -> None:
    if shortfall := need(sessions, config).shortfall(limit):
        raise UserError(
            f"{_what(sessions, config)} would need {shortfall}. Lower num_workers, prefetch_factor "
            "or batch_size, turn cache_data off, raise the limit (in docker --memory, --shm-size), "
            "or let --tune find settings that fit."
        )


def _what(sessions: Sequence[Session], config: Config) -> str:
    count, workers = len(sessions), config["dataloader"].get("num_workers") or 0
    batch = max(batch_bytes(session, config) for session in sessions)
    return (
        f"{count} session{'s' * (count > 1)} with {workers} worker{'s' * (workers != 1)}"
        f"{' each' * (count > 1)} and batches of {amount(batch)}"
    )
