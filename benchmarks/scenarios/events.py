"""Labelled time intervals, and spikes."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.scenarios import common, drawn, properties, subjects
from benchmarks.scenarios.common import answers, errors, interpolator, members
from benchmarks.scenarios.recordings import Intervals, Spikes, spoil, written
from harness.library import measured
from loaderbench.operation import Checks

QUERIES = {
    "a chunk": 11.07 + np.arange(70) / 7.3,
    "exact edges": 10 + np.arange(97) / 8,
    "unsorted times": np.array([15.1, 11.2, 40, 12.8, 12.8]),
    "two times": np.array([12.8, 15.1]),
    "one time": np.array([14.25]),
    "no valid time": np.array([3.0]),
}
USUAL = Intervals().labels
REVERSED = Intervals((("reversed", ((13.0, 12.0), (14.0, 15.0))), *USUAL))
EMPTY = Intervals((("never", ()), *USUAL))
NESTED = Intervals((("nested", ((11.0, 17.0), (12.0, 12.5), (12.0, 14.0), (11.0, 17.0))), *USUAL))
ALL_REVERSED = Intervals((("reversed", ((13.0, 12.0),)), *USUAL))


def _answers(spec: Any, **options: Any) -> dict[str, Any]:
    return answers(interpolator(written(spec), **options), QUERIES)


def _ask(spec: Any, query: str = "a chunk", **options: Any) -> Any:
    return interpolator(written(spec), **options).interpolate(QUERIES[query])


def _about(spec: Any, *names: str) -> dict[str, Any]:
    """Return a device's time range and the named attributes."""
    device = interpolator(written(spec))
    found = members(device, "start_time", "end_time", *names)
    return found | {"valid_interval": tuple(device.valid_interval)}


def _cached(spec: Any) -> Any:
    """Query a cached device after its files are overwritten, which must change nothing."""
    device = interpolator(folder := written(spec, "cached"), cache_data=True)
    spoil(folder, lambda file: file.suffix in (".npy", ".mem"))
    return device.interpolate(QUERIES["exact edges"])


def scenario_time_intervals() -> Checks:
    measured().require("time_interval")
    checks: Checks = {}
    kinds = {"time intervals": Intervals(), "a reversed row": REVERSED, "an empty label": EMPTY}
    kinds |= {"rows within one another": NESTED, "a label of reversed rows": ALL_REVERSED}
    for what, spec in kinds.items():
        checks |= common.over_options(partial(_answers, spec), what, cache_data=[True])
    checks["the attributes of time intervals"] = partial(_about, Intervals())
    checks["cached time intervals, once their files change"] = partial(_cached, Intervals())
    asked: Checks = {what: partial(_ask, spec) for what, spec in kinds.items()}
    asked["no valid time"] = partial(_ask, Intervals(), "no valid time")
    return checks | common.user_warnings(asked)


def _closed(spec: Spikes, **options: Any) -> dict[str, Any]:
    """Return whether the file of spikes is mapped while it is open, and afterwards."""
    folder = written(spec, f"closed-{spec.memmap}-{len(options)}")
    with interpolator(folder, **options) as device:
        while_open = common.how_it_is_mapped(f"{folder}/spikes.mem")
    afterwards = common.how_it_is_mapped(f"{folder}/spikes.mem")
    return {"while open": while_open, "afterwards": afterwards, "kept": hasattr(device, "spikes")}


def scenario_spikes() -> Checks:
    """Check spikes, with only two types of array, as a kernel takes seconds to compile for each."""
    measured().require("spikes")
    mapped = Spikes(memmap=True)
    checks = common.over_options(
        partial(_answers, Spikes()),
        "spikes",
        interpolation_window=[0.25, 1.37],
        interpolation_align=["left", "right", "center"],
        smoothing_sigma=[0.6, 0],
    )
    checks |= {
        "spikes in a map of float32": partial(_answers, Spikes(memmap=True, dtype="float32")),
        "spikes in a map, with cache_data=True": partial(_answers, mapped, cache_data=True),
        "cached spikes, once their file changes": partial(_cached, mapped),
        "the attributes of spikes": partial(_about, Spikes(n_signals=5), "n_signals"),
    }
    checks |= common.without_an_oracle(
        {
            "closing spikes": partial(_closed, Spikes()),
            "closing spikes in a map": partial(_closed, mapped),
        }
    )
    checks |= properties.checks({"spikes": subjects.device(Spikes())})
    checks |= drawn.drawn("the spikes", drawn.spikes, 12)
    create = common.feature("interpolators", "Interpolator").create
    checks |= errors(
        {
            "an unknown alignment": lambda: create(written(Spikes()), interpolation_align="top"),
            "too many n_signals": partial(_about, Spikes(n_signals=6)),
            "too few n_signals": partial(_about, Spikes(n_signals=4)),
        }
    )
    return checks | common.user_warnings(
        {query: partial(_ask, Spikes(), query) for query in ("no valid time", "one time")}
    )
