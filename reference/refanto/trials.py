"""The trials of a screen: where each one's frames come from."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .files import read_yaml


class Trial:
    """A video or an image in a .npy file."""

    def __init__(self, meta: dict[str, Any], path: Path, cache_data: bool) -> None:
        self.meta = meta
        self.path = path
        self.length = meta["num_frames"] if meta["modality"] == "video" else 1
        self.size = tuple(meta["image_size"])
        self._cache = np.array(self._load(np.arange(self.length))) if cache_data else None

    def read(self, frames: np.ndarray) -> np.ndarray:
        """The frames in their stored dtype. A still gives one, for the caller to broadcast."""
        if self.length == 1:
            frames = frames[:1]
        return self._load(frames) if self._cache is None else _select(self._cache, frames)

    def _load(self, frames: np.ndarray) -> np.ndarray:
        # Mapped for one read only: a screen can have more trials than a process may have files.
        stored = np.load(self.path, mmap_mode="r")
        return _select(np.asarray(stored).reshape(-1, *self.size), frames)


class BlankTrial(Trial):
    """One constant frame, with no file."""

    def _load(self, frames: np.ndarray) -> np.ndarray:
        return np.full((1, *self.size), self.meta["interleave_value"], np.float32)


class EncodedVideoTrial(Trial):
    """A constant-rate video or an image, decoded by PyAV. No decoder is shared between reads."""

    def _load(self, frames: np.ndarray) -> np.ndarray:
        import av

        wanted, first = set(frames.tolist()), int(frames.min())
        pixels = "gray" if len(self.size) == 2 else "rgb24"
        found: dict[int, np.ndarray] = {}
        with av.open(str(self.path)) as container:
            stream: Any = container.streams.video[0]
            stream.thread_count = 1
            origin, ticks = stream.start_time or 0, 1 / (stream.guessed_rate * stream.time_base)
            if first:
                container.seek(origin + round(first * ticks), stream=stream)
            for picture in container.decode(video=0):
                index = round(((picture.pts or 0) - origin) / ticks)
                if index in wanted:
                    # PyAV keeps its scaler, and a fork would wait for ever for that one's threads.
                    found[index] = picture.to_ndarray(format=pixels, threads=1)
                if len(found) == len(wanted):
                    return np.stack([found[frame] for frame in frames.tolist()])
        raise ValueError(f"{self.path} has no frame {min(wanted - found.keys())}")


def open_trials(folder: Path, by_name: bool, cache_data: bool) -> list[Trial]:
    trials = []
    for name, meta in _descriptions(folder).items():
        kind = EncodedVideoTrial if meta.get("encoded") else Trial
        if meta["modality"] in ("blank", "invalid"):
            kind = BlankTrial
        stem = meta.get("stimulus_name", name) if by_name else name
        data = folder / "data" / f"{stem}{meta.get('file_format', '.npy')}"
        trials.append(kind(meta, data, cache_data))
    return trials


def _descriptions(folder: Path) -> dict[str, Any]:
    """Of each trial, by its name: from the index if there is one, or else from the trial files."""
    index = folder / "combined_meta.json"
    if index.exists():
        return json.loads(index.read_bytes())
    files = sorted(folder.glob("meta/" + "[0-9]" * 5 + ".yml"))
    return {file.stem: read_yaml(file) for file in files}


def _select(pixels: np.ndarray, frames: np.ndarray) -> np.ndarray:
    if (frames[1:] - frames[:-1] == 1).all():
        return pixels[frames[0] : frames[-1] + 1]  # a view: the caller's cast is the only copy
    return pixels[frames]
