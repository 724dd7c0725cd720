"""A session as a torch dataset of fixed-length chunks."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .configs import DEFAULT_CONFIG
from .experiment import Experiment


class Transform:
    """Makes a tensor of a device's values, normalizing them in place if the config says so."""

    def __init__(self, folder: Path, normalization: str | None) -> None:
        if normalization not in (None, "normalize", "normalize_variance_only"):
            raise ValueError(f"use normalize or normalize_variance_only, not {normalization!r}")
        self.mean = np.load(folder / "meta/means.npy") if normalization == "normalize" else None
        self.std = np.load(folder / "meta/stds.npy") if normalization else None
        if self.std is not None and folder.name == "responses":  # silent neurons must not blow up
            self.std = np.maximum(self.std, 0.01 * np.nanmean(self.std))

    def __call__(self, values: np.ndarray) -> torch.Tensor:
        if values.dtype == np.uint8:
            values = values / np.float32(255)
        if self.std is not None:
            if values.dtype.kind != "f":
                values = values.astype(np.float32)
            if self.mean is not None:
                values -= self.mean
            values /= self.std
        return torch.from_numpy(values)


class ChunkDataset(Dataset):
    """An item holds every device's values over the same stretch of time."""

    def __init__(
        self,
        root_folder: str | Path,
        global_sampling_rate: float | None = None,
        global_chunk_size: int | None = None,
        *,
        modality_config: Mapping[str, Any] = DEFAULT_CONFIG["dataset"]["modality_config"],
        cache_data: bool = False,
        out_keys: Iterable[str] | None = None,
        normalize_timestamps: bool = True,
        add_behavior_as_channels: bool = False,
        safe_interval_threshold: float = 0.5,
        interpolate_precision: int = 5,
        replace_nans_with_means: bool = False,  # this and seed are accepted, and change nothing
        seed: int | None = None,
    ) -> None:
        self.root_folder, self.modality_config = Path(root_folder), modality_config
        self._experiment = Experiment(root_folder, modality_config, cache_data)
        devices = self._experiment.devices
        for name in ["screen", "responses"] if normalize_timestamps else ["screen"]:
            if name not in devices:
                raise ValueError(f"{name} must be in modality_config and in {root_folder}")
        meta = self.root_folder / "meta.json"
        details = json.loads(meta.read_bytes()) if meta.exists() else {}
        self.data_key = details.get("data_key", self.root_folder.name)
        self.out_keys = list(out_keys or [*devices, "timestamps"])
        self.add_behavior_as_channels = add_behavior_as_channels
        self._time_zero = devices["responses"].start_time if normalize_timestamps else None
        self._ticks = 10**interpolate_precision  # times are whole ticks, so that they never drift
        self.transforms: dict[str, Callable[[np.ndarray], torch.Tensor]] = {}
        self._steps, rates = {}, {}
        for name in devices:
            config = modality_config[name]
            normalization = (config.get("transforms") or {}).get("normalization")
            self.transforms[name] = Transform(self.root_folder / name, normalization)
            rates[name] = global_sampling_rate or config["sampling_rate"]
            steps = np.arange(global_chunk_size or config["chunk_size"])
            offset = round(config.get("offset", 0) * self._ticks)
            self._steps[name] = offset + steps * round(self._ticks / rates[name])
        self._starts = self._find_starts(rates["screen"], safe_interval_threshold)

    def _find_starts(self, rate: float, margin: float) -> np.ndarray:
        devices, chunk = self._experiment.devices, len(self._steps["screen"])
        lows, highs = zip(*(device.valid_interval for device in devices.values()), strict=True)
        grid = np.arange(max(lows) + margin, min(highs) - margin, 1.0 / rate)
        screen, config = devices["screen"], self.modality_config["screen"]
        admitted = np.array([_admits(config, trial.meta) for trial in screen.trials])
        onsets = screen.timestamps[screen.first_frames[:-1]]
        good = admitted[onsets.searchsorted(grid, "right") - 1]
        for name, device in devices.items():
            for options in (self.modality_config[name].get("filters") or {}).values():
                good &= _passes(options, device, grid)
        bad_before = np.append(0, np.cumsum(~good))
        starts = np.flatnonzero(bad_before[chunk:] == bad_before[:-chunk])
        return grid[starts[:: config.get("sample_stride", 1)]]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = round(self._starts[index] * self._ticks)
        item: dict[str, Any] = {}
        timestamps = {}
        for name, steps in self._steps.items():
            times = (start + steps) / self._ticks
            item[name] = self.transforms[name](self._experiment.interpolate(times, device=name))
            if self._time_zero is not None:
                times = (times - self._time_zero).astype(np.float32)
            timestamps[name] = torch.from_numpy(times)
        screen = item["screen"]
        item["screen"] = screen[None] if screen.ndim == 3 else screen.permute(3, 0, 1, 2)
        if self.add_behavior_as_channels:
            behavior = torch.cat([item["eye_tracker"], item["treadmill"]], dim=1).float()
            planes = behavior.T[:, :, None, None].expand(-1, *item["screen"].shape[1:])
            item["screen"] = torch.cat([item["screen"], planes])
        item["timestamps"] = timestamps
        return {key: item[key] for key in self.out_keys if key in item}


def _admits(config: Mapping[str, Any], meta: dict[str, Any]) -> bool:
    wanted = config.get("valid_condition") or {}
    conditions = [wanted] if isinstance(wanted, Mapping) else list(wanted)
    if config.get("include_blanks"):
        conditions.append({"tier": "blank"})
    return any(
        all(meta.get(key, "blank") == value for key, value in condition.items())
        for condition in conditions
    )


def _passes(options: Mapping[str, Any], device: Any, times: np.ndarray) -> np.ndarray:
    if options["__target__"].rpartition(".")[2] != "nan_filter":
        raise ValueError(f"the only filter is nan_filter, not {options['__target__']}")
    gaps, vicinity = device.nan_times(), options.get("vicinity", 0.05)
    begun = (gaps - vicinity).searchsorted(times, "right")
    return begun == (gaps + vicinity).searchsorted(times, "right")
