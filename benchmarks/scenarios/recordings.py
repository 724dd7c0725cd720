"""Tiny recordings that can tell a bug.

Each device and channel differs from the others, sizes and rates do not divide evenly, and values
span many orders of size. They are written below the current folder, under names that are the same
on both sides.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from loaderbench.folders import digest

_TWIN = 100  # is added to a seed, so that a twin is none of the numbered sessions


class Recording(Protocol):
    def write(self, folder: Path) -> None: ...

    def twin(self) -> "Recording":
        """Describe a recording with the same file names, shapes and times, and other values."""


def written(recording: Recording, name: str = "") -> str:
    """Write a recording once, and return its folder.

    A check that changes the files gives it a `name` of its own.
    """
    folder = Path(name or f"{type(recording).__name__.lower()}-{digest(recording)}")
    if not folder.exists():
        folder.mkdir(parents=True)
        recording.write(folder)
    return str(folder)


def _write_meta(file: Path, **content: Any) -> None:
    """Write metadata as JSON, which is YAML too and much quicker. None leaves a key out."""
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def _write_statistics(folder: Path, means: np.ndarray, stds: np.ndarray) -> None:
    (folder / "meta").mkdir(exist_ok=True)
    np.save(folder / "meta/means.npy", means.astype(np.float32))
    np.save(folder / "meta/stds.npy", stds.astype(np.float32))


@dataclass(frozen=True)
class Sequence:
    signals: int = 5
    rate: float = 7.3
    start: float = 10.41
    rows: int = 83
    dtype: str = "float32"
    memmap: bool | None = True  # None leaves the key out
    shifts: tuple[float, float] | None = None  # the least and the greatest
    nans: tuple[int, ...] = ()  # rows, each with a NaN in another channel
    statistics: tuple[tuple[int, ...], ...] = ()  # the shapes of means and stds, if not (1, N)
    last_row: int = 0  # how many steps it lasts, up to end_time
    seed: int = 0
    fortran: bool = False  # the order of data.npy
    planes: tuple[int, ...] = ()  # of each signal, where several share their shift

    def twin(self) -> "Sequence":
        shifts = self.shifts and (self.shifts[1], self.shifts[0])
        nans = tuple(row - 9 for row in self.nans)
        return replace(self, seed=self.seed + _TWIN, shifts=shifts, nans=nans)

    @property
    def end(self) -> float:
        return self.start + (self.rows - 1 + self.last_row) / self.rate

    def values(self) -> np.ndarray:
        rng = np.random.default_rng([self.seed, self.signals])
        scales = 10.0 ** np.resize([1, -3, 3, 0, -1, 2, -2], self.signals)
        values = (rng.random((self.rows, self.signals)) * 3 - 1 + np.arange(self.signals)) * scales
        for channel, row in enumerate(self.nans):
            values[row, channel % self.signals] = np.nan
        if np.dtype(self.dtype).kind == "u":
            values = np.abs(values) % np.iinfo(self.dtype).max
        return values.astype(self.dtype, order="F" if self.fortran else "C")

    def write(self, folder: Path) -> None:
        values = self.values()
        if self.memmap:
            values.tofile(folder / "data.mem")
        else:
            np.save(folder / "data.npy", values)
        # Not quite the data's own, so that it shows whether they are computed anew.
        means, stds = 1.1 * np.nanmean(values, axis=0), 0.8 * np.nanstd(values, axis=0)
        shapes = self.statistics or ((1, self.signals),) * 2
        _write_statistics(folder, np.resize(means, shapes[0]), np.resize(stds, shapes[1]))
        if self.shifts:
            shifts = np.roll(np.linspace(*self.shifts, self.signals), 2)
            shifts = shifts[list(self.planes)] if self.planes else shifts
            np.save(folder / "meta/phase_shifts.npy", shifts)
        _write_meta(
            folder / "meta.yml",
            modality="sequence",
            sampling_rate=self.rate,
            start_time=self.start,
            end_time=self.end,
            n_signals=self.signals,
            n_timestamps=self.rows,
            dtype=self.dtype,
            is_mem_mapped=self.memmap,
            phase_shift_per_signal=bool(self.shifts) or None,
        )


@dataclass(frozen=True)
class Trial:
    modality: str
    seconds: float
    tier: str | None
    valid: bool | None = True
    size: tuple[int, ...] = ()  # if it is not the screen's
    dtype: str = ""  # likewise
    repeats: int | None = None  # the earlier trial whose stimulus it shows again


TRIALS = (
    Trial("video", 1.5, "train"),
    Trial("blank", 0.25, "blank", None),
    Trial("image", 0.75, "train"),
    Trial("video", 1.25, "validation"),
    Trial("invalid", 0.25, "invalid", False),
    Trial("video", 1.125, "train", False),
    Trial("blank", 0.625, None, None),
    Trial("video", 1.375, "train"),
    Trial("image", 0.875, "test"),
    Trial("video", 0.5, "test"),
    Trial("video", 1.625, "train"),
)


@dataclass(frozen=True)
class Screen:
    size: tuple[int, ...] = (7, 10)
    rate: float = 13.7
    start: float = 11.3
    dtype: str = "uint8"
    named: bool = False  # the files have the names of their stimuli
    says_named: bool | None = None  # in meta.yml
    statistics: tuple[tuple[int, ...], ...] = ((1,), (1,))
    trials: tuple[Trial, ...] = TRIALS
    seed: int = 0
    fortran: bool = False  # the order of the trials' files
    levels: tuple[float, float] = (0, 255)  # the least and the greatest pixel
    grey: float = 100.5  # of a blank, less its trial's number
    jitter: float = 0  # the share of a frame's time by which a video's later frames may be late

    def twin(self) -> "Screen":
        return replace(self, seed=self.seed + _TWIN, grey=self.grey - 30)

    def onsets(self) -> Iterator[np.ndarray]:
        """Yield the onsets of each trial's frames."""
        start, rng = self.start, np.random.default_rng(self.seed)
        for trial in self.trials:
            frames = int(trial.seconds * self.rate) if trial.modality == "video" else 1
            late = np.append(0, self.jitter * rng.random(frames - 1))
            yield start + (np.arange(frames) + late) / self.rate
            start += trial.seconds

    def write(self, folder: Path) -> None:
        rng, first = np.random.default_rng(self.seed), 0
        _write_statistics(
            folder,
            rng.uniform(90, 140, self.statistics[0]),
            rng.uniform(40, 70, self.statistics[1]),
        )
        (folder / "data").mkdir()
        (folder / "meta/notes.yml").write_text("modality: none of the trials\n")
        for number, (trial, onsets) in enumerate(zip(self.trials, self.onsets(), strict=True)):
            stimulus = f"stimulus-{99 - (number if trial.repeats is None else trial.repeats)}"
            is_shown = trial.modality in ("video", "image")
            size = trial.size or self.size
            if is_shown:
                pixels = rng.uniform(*self.levels, (len(onsets), *size))
                is_flat = trial.modality == "image" and trial.tier == "train"  # both forms occur
                stem = stimulus if self.named else f"{number:05}"
                stored = (pixels[0] if is_flat else pixels).astype(
                    trial.dtype or self.dtype, order="F" if self.fortran else "C"
                )
                np.save(folder / "data" / stem, stored)
            _write_meta(
                folder / f"meta/{number:05}.yml",
                modality=trial.modality,
                image_size=size,
                first_frame_idx=first,
                num_frames=len(onsets),
                tier=trial.tier,
                valid_trial=trial.valid,
                interleave_value=None if is_shown else self.grey + number,
                stimulus_name=stimulus if self.named else None,
            )
            first += len(onsets)
        np.save(folder / "timestamps.npy", np.concatenate([*self.onsets()]))
        _write_meta(folder / "meta.yml", modality="screen", use_stimuli_names=self.says_named)


