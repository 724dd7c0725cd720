"""One device's values at any times."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from .files import StoredArray, read_yaml
from .resize import resize
from .trials import EncodedVideoTrial as EncodedVideoTrial
from .trials import open_trials

Meta = dict[str, Any]


class Interpolator:
    """Open one with `create`. A query changes no state, so threads may share it."""

    def __init__(self, folder: Path, meta: Meta) -> None:
        self.root_folder = folder
        self.start_time, self.end_time = meta["start_time"], meta["end_time"]
        self.valid_interval = self.start_time, self.end_time

    @staticmethod
    def create(root_folder: str | Path, cache_data: bool = False, **options: Any) -> Any:
        folder = Path(root_folder)
        meta = read_yaml(folder / "meta.yml")
        shifted = meta.get("phase_shift_per_signal")
        kinds: dict[str, Any] = {
            "sequence": PhaseShiftedSequenceInterpolator if shifted else SequenceInterpolator,
            "screen": ScreenInterpolator,
            "time_interval": TimeIntervalInterpolator,
            "spikes": SpikeInterpolator,
        }
        if meta.get("modality") not in kinds:
            raise ValueError(f"the modality in {folder}/meta.yml must be one of {list(kinds)}")
        return kinds[meta["modality"]](folder, meta, cache_data, **options)

    def interpolate(self, times: Any, return_valid: bool = False) -> Any:
        """A new array with a row for each time in range, and on request those times' positions."""
        times = np.asarray(times, np.float64)
        valid = self._covers(times).nonzero()[0]
        values = self._values(times[valid])
        return (values, valid) if return_valid else values

    def _covers(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.valid_interval[0]) & (times <= self.valid_interval[1])

    def _values(self, times: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def close(self) -> None:
        """Nothing to do: a mapped file is closed with the last reference to it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class SequenceInterpolator(Interpolator):
    """Regularly sampled signals: the sample before each time, or a blend with the one after."""

    def __init__(
        self,
        folder: Path,
        meta: Meta,
        cache_data: bool,
        interpolation_mode: str = "nearest_neighbor",
        keep_nans: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__(folder, meta)
        if interpolation_mode not in ("nearest_neighbor", "linear"):
            raise ValueError(f"use nearest_neighbor or linear, not {interpolation_mode!r}")
        self.linear, self.keep_nans = interpolation_mode == "linear", keep_nans
        self.time_delta = 1.0 / meta["sampling_rate"]
        if meta.get("is_mem_mapped"):
            shape = meta["n_timestamps"], meta["n_signals"]
            self._stored = StoredArray(folder / "data.mem", cache_data, meta["dtype"], shape)
        else:
            self._stored = StoredArray(folder / "data.npy", cache_data)
        self.n_timestamps, self.n_signals = self._stored.array.shape
        self._least_shift = 0.0

    def nan_times(self) -> np.ndarray:
        """The time of each row that holds a NaN."""
        data = self._stored.array
        gaps = [np.isnan(data[block]).any(axis=1) for block in self._blocks(len(data), 2**20)]
        return self.start_time + np.flatnonzero(np.concatenate(gaps)) * self.time_delta

    def _blocks(self, rows: int, values: int) -> Iterator[slice]:
        step = max(1, values // self.n_signals)
        return (slice(first, first + step) for first in range(0, rows, step))

    def _position(self, times: np.ndarray) -> np.ndarray:
        # The format fixes this order: multiplying by the rate would round to other rows.
        position = times - self.start_time
        position /= self.time_delta
        return position

    def _row(self, times: np.ndarray) -> np.ndarray:
        rows = self._position(times).astype(np.intp)
        if rows.size and rows.max() >= self.n_timestamps:  # the last sample lasts until end_time
            np.minimum(rows, self.n_timestamps - 1, out=rows)
        return rows

    def _row_and_weight(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        position = self._position(times)
        rows = position.astype(np.intp)
        position -= rows
        return rows, position

    def _covers(self, times: np.ndarray) -> np.ndarray:
        covered = super()._covers(times)
        if self.linear:
            covered &= self._position(times - self._least_shift) < self.n_timestamps - 1
        return covered

    def _values(self, times: np.ndarray) -> np.ndarray:
        if not self.linear:
            return self._nearest(times)
        out = np.empty((len(times), self.n_signals))
        finite = self._blend(times, out)
        if not finite and not self.keep_nans:
            gaps = np.isnan(out)
            with np.errstate(invalid="ignore"):  # a column with no number stays NaN
                np.copyto(out, out.sum(axis=0, where=~gaps) / (~gaps).sum(axis=0), where=gaps)
        return out

    def _nearest(self, times: np.ndarray) -> np.ndarray:
        return self._stored.array.take(self._row(times), axis=0)

    def _blend(self, times: np.ndarray, out: np.ndarray) -> bool:
        """Fill `out`, and say whether it is known to be finite."""
        finite = True
        for first in range(0, len(times), 32):  # the matrix grows with the square of the block
            block = out[first : first + 32]
            rows, weight = self._row_and_weight(times[first : first + 32])
            needed = np.unique(np.concatenate([rows, rows + 1]))
            samples, at = self._stored.array[needed], needed.searchsorted(rows)
            if np.isfinite(samples).all():
                matrix, line = np.zeros((len(rows), len(needed))), np.arange(len(rows))
                matrix[line, at], matrix[line, at + 1] = 1 - weight, weight
                np.matmul(matrix, samples.astype(np.float64), out=block)
            else:  # a product would spread one NaN down its whole column
                finite = False
                block[:] = (1 - weight[:, None]) * samples[at] + weight[:, None] * samples[at + 1]
        return finite


class PhaseShiftedSequenceInterpolator(SequenceInterpolator):
    """Signals that were each sampled with a delay of their own."""

    BLOCK = 32768  # values handled at once, so that the temporaries stay in the processor's cache

    def __init__(self, folder: Path, meta: Meta, cache_data: bool, **options: Any) -> None:
        super().__init__(folder, meta, cache_data, **options)
        self._shifts = np.load(folder / "meta/phase_shifts.npy").astype(np.float64)
        self._least_shift = self._shifts.min()
        self._columns = np.arange(self.n_signals)
        self.valid_interval = (
            self.start_time + self._shifts.max(),
            self.end_time + self._least_shift,
        )

    def _gather(self, rows: np.ndarray, *later: int) -> list[np.ndarray]:
        """Each signal's sample at its own row plus each of `later`. `rows` is used up."""
        rows *= self.n_signals
        rows += self._columns
        return [self._stored.array[step:].reshape(-1).take(rows) for step in later]

    def _nearest(self, times: np.ndarray) -> np.ndarray:
        out = np.empty((len(times), self.n_signals), self._stored.array.dtype)
        for block in self._blocks(len(times), self.BLOCK):
            (out[block],) = self._gather(self._row(times[block, None] - self._shifts), 0)
        return out

    def _blend(self, times: np.ndarray, out: np.ndarray) -> bool:
        for block in self._blocks(len(times), self.BLOCK):
            rows, weight = self._row_and_weight(times[block, None] - self._shifts)
            before, after = self._gather(rows, 0, 1)
            values = np.subtract(1, weight, out=out[block])
            values *= before
            weight *= after
            values += weight
        return bool(np.isfinite(out.max(initial=0)))


class ScreenInterpolator(Interpolator):
    """The frame on the screen at each time, as float32."""

    def __init__(
        self,
        folder: Path,
        meta: Meta,
        cache_data: bool,
        rescale: bool = False,
        rescale_size: Any = None,
        **ignored: Any,
    ) -> None:
        self.timestamps = np.load(folder / "timestamps.npy")
        first, last = self.timestamps[0], self.timestamps[-1]
        super().__init__(folder, {"start_time": first, "end_time": last})
        self.trials = open_trials(folder, bool(meta.get("use_stimuli_names")), cache_data)
        self.first_frames = np.cumsum([0] + [trial.length for trial in self.trials])
        if self.first_frames[-1] != len(self.timestamps):
            counts = f"{self.first_frames[-1]} frames and {len(self.timestamps)} timestamps"
            raise ValueError(f"{folder} has {counts}")
        self.rescale, self.size = rescale, tuple(rescale_size or self.trials[0].size)
        if not rescale and self.size != self.trials[0].size:
            raise ValueError("rescale_size needs rescale=True")

    def _values(self, times: np.ndarray) -> np.ndarray:
        out = np.empty((len(times), *self.size), np.float32)
        if not len(times):
            return out
        frames = self.timestamps.searchsorted(times + 1e-4) - 1
        trials = self.first_frames.searchsorted(frames, "right") - 1
        frames -= self.first_frames[trials]
        cuts = (trials[1:] != trials[:-1]).nonzero()[0] + 1
        for first, end in pairwise([0, *cuts.tolist(), len(times)]):
            pixels = self.trials[trials[first]].read(frames[first:end])
            out[first:end] = resize(pixels, *self.size) if self.rescale else pixels
        return out


class TimeIntervalInterpolator(Interpolator):
    """Whether each label is on at each time. The files are small, so they are always cached."""

    def __init__(self, folder: Path, meta: Meta, cache_data: bool, **ignored: Any) -> None:
        super().__init__(folder, meta)
        self._labels = []
        for name in meta["labels"].values():
            rows = np.load(folder / name).reshape(-1, 2)
            rows = rows[rows[:, 0] < rows[:, 1]]
            self._labels.append((np.sort(rows[:, 0]), np.sort(rows[:, 1])))

    def _values(self, times: np.ndarray) -> np.ndarray:
        out = np.zeros((len(times), len(self._labels)), bool)
        for column, (starts, ends) in enumerate(self._labels):
            # A label is on while more of its intervals have begun than have ended.
            out[:, column] = starts.searchsorted(times, "right") > ends.searchsorted(times, "right")
        return out


class SpikeInterpolator(Interpolator):
    """Each neuron's number of spikes in a window at each time."""

    def __init__(
        self,
        folder: Path,
        meta: Meta,
        cache_data: bool,
        interpolation_window: float = 0.3,
        interpolation_align: str = "center",
        smoothing_sigma: float = 0.0,
    ) -> None:
        super().__init__(folder, meta)
        shares = {"center": (0.5, 0.5), "left": (0, 1), "right": (1, 0)}
        if interpolation_align not in shares:
            raise ValueError(f"use center, left or right, not {interpolation_align!r}")
        self._before, self._after = (interpolation_window * s for s in shares[interpolation_align])
        self.smoothing_sigma = smoothing_sigma
        self._offsets = np.array(meta["spike_indices"], np.intp)
        self.n_signals = len(self._offsets) - 1
        name = "spikes.mem" if meta.get("is_mem_mapped") else "spikes.npy"
        self._stored = StoredArray(folder / name, cache_data, meta.get("dtype", "float64"))

    def _values(self, times: np.ndarray) -> np.ndarray:
        if not len(times):
            return np.empty((0, self.n_signals))
        edges, at = np.unique(np.append(times - self._before, times + self._after), False, True)
        totals = self._running_totals(edges)
        counts = np.empty((len(times), self.n_signals))
        for block in range(0, len(times), 16):  # small temporaries cost no page faults
            left, right = at.reshape(2, -1)[:, block : block + 16]
            np.subtract(totals[right], totals[left], out=counts[block : block + 16])
        return _smooth(counts, self.smoothing_sigma) if self.smoothing_sigma > 0 else counts

    def _running_totals(self, edges: np.ndarray) -> np.ndarray:
        """Each neuron's spikes before each sorted edge, up to a constant for each neuron."""
        first = self._bisect(edges[0])
        lengths = self._bisect(edges[-1]) - first
        if lengths.sum() > 4 * len(edges) * self.n_signals:  # far apart: skip the spikes between
            return np.stack([self._bisect(edge) for edge in edges])
        neurons = np.repeat(np.arange(self.n_signals), lengths)
        places = np.arange(len(neurons)) + (first + lengths - lengths.cumsum())[neurons]
        bins = edges.searchsorted(self._stored.array[places], "right") * self.n_signals + neurons
        totals = np.bincount(bins, minlength=len(edges) * self.n_signals).reshape(len(edges), -1)
        for previous, row in pairwise(totals):  # much quicker than cumsum along the first axis
            row += previous
        return totals

    def _bisect(self, time: np.float64) -> np.ndarray:
        """The place of each neuron's first spike at or after `time`."""
        low, high = self._offsets[:-1], self._offsets[1:]
        while (searching := low < high).any():
            middle = (low + high) >> 1
            early = searching & (self._stored.array.take(middle, mode="clip") < time)
            low, high = np.where(early, middle + 1, low), np.where(early, high, middle)
        return low


def _smooth(rows: np.ndarray, sigma: float) -> np.ndarray:
    radius = int(4 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    padded = np.pad(rows, [(radius, radius), (0, 0)], "symmetric")
    out = np.zeros_like(rows)
    for offset, weight in enumerate(weights / weights.sum()):
        out += weight * padded[offset : offset + len(rows)]
    return out
