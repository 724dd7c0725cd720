"""A lab's checked sessions and configuration, and how they reach a measuring process."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import Skip
from harness.folders import LAB_DATA
from harness.recordings import sizing
from harness.recordings.survey import Session, survey
from harness.timing.memory import Need


@dataclass(frozen=True)
class Lab:
    sessions: list[Session]
    views: list[Path]  # of each session: the library is given only these
    config: dict[str, Any]
    notes: list[str]

    def dataset(self, stride: int) -> dict[str, Any]:
        """The dataset's settings, less those that a case chooses."""
        settings = {k: v for k, v in self.config["dataset"].items() if k != "cache_data"}
        devices = settings["modality_config"]
        screen = devices["screen"] | {"sample_stride": stride}
        return settings | {"modality_config": devices | {"screen": screen}}

    def device(self, kind: str, memmap: bool | None = None) -> tuple[Path, int]:
        """The first session's largest device of a kind, and its bytes."""
        fitting = {
            name: device.nbytes
            for name, device in self.sessions[0].devices.items()
            if device.kind == kind
            and (memmap in (None, device.mapped) or kind not in ("sequence", "phase_shifted"))
        }
        if not fitting:
            stored = {True: " in data.mem", False: " in data.npy", None: ""}[memmap]
            stored *= kind in ("sequence", "phase_shifted")
            raise Skip(f"your first session has no {kind} device{stored}")
        name = max(fitting, key=fitting.__getitem__)
        return self.views[0] / name, fitting[name]

    @property
    def frame(self) -> tuple[int, ...]:
        return self.sessions[0].devices["screen"].shape[:2]

    def queries(self) -> list[np.ndarray]:
        """The screen's times for 16 of the first session's chunks."""
        rate, chunk = (
            sizing.setting(self.config, "screen", name) for name in ("sampling_rate", "chunk_size")
        )
        firsts, counts = np.array(sizing.stretches(self.sessions[0], self.config)).T
        rng = np.random.default_rng(0)
        chosen = rng.choice(len(firsts), 16, p=counts / counts.sum())
        starts = firsts[chosen] + rng.random(16) * (counts[chosen] - 1) / rate
        return [start + np.arange(chunk) / rate for start in starts]


def given() -> Lab | None:
    """What `--data` handed to this process."""
    return _load(os.environ[LAB_DATA]) if os.environ.get(LAB_DATA) else None


@cache
def _load(file: str) -> Lab:
    return pickle.loads(Path(file).read_bytes())


def need(folders: list[Path], config: Mapping[str, Any]) -> Need:
    """What a case needs to load these folders. It is skipped if a session has no batch."""
    if not (lab := given()):
        return sizing.need([survey(folder) for folder in folders], config)
    sessions = [lab.sessions[lab.views.index(folder)] for folder in folders]
    for session in sessions:
        if sizing.too_short(session, config, sizing.items(session, config)):
            raise Skip(f"{session.folder.name} is shorter than one of this case's batches")
    return sizing.need(sessions, config)
