"""Seeded recordings in experanto's format: a frozen spec says what, and writes itself."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.synthetic.screens import Clip as Clip
from harness.synthetic.screens import Screen
from harness.synthetic.signals import Intervals, Sequence, Spikes
from harness.synthetic.store import Spec, cached
from harness.synthetic.store import write as write
from loaderbench.errors import UserError


@dataclass(frozen=True)
class Size:
    """The dimensions of a synthetic session, under a name such as smoke or standard."""

    name: str
    neurons: int
    height: int
    width: int
    videos: int
    frames: int  # in each video
    intervals: int

    def screen(self, *, invalid: bool = False, encoded: bool = False, seed: int = 0) -> Screen:
        """Return the spec of a screen of this size."""
        shape = self.videos, self.frames, self.height, self.width
        return Screen(*shape, invalid=invalid, encoded=encoded, seed=seed)

    @property
    def seconds(self) -> float:
        """Return a session's length. It outlasts the screen, as some libraries keep no margin."""
        return self.videos * self.screen(invalid=True).period + 4


SIZES = {
    "smoke": Size("smoke", neurons=64, height=36, width=64, videos=3, frames=150, intervals=20),
    "standard": Size("standard", 8000, 144, 256, videos=6, frames=300, intervals=200),
    "large": Size("large", 8000, 144, 256, videos=60, frames=300, intervals=2000),
}


def chosen_size(name: str | None = None) -> Size:
    """Return the size called `name`, or the one that LOADERBENCH_SIZE names, or standard."""
    name = name or os.environ.get("LOADERBENCH_SIZE") or "standard"
    if name not in SIZES:
        raise UserError(f"there is no size {name!r}. Choose one of: {', '.join(SIZES)}.")
    return SIZES[name]


@dataclass(frozen=True)
class Session:
    """A screen, phase-shifted responses, an eye tracker that blinks (NaNs) and a treadmill."""

    size: Size
    seed: int = 0
    complete: bool = False  # adds invalid trials, intervals and spikes, which old libraries reject
    encoded: bool = False
    start: float = 0.0

    @property
    def name(self) -> str:
        """Return a folder name from which every version of experanto can take the session's key."""
        return f"dynamic{self.seed}-Video"

    def devices(self) -> dict[str, Spec]:
        """Return the spec of each device, by the name of its folder."""
        size, seconds, seed = self.size, self.size.seconds, self.seed
        devices: dict[str, Any] = {
            "screen": size.screen(invalid=self.complete, encoded=self.encoded, seed=seed),
            "responses": Sequence(seconds, size.neurons, shifted=True, seed=seed),
            "eye_tracker": Sequence(seconds, 4, rate=20.0, nans=True, seed=seed),
            "treadmill": Sequence(seconds, 1, rate=100.0, memmap=False, seed=seed),
        }
        if self.complete:
            devices["intervals"] = Intervals(seconds, size.intervals, seed)
            devices["spikes"] = Spikes(seconds, size.neurons, seed=seed)
        return {
            name: replace(spec, start=spec.start + self.start) for name, spec in devices.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(device.nbytes for device in self.devices().values())

    def write(self, folder: Path) -> None:
        for name, device in self.devices().items():
            (folder / name).mkdir()
            device.write(folder / name)
        (folder / "meta.json").write_text(json.dumps({"data_key": str(self.seed)}))


@dataclass(frozen=True)
class Sessions:
    """Several sessions, each in a folder of its own name."""

    members: tuple[Session, ...]

    @property
    def nbytes(self) -> int:
        return sum(session.nbytes for session in self.members)

    def write(self, folder: Path) -> None:
        for session in self.members:
            (folder / session.name).mkdir()
            session.write(folder / session.name)


def sessions(count: int, size: Size | str | None = None) -> list[Path]:
    """Return the folders of `count` different sessions, from the cache."""
    size = size if isinstance(size, Size) else chosen_size(size)
    specs = [Session(size, seed) for seed in range(count)]
    return [cached(Sessions((spec,))) / spec.name for spec in specs]
