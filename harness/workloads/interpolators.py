"""Opening each kind of device, and asking it for one training chunk."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from harness.library import Library, measured, values
from harness.recordings import lab
from harness.workloads import configs
from harness.workloads.operation import Operation, over
from harness.workloads.process import require_room, scratch_view

MODES = {"nearest": "nearest_neighbor", "linear": "linear"}


def queries(screen: synthetic.Screen) -> list[np.ndarray]:
    """Chunks at 30 Hz, each inside a video trial, and off the frames' onsets."""
    rng = np.random.default_rng(0)
    trials = rng.permutation(16 * screen.videos)[:16] % screen.videos
    slack = (screen.frames - configs.FRAMES - 1) / 30
    starts = screen.start + trials * screen.period + rng.uniform(0, slack, len(trials))
    return [start + np.arange(configs.FRAMES) / 30 for start in starts]


def _chunks() -> list[np.ndarray]:
    return own.queries() if (own := lab.given()) else queries(synthetic.chosen_size().screen())


def _recording(kind: str, memmap: bool | None = None, start: float = 0.0) -> tuple[Path, int]:
    """A device's folder and its bytes."""
    if own := lab.given():
        return own.device(kind, memmap)
    spec = _device(kind, memmap is not False, start)
    return synthetic.cached(spec), spec.nbytes


def _device(kind: str, memmap: bool, start: float) -> synthetic.Spec:
    size = synthetic.chosen_size()
    match kind:
        case "screen" | "encoded":
            return size.screen(encoded=kind == "encoded")
        case "time_interval":
            return synthetic.Intervals(size.seconds, size.intervals)
        case "spikes":
            return synthetic.Spikes(size.seconds, size.neurons)
    shifted = kind == "phase_shifted"
    return synthetic.Sequence(
        size.seconds, size.neurons, start=start, memmap=memmap, shifted=shifted
    )


def query(
    kind: str,
    library: Library | None = None,
    memmap: bool = True,
    start: float = 0.0,
    **options: Any,
) -> Operation:
    library = library or measured()
    library.require(kind)
    folder, nbytes = _recording(kind, memmap, start)
    require_room(2 * nbytes if options.get("cache_data") or not memmap else 0)
    device = library.interpolator(scratch_view(folder), **options)
    chunks = [start + times for times in _chunks()]
    return over(chunks, lambda times: values(device.interpolate(times)))


def sequence(mode: str, storage: str) -> Operation:
    return query("sequence", memmap=storage == "memmap", interpolation_mode=MODES[mode])


def phase_shifted(mode: str, storage: str) -> Operation:
    return query("phase_shifted", memmap=storage == "memmap", interpolation_mode=MODES[mode])


def screen(rescale: str, cache_data: bool, library: Library | None = None) -> Operation:
    size = synthetic.chosen_size()
    factor = {"none": 0, "same_size": 1, "quarter": 4}[rescale]
    frame = own.frame if (own := lab.given()) else (size.height, size.width)
    shape = factor and [side // factor for side in frame]
    return query("screen", library, cache_data=cache_data, rescale=bool(factor), rescale_size=shape)


def time_interval(cache_data: bool) -> Operation:
    return query("time_interval", cache_data=cache_data)


def spikes() -> Operation:
    return query("spikes")


def _session(cache_data: bool = False) -> Path:
    [folder] = own.views[:1] if (own := lab.given()) else synthetic.sessions(1)
    require_room(*lab.need([folder], configs.training(batch_size=1, cache_data=cache_data)))
    return scratch_view(folder)


def experiment(cache_data: bool, library: Library | None = None) -> Operation:
    session = _session(cache_data)
    opened = (library or measured()).experiment(session, configs.devices(), cache_data)
    return over(_chunks(), lambda times: values(opened.interpolate(times)))


def opening(kind: str) -> Operation:
    """Open a device again, or a screen that the library has never seen ("new_screen")."""
    library = measured()
    if kind == "experiment":
        session, devices = _session(), configs.devices()
        return Operation(lambda: library.experiment(session, devices))
    library.require(kind)
    create = library.feature("interpolators", "Interpolator").create
    folder = scratch_view(_recording(kind.removeprefix("new_"))[0])
    original = set(folder.iterdir())

    def forget() -> None:
        for written in set(folder.iterdir()) - original:
            written.unlink()

    return Operation(lambda: create(str(folder)), prepare=forget if kind == "new_screen" else None)


def cold_import() -> Operation:
    """A new Python process that imports the interpolators."""
    library = measured()
    command = [sys.executable, "-c", f"import {library.package}.interpolators"]
    environment = os.environ | {"PYTHONPATH": str(library.checkout)}
    return Operation(lambda: subprocess.run(command, env=environment, check=True))
