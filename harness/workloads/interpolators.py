"""Opening each kind of device, and asking it for one training chunk."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from harness.library import Library, measured, values
from harness.workloads.data import SYNTHETIC, Data, Varied, default, require_room, scratch_view
from harness.workloads.operation import over
from loaderbench.operation import Operation

MODES = {"nearest": "nearest_neighbor", "linear": "linear"}


def query(
    kind: str,
    library: Library | None = None,
    memmap: bool = True,
    start: float = 0.0,
    data: Data | None = None,
    **options: Any,
) -> Operation:
    """Open one device of a kind, and make an operation that asks it for one chunk.

    `options` go to the library's interpolator. `start` moves a sequence and its queries in time.
    """
    library, data = library or measured(), data or default()
    library.require(kind)
    folder, nbytes = data.device(kind, memmap, start)
    require_room(2 * nbytes if options.get("cache_data") or not memmap else 0)
    device = library.interpolator(scratch_view(folder), **options)
    chunks = [start + times for times in data.queries()]
    return over(chunks, lambda times: values(device.interpolate(times)))


def sequence(mode: str, storage: str, data: Data = SYNTHETIC) -> Operation:
    return query("sequence", memmap=storage == "memmap", data=data, interpolation_mode=MODES[mode])


def phase_shifted(mode: str, storage: str, data: Data = SYNTHETIC) -> Operation:
    memmap = storage == "memmap"
    return query("phase_shifted", memmap=memmap, data=data, interpolation_mode=MODES[mode])


def fortran_order(kind: str, mode: str) -> Operation:
    return query(kind, memmap=False, data=Varied(fortran=True), interpolation_mode=MODES[mode])


def image_trials(cache_data: bool) -> Operation:
    return query("screen", data=Varied(stills=True), cache_data=cache_data)


def screen(
    rescale: str, cache_data: bool, library: Library | None = None, data: Data = SYNTHETIC
) -> Operation:
    """Ask the screen for one chunk. `rescale` is "none", "same_size" or "quarter"."""
    options: dict[str, Any] = {"cache_data": cache_data}
    if rescale != "none":
        factor = {"same_size": 1, "quarter": 4}[rescale]
        options |= {"rescale": True, "rescale_size": [side // factor for side in data.frame]}
    return query("screen", library, data=data, **options)


def time_interval(cache_data: bool, data: Data = SYNTHETIC) -> Operation:
    return query("time_interval", data=data, cache_data=cache_data)


def spikes(data: Data = SYNTHETIC) -> Operation:
    return query("spikes", data=data)


def _experiment(library: Library, cache_data: bool, data: Data) -> Callable[[], Any]:
    """Return a function that opens one session as an Experiment."""
    config = data.config(batch_size=1, cache_data=cache_data)
    [session] = data.sessions(1, config)
    return lambda: library.experiment(session, config["dataset"]["modality_config"], cache_data)


def experiment(
    cache_data: bool, library: Library | None = None, data: Data = SYNTHETIC
) -> Operation:
    """Ask all the devices of a session for one chunk."""
    opened = _experiment(library or measured(), cache_data, data)()
    return over(data.queries(), lambda times: values(opened.interpolate(times)))


def opening(kind: str, data: Data = SYNTHETIC) -> Operation:
    """Open a device again, or a screen that the library has never seen ("new_screen")."""
    library = measured()
    if kind == "experiment":
        return Operation(_experiment(library, False, data))
    library.require(kind)
    create = library.feature("interpolators", "Interpolator").create
    folder = scratch_view(data.device(kind.removeprefix("new_"))[0])
    original = set(folder.iterdir()) - {folder / "combined_meta.json"}

    def forget() -> None:
        for written in set(folder.iterdir()) - original:
            written.unlink()

    return Operation(lambda: create(str(folder)), prepare=forget if kind == "new_screen" else None)


def cold_import(data: Data = SYNTHETIC) -> Operation:
    """Start a new Python that imports the interpolators. It is the same on any data."""
    library = measured()
    command = [sys.executable, "-c", f"import {library.package}.interpolators"]
    path = os.pathsep.join(filter(None, [str(library.checkout), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    return Operation(lambda: subprocess.run(command, env=environment, check=True))
