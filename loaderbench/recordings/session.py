"""A lab's session, and what a configuration makes of it: how many chunks, and how much memory."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.workloads import sizing
from harness.workloads.sizing import Config, Device, setting
from loaderbench import units
from loaderbench.errors import UserError
from loaderbench.memory import Need
from loaderbench.timing import remedies

LABELS = ("tier", "modality", "valid_trial")  # what a configuration may select trials by
END_MARGIN = 0.5  # seconds that the library's dataset keeps from each end of a session by default


@dataclass
class SurveyedSession:
    """What a session's metadata and file headers say about it, and what is wrong with them."""

    folder: Path
    path: str = ""  # of that folder, spelled as training gives it to the library
    devices: dict[str, Device] = field(default_factory=dict)
    # What the library would not take as it is meant: the file, the key, and what to write.
    misread: list[tuple[Path, str, str]] = field(default_factory=list)
    damaged: set[str] = field(default_factory=set)  # devices of a known kind that we cannot size
    notes: list[str] = field(default_factory=list)
    encoded: Path | None = None  # one of its trials that is no .npy file

    def folders(self) -> list[Path]:
        """List the session's folder, and the folders elsewhere that links in it lead to."""
        devices = [one for one in self.folder.iterdir() if os.path.exists(one / "meta.yml")]
        inside = [one for device in devices for one in device.iterdir() if os.path.isdir(one)]
        own = self.folder.resolve()
        found = (one.resolve() for one in (*devices, *inside))
        return [own, *(one for one in found if not one.is_relative_to(own))]

    def missing_statistics(self, device: str) -> Path | None:
        """Return a file that normalizing this device needs and lacks, or None."""
        folder = self.folder / device
        files = (folder / "meta" / name for name in ("means.npy", "stds.npy"))
        return next((file for file in files if not file.is_file()), None)


def conditions(devices: Mapping[str, Any]) -> list[Any]:
    """Return the screen's valid_condition in a modality_config, always as a list."""
    wanted = devices.get("screen", {}).get("valid_condition") or {}
    return list(wanted) if isinstance(wanted, list) else [wanted]


def _tiers(devices: Iterable[Device]) -> list[str]:
    """List the tiers, such as train and test, that the trials of these devices have."""
    return sorted({str(label[0]) for device in devices for label in device.labels})


def admitted_runs(session: SurveyedSession, config: Config) -> list[tuple[float, int]] | None:
    """Find the runs of consecutive trials that the configuration admits.

    Return each run's first start time and the number of chunks that start in it, or None where only
    the library can tell. Filters are left out, as they read all the data. They can only lower the
    counts.
    """
    options = config["dataset"]["modality_config"]
    if "screen" not in options or not getattr(session.devices.get("screen"), "labels", ()):
        return None
    used = [device for name, device in session.devices.items() if name in options]
    margin = config["dataset"].get("safe_interval_threshold", END_MARGIN) or 0
    low, high = max(d.start for d in used) + margin, min(d.end for d in used) - margin
    rate, chunk = (setting(config, "screen", name) for name in ("sampling_rate", "chunk_size"))
    wanted = conditions(options)
    if not (rate and chunk and all(isinstance(one, Mapping) for one in wanted)):
        return None
    if options["screen"].get("include_blanks"):
        wanted.append({"tier": "blank"})
    screen = session.devices["screen"]

    def admitted(trial: int) -> bool:
        label = dict(zip(LABELS, screen.labels[trial], strict=True))
        return any(all(label.get(k) == v for k, v in c.items()) for c in wanted)

    def step(trial: int) -> int:
        """Return the number of the first sample at or after this trial's onset."""
        time = screen.onsets[trial] if trial < len(screen.onsets) else high
        return math.ceil((min(max(time, low), high) - low) * rate)

    found = []
    for good, run in groupby(range(len(screen.labels)), admitted):
        trials = list(run)
        first, last = step(trials[0]), step(trials[-1] + 1)
        if good and last - first >= chunk:
            found.append((low + first / rate, last - first - chunk + 1))
    return found


def unknown_tier(session: SurveyedSession, config: Config) -> str | None:
    """Return a note if valid_condition asks for a tier that no trial has.

    The library accepts a misspelt tier, and with include_blanks then loads nothing but blanks.
    """
    tiers = _tiers(device for name, device in session.devices.items() if name == "screen")
    for one in conditions(config["dataset"]["modality_config"]):
        if tiers and isinstance(one, Mapping) and "tier" in one and str(one["tier"]) not in tiers:
            return (
                f"No trial of {session.folder} has the tier {one['tier']}. Check valid_condition: "
                f"its tiers are {', '.join(tiers)}."
            )
    return None


def items(session: SurveyedSession, config: Config) -> int | None:
    """Return an upper bound on the length of the session's dataset, or None if it is unknown."""
    if (found := admitted_runs(session, config)) is None:
        return None
    stride = config["dataset"]["modality_config"]["screen"].get("sample_stride") or 1
    return math.ceil(sum(starts for _, starts in found) / stride)


def too_short(session: SurveyedSession, config: Config, chunks: int | None) -> str | None:
    """Return a message if so many `chunks` make no batch, on which experanto would hang."""
    loading = config["dataloader"]
    needed = (loading.get("batch_size") or 1) if loading.get("drop_last") else 1
    if chunks is None or chunks >= needed:
        return None
    devices = [d for n, d in session.devices.items() if n in config["dataset"]["modality_config"]]
    overlap = max(0, min(d.end for d in devices) - max(d.start for d in devices))
    tiers = _tiers(devices)
    return (
        f"{session.folder} is shorter than one batch: it has {chunks} chunks, and a batch takes "
        f"{needed}. Its devices overlap for {overlap:,.1f} s, with the tiers {', '.join(tiers)}. "
        "Leave it out, lower batch_size or chunk_size, or check valid_condition and the filters."
    )


def need(sessions: Sequence[SurveyedSession], config: Config, threads: bool = False) -> Need:
    """Estimate the memory that loading these sessions takes under this configuration."""
    return sizing.need([session.devices for session in sessions], config, threads)


def estimate_in_words(sessions: Sequence[SurveyedSession], config: Config) -> str:
    """Say in a sentence how much memory loading these sessions should take."""
    memory, shm = need(sessions, config)
    return (
        f"{_described(sessions, config)} should take about {units.size(memory + shm)} of memory, "
        f"{units.size(shm)} of it in /dev/shm."
    )


def require_fit(
    sessions: Sequence[SurveyedSession], config: Config, limit: float | None, loaders: int = 1
) -> None:
    """Raise an error unless so many `loaders` of these sessions fit in memory and in `limit`."""
    if shortfall := Need(*(loaders * part for part in need(sessions, config))).shortfall(limit):
        twice = ", on both sides," if loaders > 1 else ""
        raise UserError(
            f"{_described(sessions, config)}{twice} would need {shortfall}. Let --tune find "
            f"settings that fit. {remedies.MORE_MEMORY} {remedies.FEWER_WORKERS}"
        )


def _described(sessions: Sequence[SurveyedSession], config: Config) -> str:
    """Describe the loading, as in "2 sessions with 4 workers each and batches of 142 MB"."""
    count, workers = len(sessions), config["dataloader"].get("num_workers") or 0
    batch = max(sizing.batch_bytes(session.devices, config) for session in sessions)
    return (
        f"{units.plural(count, 'session')} with {units.plural(workers, 'worker')}"
        f"{' each' if count > 1 else ''} and batches of {units.size(batch)}"
    )
