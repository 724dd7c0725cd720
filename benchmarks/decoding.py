"""One video trial as H.264, as images and as .npy."""

from harness.workloads import decoding
from harness.workloads.cases import Timed, Tracked

VIDEO_READERS = ["h264_pyav", "h264_opencv", "h264_torchcodec"]
SOURCES = [*VIDEO_READERS, "png_opencv", "npy"]


class ControlOpen(Timed):
    """Opening the trial and reading its first frame."""

    revision = 1
    rounds = 1
    params = (SOURCES,)
    param_names = ["source"]
    workload = decoding.opening

    def time_open(self, source: str) -> None:
        self.run()


class ControlSequential(Timed):
    """Every frame, in order, on one thread."""

    revision = 1
    rounds = 1
    params = (SOURCES,)
    param_names = ["source"]
    workload = decoding.sequential

    def time_read(self, source: str) -> None:
        self.run()


class ControlThreads(Timed):
    """Every frame, in order, on more threads."""

    revision = 1
    rounds = 1
    params = (VIDEO_READERS, [2])
    param_names = ["source", "threads"]
    workload = decoding.sequential

    def time_read(self, source: str, threads: int) -> None:
        self.run()


class ControlChunk(Timed):
    """60 frames from the middle, with a keyframe every 30."""

    revision = 1
    rounds = 1
    params = (SOURCES,)
    param_names = ["source"]
    workload = decoding.chunk

    def time_read(self, source: str) -> None:
        self.run()


class ControlKeyframes(Timed):
    """60 frames from the middle, with keyframes closer and further apart."""

    revision = 1
    rounds = 1
    params = (VIDEO_READERS, [5, 300])
    param_names = ["source", "keyframe_distance"]
    workload = decoding.chunk

    def time_read(self, source: str, keyframe_distance: int) -> None:
        self.run()


class ControlSize(Tracked):
    """The trial's bytes on disk."""

    revision = 1
    params = (["h264", "png", "npy", "npz_compressed"],)
    param_names = ["storage"]
    unit = "bytes"
    workload = decoding.bytes_on_disk

    def track_bytes(self, storage: str) -> object:
        return self.value


class EncodedScreen(Timed):
    """60 frames of H.264 through the library's screen interpolator."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = decoding.through_library

    def time_interpolate(self, cache_data: bool) -> None:
        self.run()


class OpenEncodedScreen(Timed):
    """Opening a screen of encoded trials in the library."""

    revision = 1
    workload = decoding.opening_in_library

    def time_open(self) -> None:
        self.run()
