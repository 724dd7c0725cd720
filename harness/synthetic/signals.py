"""The devices that are not screens: sequences, time intervals and spikes."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from harness.synthetic.store import write_statistics, write_yaml


def _write_npy_header(file: BinaryIO, dtype: str, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(
        file, {"descr": dtype, "fortran_order": False, "shape": shape}
    )


@dataclass(frozen=True)
class Sequence:
    """Regularly sampled float32 signals, uniform in [0, 4)."""

    seconds: float
    signals: int
    rate: float = 8.0
    start: float = 0.0
    memmap: bool = True
    shifted: bool = False
    nans: bool = False  # one row in every 101
    seed: int = 0
    fortran: bool = False  # the order of data.npy, so it needs memmap=False

    @property
    def rows(self) -> int:
        return round(self.seconds * self.rate)

    @property
    def nbytes(self) -> int:
        return (self.rows + 4) * self.signals * 4

    def write(self, folder: Path) -> None:
        """Write the signals in blocks, so that a long recording in C order needs no more memory."""
        rng = np.random.default_rng([self.seed, self.signals])
        total, squares, count = np.zeros(self.signals), np.zeros(self.signals), 0
        step = max(1, 2**20 // self.signals)
        with open(folder / ("data.mem" if self.memmap else "data.npy"), "wb") as file:
            if not self.memmap:
                _write_npy_header(file, "<f4", (self.rows, self.signals))
            for first in range(0, self.rows, step):
                rows = np.arange(first, min(first + step, self.rows))
                block = rng.random((len(rows), self.signals), dtype=np.float32) * 4
                gaps = (rows % 101 == 100) & self.nans
                kept = block[~gaps].astype(np.float64)
                total += kept.sum(axis=0)
                squares += (kept**2).sum(axis=0)
                count += len(kept)
                block[gaps] = np.nan
                file.write(block.tobytes())
        if self.fortran:
            np.save(folder / "data.npy", np.asfortranarray(np.load(folder / "data.npy")))
        means = total / count
        write_statistics(folder, means[None], np.sqrt(squares / count - means**2)[None])
        if self.shifted:
            np.save(folder / "meta/phase_shifts.npy", rng.random(self.signals) / self.rate)
        write_yaml(
            folder / "meta.yml",
            modality="sequence",
            sampling_rate=self.rate,
            start_time=self.start,
            end_time=self.start + self.rows / self.rate,
            n_signals=self.signals,
            n_timestamps=self.rows,
            dtype="float32",
            is_mem_mapped=self.memmap,
            phase_shift_per_signal=self.shifted,
        )


@dataclass(frozen=True)
class Intervals:
    """Three labels, each on for `count` sorted, separate intervals."""

    seconds: float
    count: int = 200
    seed: int = 0
    start: float = 0.0

    @property
    def nbytes(self) -> int:
        return 3 * self.count * 16

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(self.seed)
        labels = {label: f"{label}.npy" for label in ("test", "train", "validation")}
        for name in labels.values():
            edges = self.start + np.sort(rng.random(2 * self.count) * self.seconds)
            np.save(folder / name, edges.reshape(-1, 2))
        write_yaml(
            folder / "meta.yml",
            modality="time_interval",
            start_time=self.start,
            end_time=self.start + self.seconds,
            labels=labels,
        )


@dataclass(frozen=True)
class Spikes:
    """Neurons that fire as Poisson processes."""

    seconds: float
    neurons: int
    rate: float = 5.0
    memmap: bool = False
    seed: int = 0
    start: float = 0.0

    @property
    def nbytes(self) -> int:
        return round(self.seconds * self.rate * self.neurons * 8.1)

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(self.seed)
        counts = rng.poisson(self.rate * self.seconds, self.neurons)
        with open(folder / ("spikes.mem" if self.memmap else "spikes.npy"), "wb") as file:
            if not self.memmap:
                _write_npy_header(file, "<f8", (int(counts.sum()),))
            for count in counts:
                file.write(np.sort(self.start + rng.random(count) * self.seconds).tobytes())
        write_yaml(
            folder / "meta.yml",
            modality="spikes",
            start_time=self.start,
            end_time=self.start + self.seconds,
            n_signals=self.neurons,
            dtype="float64",
            is_mem_mapped=self.memmap,
            spike_indices=[0, *np.cumsum(counts).tolist()],
        )
