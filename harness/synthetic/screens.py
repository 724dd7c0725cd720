"""Screens, and single clips in each way of storing frames."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.synthetic import frames
from harness.synthetic.store import write_statistics, write_yaml


@dataclass(frozen=True)
class Screen:
    """Video trials at 30 Hz. After each come a blank and an image, for half a second each."""

    videos: int
    frames: int
    height: int
    width: int
    start: float = 1.0
    invalid: bool = False  # an invalid trial after each image; old libraries cannot open these
    encoded: bool = False  # H.264 and PNG in place of .npy
    seed: int = 0

    @property
    def period(self) -> float:
        """Seconds from one video's onset to the next."""
        return self.frames / frames.FRAME_RATE + (1.5 if self.invalid else 1.0)

    @property
    def nbytes(self) -> int:
        return self.videos * ((self.frames + 1) * (self.height * self.width + 8) + 6 * 4096)

    def trials(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each trial's modality, and the onset of each of its frames."""
        for video in range(self.videos):
            onset = self.start + video * self.period
            yield "video", onset + np.arange(self.frames) / frames.FRAME_RATE
            stills = ["blank", "image", "invalid"] if self.invalid else ["blank", "image"]
            for position, modality in enumerate(stills):
                yield modality, np.array([onset + self.frames / frames.FRAME_RATE + position / 2])

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(self.seed)
        (folder / "data").mkdir()
        write_statistics(folder, np.array([95.0]), np.array([20.0]))
        timestamps, first = [], 0
        for number, (modality, onsets) in enumerate(self.trials()):
            if modality in ("video", "image"):
                pixels = frames.movie(rng, len(onsets), self.height, self.width)
                details = self._write_pixels(folder / f"data/{number:05}", modality, pixels)
            else:
                details = {"tier": modality, "interleave_value": 128.0, "fill_value": 128.0}
            write_yaml(
                folder / f"meta/{number:05}.yml",
                modality=modality,
                image_size=[self.height, self.width],
                first_frame_idx=first,
                num_frames=len(onsets),
                **details,
            )
            timestamps.append(onsets)
            first += len(onsets)
        np.save(folder / "timestamps.npy", np.concatenate(timestamps))
        write_yaml(folder / "meta.yml", modality="screen", frame_rate=frames.FRAME_RATE)

    def _write_pixels(self, stem: Path, modality: str, pixels: np.ndarray) -> dict[str, Any]:
        if not self.encoded:
            np.save(stem, pixels if modality == "video" else pixels[0])
            return {"tier": "train"}
        path = stem.with_suffix(".mp4" if modality == "video" else ".png")
        if modality == "video":
            frames.write_video(path, pixels, frames.FRAME_RATE)
        else:
            frames.write_image(path, pixels[0])
        return {"tier": "train", "encoded": True, "file_format": path.suffix}


@dataclass(frozen=True)
class Clip:
    """The same frames in one `storage`: npy, raw, npz, npz_compressed, h264 or png."""

    storage: str
    frames: int
    height: int
    width: int
    keyframe_distance: int = 30

    @property
    def nbytes(self) -> int:
        return self.frames * (self.height * self.width + 4096)

    def pixels(self) -> np.ndarray:
        return frames.movie(np.random.default_rng(0), self.frames, self.height, self.width)

    def write(self, folder: Path) -> None:
        pixels = self.pixels()
        match self.storage:
            case "npy":
                np.save(folder / "clip.npy", pixels)
            case "raw":
                pixels.tofile(folder / "clip.mem")
            case "npz":
                np.savez(folder / "clip.npz", frames=pixels)
            case "npz_compressed":
                np.savez_compressed(folder / "clip.npz", frames=pixels)
            case "h264":
                frames.write_video(folder / "clip.mp4", pixels, self.keyframe_distance)
            case "png":
                for index, frame in enumerate(pixels):
                    frames.write_image(folder / f"{index:05}.png", frame)
            case _:
                raise ValueError(f"unknown storage {self.storage!r}")
