"""What a workload runs on. It takes a `Data`, so that `--data` can pass a lab's own sessions."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from harness.workloads import configs, sizing
from loaderbench.errors import Skip
from loaderbench.folders import view
from loaderbench.memory import Need

OWN_DATA = "this case has data of its own, and cannot use yours"


class Data:
    """The suite's synthetic recordings, at a named size or else the chosen one."""

    _size: str | None = None

    def __init__(self, size: str | None = None) -> None:
        self._size = size

    @property
    def size(self) -> synthetic.Size:
        return synthetic.chosen_size(self._size)

    @property
    def frame(self) -> tuple[int, ...]:
        """Return the height and the width of the screen's frames."""
        return self.size.height, self.size.width

    def config(self, **settings: Any) -> dict[str, Any]:
        """Return the configuration for this data. See `configs.training` for the settings."""
        return configs.training(**settings)

    def sessions(self, count: int, config: sizing.Config) -> Sequence[Path | str]:
        """Return up to so many sessions' folders, or raise Skip if loading them would not fit."""
        specs = synthetic.Session(self.size).devices()
        require_room(*sizing.need([{k: _sized(v) for k, v in specs.items()}] * count, config))
        return [scratch_view(folder) for folder in synthetic.sessions(count, self.size)]

    def device(self, kind: str, memmap: bool | None = None, start: float = 0) -> tuple[Path, int]:
        """Return the folder of one device of a kind such as "screen", and its bytes."""
        spec = self.spec(kind, memmap, start)
        return synthetic.cached(spec), spec.nbytes

    def spec(self, kind: str, memmap: bool | None, start: float = 0) -> synthetic.Spec:
        """Describe the device that `device` writes. Only a sequence heeds `memmap` and `start`."""
        size = self.size
        spec: synthetic.Spec
        match kind:
            case "screen" | "encoded":
                spec = size.screen(encoded=kind == "encoded")
            case "time_interval":
                spec = synthetic.Intervals(size.seconds, size.intervals)
            case "spikes":
                spec = synthetic.Spikes(size.seconds, size.neurons)
            case _:
                mapped, shifted = memmap is not False, kind == "phase_shifted"
                spec = synthetic.Sequence(
                    size.seconds, size.neurons, start=float(start), memmap=mapped, shifted=shifted
                )
        return spec

    def queries(self) -> list[np.ndarray]:
        """Return the times of 16 chunks at 30 Hz, each in a video trial and off the onsets."""
        screen, rng = self.size.screen(), np.random.default_rng(0)
        trials = rng.permutation(16 * screen.videos)[:16] % screen.videos
        slack = (screen.frames - configs.FRAMES - 1) / 30
        starts = screen.start + trials * screen.period + rng.uniform(0, slack, len(trials))
        return [start + np.arange(configs.FRAMES) / 30 for start in starts]

    def require_sessions(self, count: int) -> None:
        """Skip a case that is about the number of sessions, unless there are so many."""


SYNTHETIC = Data()


class Varied(Data):
    """The suite's single devices, with some fields of their specs replaced."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def spec(self, kind: str, memmap: bool | None, start: float = 0) -> synthetic.Spec:
        usual: Any = super().spec(kind, memmap, start)
        return replace(usual, **self._changes)


def _sized(spec: Any) -> sizing.Device:
    """Describe a synthetic device as the estimate of memory needs it."""
    if isinstance(spec, synthetic.Screen):
        frame, trial = (spec.height, spec.width), spec.frames * spec.height * spec.width
        return sizing.Device("screen", shape=frame, nbytes=spec.nbytes, longest=trial)
    return sizing.Device("sequence", shape=(spec.signals,), nbytes=spec.nbytes, mapped=spec.memmap)


_default, _taken = SYNTHETIC, False


def default() -> Data:
    """Return the data for a workload that has no `data` argument of its own to pass on."""
    global _taken
    _taken = True
    return _default


@contextmanager
def as_default(data: Data) -> Iterator[None]:
    """Within `with`, make `default` give this data. It raises Skip if nothing asked for it."""
    global _default, _taken
    _default, _taken = data, False
    try:
        yield
    finally:
        _default = SYNTHETIC
    if not _taken:
        raise Skip(OWN_DATA)


def scratch_view(recording: Path) -> Path:
    """Return a view of the recording, under its own name, that the library may write into."""
    return view(recording, Path(tempfile.mkdtemp()) / recording.name)


def require_room(memory: int, shm: int = 0) -> None:
    """Skip a case that needs more bytes than there are. Shared memory counts as memory too."""
    if shortfall := Need(memory, shm).shortfall():
        raise Skip(
            f"it needs {shortfall}. Raise the limit (in docker --memory, --shm-size) or use a "
            "smaller size"
        )
