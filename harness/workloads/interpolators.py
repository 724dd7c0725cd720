"""Opening each kind of device, and asking it for one training chunk."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from harness.library import Library, measured, values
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


def _device(kind: str, memmap: bool = True, start: float = 0.0) -> synthetic.Spec:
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
    spec = _device(kind, memmap, start)
    require_room(2 * spec.nbytes if options.get("cache_data") or not memmap else 0)
    device = library.interpolator(scratch_view(synthetic.cached(spec)), **options)
    chunks = [start + times for times in queries(synthetic.chosen_size().screen())]
    return over(chunks, lambda times: values(device.interpolate(times)))


def sequence(mode: str, storage: str) -> Operation:
    return query("sequence", memmap=storage == "memmap", interpolation_mode=MODES[mode])


def phase_shifted(mode: str, storage: str) -> Operation:
    return query("phase_shifted", memmap=storage == "memmap", interpolation_mode=MODES[mode])


def screen(rescale: str, cache_data: bool, library: Library | None = None) -> Operation:
    size = synthetic.chosen_size()
    factor = {"none": 0, "same_size": 1, "quarter": 4}[rescale]
    shape = factor and [size.height // factor, size.width // factor]
    return query("screen", library, cache_data=cache_data, rescale=bool(factor), rescale_size=shape)


def time_interval(cache_data: bool) -> Operation:
    return query("time_interval", cache_data=cache_data)


def spikes() -> Operation:
    return query("spikes")


def _session() -> Path:
    return scratch_view(synthetic.sessions(1)[0])


def experiment(cache_data: bool, library: Library | None = None) -> Operation:
    size = synthetic.chosen_size()
    require_room(2 * synthetic.Session(size).nbytes * cache_data)
    opened = (library or measured()).experiment(_session(), configs.devices(), cache_data)
    return over(queries(size.screen()), lambda times: values(opened.interpolate(times)))


def opening(kind: str) -> Operation:
    """Open a device again, or a screen that the library has never seen ("new_screen")."""
    library = measured()
    if kind == "experiment":
        session, devices = _session(), configs.devices()
        return Operation(lambda: library.experiment(session, devices))
    library.require(kind)
    create = library.feature("interpolators", "Interpolator").create
    folder = scratch_view(synthetic.cached(_device(kind.removeprefix("new_"))))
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