@dataclass(frozen=True)
class Intervals:
    # Unsorted, overlapping, touching, of no length, and beyond both ends. `events.py` has others.
    labels: tuple[tuple[str, tuple[tuple[float, float], ...]], ...] = (
        ("train", ((14.25, 15.5), (9.0, 11.75), (15.0, 16.125), (16.125, 17.0))),
        ("running", ((12.5, 12.5), (12.75, 13.0), (19.5, 30.0))),
        ("asleep", ((18.0, 18.5),)),
    )
    start: float = 10.25
    end: float = 21.5
    dtype: str = "float64"
    fortran: bool = False

    def twin(self) -> "Intervals":
        later = (
            (label, tuple((start + 0.75, end + 0.75) for start, end in rows))
            for label, rows in self.labels
        )
        return replace(self, labels=tuple(later))

    def write(self, folder: Path) -> None:
        files = {label: f"{index}.npy" for index, (label, _) in enumerate(self.labels)}
        for label, rows in self.labels:
            edges = np.reshape(rows, (-1, 2)).astype(self.dtype, order="F" if self.fortran else "C")
            np.save(folder / files[label], edges)
        times = {"start_time": self.start, "end_time": self.end}
        _write_meta(folder / "meta.yml", modality="time_interval", labels=files, **times)


