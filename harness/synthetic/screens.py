"""Screens, and single clips in each way of storing frames. The frames compress like video."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.synthetic.store import write_statistics, write_yaml

FRAME_RATE = 30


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
    stills: bool = False  # images and blanks take turns in place of each video

    @property
    def period(self) -> float:
        """Return the seconds from one video's onset to the next."""
        return self.frames / FRAME_RATE + (1.5 if self.invalid else 1.0)

    @property
    def nbytes(self) -> int:
        files = 6 + (self.frames // 10 if self.stills else 0)  # for each video, of a block each
        return self.videos * ((self.frames + 1) * (self.height * self.width + 8) + files * 4096)

    def trials(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each trial's modality, and the onset of each of its frames."""
        for video in range(self.videos):
            onset = self.start + video * self.period
            if self.stills:
                for position in range(2 * self.frames // FRAME_RATE):
                    yield "image" if position % 2 else "blank", np.array([onset + position / 2])
            else:
                yield "video", onset + np.arange(self.frames) / FRAME_RATE
            stills = ["blank", "image", "invalid"] if self.invalid else ["blank", "image"]
            for position, modality in enumerate(stills):
                yield modality, np.array([onset + self.frames / FRAME_RATE + position / 2])

    def write(self, folder: Path) -> None:
        rng = np.random.default_rng(self.seed)
        (folder / "data").mkdir()
        write_statistics(folder, np.array([95.0]), np.array([20.0]))
        timestamps, first = [], 0
        for number, (modality, onsets) in enumerate(self.trials()):
            if modality in ("video", "image"):
                pixels = _movie(rng, len(onsets), self.height, self.width)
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
        write_yaml(folder / "meta.yml", modality="screen", frame_rate=FRAME_RATE)

    def _write_pixels(self, stem: Path, modality: str, pixels: np.ndarray) -> dict[str, Any]:
        """Write one trial's frames, and return what its metadata must say of them."""
        if not self.encoded:
            np.save(stem, pixels if modality == "video" else pixels[0])
            return {"tier": "train"}
        path = stem.with_suffix(".mp4" if modality == "video" else ".png")
        if modality == "video":
            _write_video(path, pixels, FRAME_RATE)
        else:
            _write_image(path, pixels[0])
        return {"tier": "train", "encoded": True, "file_format": path.suffix}


@dataclass(frozen=True)
class Clip:
    """One video, stored as npy, raw, npz, npz_compressed, h264 or png. The frames are alike."""

    storage: str
    frames: int
    height: int
    width: int
    keyframe_distance: int = 30

    @property
    def nbytes(self) -> int:
        return self.frames * (self.height * self.width + 4096)

    def pixels(self) -> np.ndarray:
        return _movie(np.random.default_rng(0), self.frames, self.height, self.width)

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
                _write_video(folder / "clip.mp4", pixels, self.keyframe_distance)
            case "png":
                for index, frame in enumerate(pixels):
                    _write_image(folder / f"{index:05}.png", frame)
            case _:
                raise ValueError(f"unknown storage {self.storage!r}")


def _texture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Make cloud-like values in 0..127. Integer arithmetic makes them alike on every machine."""
    total = np.zeros((height, width), np.int64)
    for scale in (3, 9, 27):
        cells = rng.integers(0, 128, (height // scale + 3, width // scale + 3))
        layer = cells.repeat(scale, axis=0).repeat(scale, axis=1)
        for _ in range(2):  # a running mean along each axis
            sums = layer.cumsum(axis=0)
            layer = ((sums[scale:] - sums[:-scale]) // scale).T
        total += layer[:height, :width] * scale
    return (total // (3 + 9 + 27)).astype(np.uint8)


def _movie(rng: np.random.Generator, frames: int, height: int, width: int) -> np.ndarray:
    """Make (frames, height, width) uint8 of two textures that drift across each other."""
    travel = 48  # pixels by which the textures move, there and back
    back, front = (_texture(rng, height + travel, width + travel) for _ in range(2))
    out = np.empty((frames, height, width), np.uint8)
    for index in range(frames):
        x, y = (abs(step % (2 * travel) - travel) for step in (index, index // 3))
        out[index] = back[y : y + height, x : x + width]
        out[index] += front[travel - y :, travel - x :][:height, :width] // 2
    return out


def _write_video(path: Path, frames: np.ndarray, keyframe_distance: int) -> None:
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FRAME_RATE)
        stream.height, stream.width = frames.shape[1:]
        stream.pix_fmt = "yuv420p"
        # One encoder thread, or the bytes would depend on the number of cores.
        settings = f"keyint={keyframe_distance}:scenecut=0:threads=1"
        stream.options = {"crf": "20", "preset": "veryfast", "x264-params": settings}
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode())


def _write_image(path: Path, frame: np.ndarray) -> None:
    import av

    picture = av.VideoFrame.from_ndarray(frame, format="gray")
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width = frame.shape
    encoder.pix_fmt = "gray"
    path.write_bytes(b"".join(map(bytes, encoder.encode(picture) + encoder.encode())))
