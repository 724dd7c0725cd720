"""Frames that compress like video, and the files that hold them."""

from pathlib import Path

import numpy as np

FRAME_RATE = 30


def _texture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Cloud-like values in 0..127. Integer arithmetic makes them the same on every machine."""
    total = np.zeros((height, width), np.int64)
    for scale in (3, 9, 27):
        cells = rng.integers(0, 128, (height // scale + 3, width // scale + 3))
        layer = cells.repeat(scale, axis=0).repeat(scale, axis=1)
        for _ in range(2):
            sums = layer.cumsum(axis=0)
            layer = ((sums[scale:] - sums[:-scale]) // scale).T
        total += layer[:height, :width] * scale
    return (total // (3 + 9 + 27)).astype(np.uint8)


def movie(rng: np.random.Generator, frames: int, height: int, width: int) -> np.ndarray:
    """Two textures that drift across each other, as (frames, height, width) uint8."""
    travel = 48
    back, front = (_texture(rng, height + travel, width + travel) for _ in range(2))
    out = np.empty((frames, height, width), np.uint8)
    for index in range(frames):
        x, y = (abs(step % (2 * travel) - travel) for step in (index, index // 3))
        out[index] = back[y : y + height, x : x + width]
        out[index] += front[travel - y :, travel - x :][:height, :width] // 2
    return out


def write_video(path: Path, frames: np.ndarray, keyframe_distance: int) -> None:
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


def write_image(path: Path, frame: np.ndarray) -> None:
    import av

    picture = av.VideoFrame.from_ndarray(frame, format="gray")
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width = frame.shape
    encoder.pix_fmt = "gray"
    path.write_bytes(b"".join(map(bytes, encoder.encode(picture) + encoder.encode())))