@dataclass(frozen=True)
class Spikes:
    counts: tuple[int, ...] = (40, 0, 300, 1, 90)
    memmap: bool | None = None
    dtype: str | None = None
    n_signals: int | None = None
    start: float = 10.25
    end: float = 21.5
    seed: int = 0

    def twin(self) -> "Spikes":
        return replace(self, seed=self.seed + _TWIN)

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(self.seed)
        # On a grid, so that some fall exactly on the edges of a window.
        first, last = round(16 * self.start) - 8, round(16 * self.end) + 8
        ticks = (rng.integers(first, last, count) for count in self.counts)
        times = np.concatenate([np.sort(one) / 16 for one in ticks]).astype(self.dtype)
        if self.memmap:
            times.tofile(folder / "spikes.mem")
        else:
            np.save(folder / "spikes.npy", times)
        _write_meta(
            folder / "meta.yml",
            modality="spikes",
            start_time=self.start,
            end_time=self.end,
            spike_indices=[0, *np.cumsum(self.counts).tolist()],
            is_mem_mapped=self.memmap,
            dtype=self.dtype,
            n_signals=self.n_signals,
        )


@dataclass(frozen=True)
class Session:
    devices: Mapping[str, Any]
    meta: str | None = None  # the text of meta.json

    def twin(self) -> "Session":
        return replace(self, devices={name: one.twin() for name, one in self.devices.items()})

    def write(self, folder: Path) -> None:
        for name, device in self.devices.items():
            (folder / name).mkdir()
            device.write(folder / name)
        (folder / "notes").write_text("A file beside the devices.")
        if self.meta is not None:
            (folder / "meta.json").write_text(self.meta)

    def changed(self, device: str, **changes: Any) -> "Session":
        """Return the session with some fields of one device replaced."""
        return replace(
            self, devices={**self.devices, device: replace(self.devices[device], **changes)}
        )


def session(number: int = 0) -> Session:
    """Describe a session. Each number gives another length, other values and more neurons."""
    devices = {
        "screen": Screen(trials=TRIALS[: len(TRIALS) - 3 * number], seed=number),
        "responses": Sequence(5 + number, shifts=(0.011, 0.12), seed=number),
        "eye_tracker": Sequence(4, 19.9, 11.52, 240, nans=(19, 20, 141, 190), seed=number),
        "treadmill": Sequence(1, 51.1, 9.07, 612, memmap=False, nans=(330, 555), seed=number),
    }
    return Session(devices, json.dumps({"data_key": f"mouse-{number}"}))


def aligned_session() -> Session:
    """Describe a session whose times are exact in binary, so that 8 Hz meets its trials' ends."""
    devices = {
        "screen": Screen(rate=8, start=11),
        "responses": Sequence(5, 4, 10, 60, shifts=(0, 0.125)),
        "eye_tracker": Sequence(4, 16, 10.5, 200, nans=(0, 40, 44, 121, 199)),
        "treadmill": Sequence(1, 32, 9, 500, nans=(300,)),
    }
    return Session(devices)


def spoil(folder: str, matches: Callable[[Path], bool]) -> None:
    """Overwrite the end of each matching file, to show whether cached data is read again."""
    for file in filter(matches, Path(folder).rglob("*")):
        with file.open("r+b") as opened:
            opened.seek(-min(64, file.stat().st_size), 2)
            opened.write(bytes(64))
