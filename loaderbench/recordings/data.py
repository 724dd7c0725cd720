"""A lab's checked sessions and configuration, as the data of a workload."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.library import session_key
from harness.workloads import configs
from harness.workloads.data import Data, require_room
from harness.workloads.sizing import Config, setting
from loaderbench.errors import Skip
from loaderbench.recordings import overlay
from loaderbench.recordings.session import SurveyedSession, admitted_runs, items, need, too_short

_NO_SCREEN = "it needs a screen in the usual format, with a trial that holds a chunk"
_QUERIES = 16  # chunks, as many as a usual batch holds


@dataclass(frozen=True)
class Lab(Data):
    """A user's own sessions and configuration, which workloads read in place of synthetic data."""

    surveyed: list[SurveyedSession]
    scratch: Path  # a temporary folder, which lasts as long as the command
    cwd: Path  # the command's folder, from which relative paths lead
    settings: dict[str, Any]  # the sections dataset and dataloader
    notes: list[str]
    code: list[Path]  # folders that may hold the lab's own interpolators and filters

    def make_importable(self) -> None:
        """Let the library import the lab's own interpolators and filters."""
        sys.path += [str(folder) for folder in self.code if str(folder) not in sys.path]

    def paths(self, additions: Path | None = None) -> list[str]:
        """Return each session's path for the library. They are valid only in this process.

        From now on, what the library adds to a session goes into a new folder within `additions`,
        or else within this process's temporary folder.
        """
        paths = [session.path for session in self.surveyed]
        if not all(map(os.path.isabs, paths)):
            os.chdir(self.cwd)  # a case starts in a folder of its own
        if not overlay.is_installed():
            folders = [one for session in self.surveyed for one in session.folders()]
            overlay.install(folders, Path(tempfile.mkdtemp(dir=additions)))
        return paths

    @property
    def frame(self) -> tuple[int, ...]:
        """The height and width of the first session's screen."""
        if not (shape := getattr(self.surveyed[0].devices.get("screen"), "shape", ())):
            raise Skip(_NO_SCREEN)
        return shape[:2]

    def config(self, **settings: Any) -> dict[str, Any]:
        """Return the lab's dataset configuration, with the `settings` that a case chooses."""
        self.make_importable()
        config = configs.training(**settings)
        own = {key: value for key, value in self.settings["dataset"].items() if key != "cache_data"}
        devices = own["modality_config"]
        screen = devices.get("screen", {}) | {"sample_stride": settings.get("stride", 1)}
        config["dataset"] |= own | {"modality_config": devices | {"screen": screen}}
        return config

    def sessions(self, count: int, config: Config) -> Sequence[Path | str]:
        """Return the first `count` sessions' paths, or skip a case that could not load them."""
        for session in self.surveyed[:count]:
            if too_short(session, config, items(session, config)):
                raise Skip(f"{session.folder.name} is shorter than one of this case's batches")
        require_room(*need(self.surveyed[:count], config))
        paths = self.paths()[:count]
        if len({session_key(path, number) for number, path in enumerate(paths)}) < len(paths):
            raise Skip("experanto gives these sessions the same key, and would load only one")
        return paths

    def require_sessions(self, count: int) -> None:
        """Skip the case if the lab has fewer than `count` sessions."""
        if len(self.surveyed) < count:
            raise Skip(f"it needs {count} sessions, and you gave {len(self.surveyed)}")

    def device(self, kind: str, memmap: bool | None = None, start: float = 0) -> tuple[Path, int]:
        """Return the folder and the bytes of the first session's largest device of a kind."""
        mapped = memmap if kind in ("sequence", "phase_shifted") else None
        fitting = {
            name: device.nbytes
            for name, device in self.surveyed[0].devices.items()
            if device.kind == kind and mapped in (None, device.mapped)
        }
        if not fitting:
            stored = {True: " in data.mem", False: " in data.npy", None: ""}[mapped]
            raise Skip(f"your first session has no {kind} device{stored}")
        name = max(fitting, key=fitting.__getitem__)
        return self.surveyed[0].folder / name, fitting[name]

    def queries(self) -> list[np.ndarray]:
        """Return the frame times of a batch of chunks, drawn at random from the first session."""
        if not (found := admitted_runs(self.surveyed[0], self.settings)):
            raise Skip(_NO_SCREEN)
        rate, chunk = (setting(self.settings, "screen", k) for k in ("sampling_rate", "chunk_size"))
        firsts, counts = np.array(found).T
        rng = np.random.default_rng(0)
        chosen = rng.choice(len(firsts), _QUERIES, p=counts / counts.sum())
        starts = firsts[chosen] + rng.random(_QUERIES) * (counts[chosen] - 1) / rate
        return [start + np.arange(chunk) / rate for start in starts]
