"""Reading one video as H.264, as images and as .npy, through each reader."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from harness.workloads import configs, interpolators
from harness.workloads.data import SYNTHETIC, Data
from harness.workloads.operation import over
from loaderbench.errors import Skip
from loaderbench.operation import Operation

Reader = Callable[[int, int], Any]  # (first frame, count) to (count, height, width) uint8


def _load(package: str) -> Any:
    """Import a package, or raise Skip if it does not load here."""
    try:
        return import_module(package)
    except Exception as error:  # torchcodec raises RuntimeError without FFmpeg's libraries
        reason = str(error).strip().partition("\n")[0]
        raise Skip(f"{package.partition('.')[0]} does not load here: {reason}") from None


def _pyav(folder: Path, threads: int) -> Reader:
    """Open the clip's video with PyAV, and return a reader of its frames."""
    av = _load("av")
    container = av.open(str(folder / "clip.mp4"))
    converter = av.video.reformatter.VideoReformatter()  # a new one for each frame costs more
    stream = container.streams.video[0]
    stream.thread_type, stream.thread_count = "AUTO", threads
    ticks = 1 / (stream.average_rate * stream.time_base)

    def read(first: int, count: int) -> np.ndarray:
        frames = []
        container.seek(int(first * ticks), stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= first * ticks:
                frames.append(converter.reformat(frame, format="gray", threads=1).to_ndarray())
            if len(frames) == count:
                break
        return np.stack(frames)

    return read


def _opencv(folder: Path, threads: int) -> Reader:
    """Open the clip's video with OpenCV, and return a reader of its frames."""
    cv2 = _load("cv2")
    video = cv2.VideoCapture(
        str(folder / "clip.mp4"), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads]
    )
    if not video.isOpened():
        raise Skip("this build of OpenCV cannot read H.264")

    def read(first: int, count: int) -> np.ndarray:
        video.set(cv2.CAP_PROP_POS_FRAMES, first)
        return np.stack([cv2.extractChannel(video.read()[1], 0) for _ in range(count)])

    return read


def _torchcodec(folder: Path, threads: int) -> Reader:
    video = _load("torchcodec.decoders").VideoDecoder(
        str(folder / "clip.mp4"), num_ffmpeg_threads=threads
    )
    return lambda first, count: video.get_frames_in_range(first, first + count).data[:, 0]


def _images(folder: Path, threads: int) -> Reader:
    cv2 = _load("cv2")
    paths = sorted(map(str, folder.iterdir()))
    return lambda first, count: np.stack(
        [cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths[first : first + count]]
    )


def _npy(folder: Path, threads: int) -> Reader:
    frames = np.load(folder / "clip.npy", mmap_mode="r")
    return lambda first, count: np.array(frames[first : first + count])


READERS = {
    "h264_pyav": _pyav,
    "h264_opencv": _opencv,
    "h264_torchcodec": _torchcodec,
    "png_opencv": _images,
    "npy": _npy,
}


def clip(storage: str, keyframe_distance: int = 30) -> Path:
    """Return the folder of one video trial of the chosen size, stored in this way."""
    size = synthetic.chosen_size()
    shape = size.frames, size.height, size.width
    return synthetic.cached(synthetic.Clip(storage, *shape, keyframe_distance))


def opening(source: str) -> Operation:
    """Open the clip and read its first frame, since readers put off different parts of opening."""
    folder = clip(source.partition("_")[0])
    return over([folder], lambda folder: READERS[source](folder, 1)(0, 1))


def sequential(source: str, threads: int = 1) -> Operation:
    """Read every frame of the clip in order. `source` names one of the READERS."""
    read = READERS[source](clip(source.partition("_")[0]), threads)
    return over([synthetic.chosen_size().frames], lambda count: read(0, count))


def chunk(source: str, keyframe_distance: int = 30) -> Operation:
    """Read one chunk from the middle of the clip. `source` names one of the READERS."""
    read = READERS[source](clip(source.partition("_")[0], keyframe_distance), 1)
    # The cost depends on the start, so every sample has all of them, each after a backward seek.
    last = synthetic.chosen_size().frames - configs.FRAMES
    starts = [round(last * share) for share in (0.72, 0.29)]
    return over(starts, lambda first: read(first, configs.FRAMES), burst=len(starts))


def bytes_on_disk(storage: str) -> int:
    return sum(file.stat().st_size for file in clip(storage).iterdir())


def through_library(cache_data: bool, data: Data = SYNTHETIC) -> Operation:
    """Ask the library's screen interpolator for one chunk of H.264."""
    return interpolators.query("encoded", data=data, cache_data=cache_data)


def opening_in_library(data: Data = SYNTHETIC) -> Operation:
    """Open a screen of encoded trials in the library."""
    return interpolators.opening("encoded", data)
