"""Sequences, plain and with a phase shift for each signal."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.common import answers, errors, interpolator, member, members
from benchmarks.scenarios.recordings import Sequence, spoil, written
from loaderbench.operation import Checks

PLAIN = Sequence(nans=(20, 21, 40, 47))
SHIFTED = replace(PLAIN, shifts=(-0.03, 0.11))
STORAGE = {
    "memmap": {},
    "npy": {"memmap": False},
    "npy, and no is_mem_mapped": {"memmap": None},
    "float64": {"dtype": "float64"},
    "int16": {"dtype": "int16", "nans": ()},
    "8 Hz from 1234.5 s": {"rate": 8, "start": 1234.5},
}


def _queries(spec: Sequence) -> dict[str, np.ndarray]:
    least, most = spec.shifts or (0, 0)
    first, last = spec.start + most, spec.end + least
    return {
        "a chunk": spec.start + 0.377 + np.arange(9) / 11.3,
        "NaNs": spec.start + (17.3 + np.arange(45) / 1.3) / spec.rate,
        "both ends": np.array([first - 0.01, first, first + 0.02, last - 0.02, last, last + 0.01]),
        "the stored times": spec.start + np.arange(spec.rows) / spec.rate,
        "unsorted times": spec.start + np.array([5.03, 1.01, -4, 3.3, 3.3, np.nan, 2.05]),
        "one time": np.array([spec.start + 1.234]),
        "no valid time": np.array([spec.start - 1]),
    }


def _answers(spec: Sequence, data: str = "memmap", **options: Any) -> dict[str, Any]:
    spec = replace(spec, **STORAGE[data])  # type: ignore[arg-type]
    return answers(interpolator(written(spec), **options), _queries(spec))


def _many_times(spec: Sequence, mode: str) -> Any:
    """Query more times than a library may handle at once."""
    times = spec.start + 0.377 + np.arange(70_000) / 91_003
    return interpolator(written(spec), interpolation_mode=mode).interpolate(times)


def _about(spec: Sequence) -> dict[str, Any]:
    """Return a sequence's attributes, and which times it takes as valid."""
    device, inside = interpolator(written(spec)), np.array([0, spec.start + 1])
    return members(device, "start_time", "end_time", "n_signals", "time_delta") | {
        "valid_interval": tuple(device.valid_interval),
        "valid_times": member(device, "valid_times")(inside),
        "in": [inside in device, inside[:1] in device],
    }


def _normalized(spec: Sequence, shapes: Any = ((5,), (5,)), **options: Any) -> dict[str, Any]:
    """Return normalized values, from a sequence whose means and deviations have these shapes."""
    spec = replace(spec, statistics=shapes)
    device = interpolator(written(spec), normalize=True, **options)
    chunk = _queries(spec)["a chunk"]
    normalized = member(device, "normalize_data")(spec.values()[:4])
    return {"interpolate": device.interpolate(chunk), "normalize_data": normalized}


def _cached(spec: Sequence) -> Any:
    """Query a cached sequence after its file is overwritten, which must change nothing."""
    device = interpolator(folder := written(spec, "cached"), cache_data=True)
    spoil(folder, lambda file: file.suffix == ".mem")
    return device.interpolate(_queries(spec)["both ends"])


def _closed(spec: Sequence, **options: Any) -> dict[str, Any]:
    """Return a query's values, and how the file is mapped before and after closing."""
    folder = written(spec, f"closed-{len(options)}")
    with interpolator(folder, **options) as device:
        found = {"values": device.interpolate(_queries(spec)["a chunk"])}
        found["its file while open"] = common.how_it_is_mapped(f"{folder}/data.mem")
    return found | {"its file afterwards": common.how_it_is_mapped(f"{folder}/data.mem")}


def _after_closing(spec: Sequence) -> Any:
    with interpolator(written(spec)) as device:
        pass
    return device.interpolate(_queries(spec)["a chunk"])


def _checks(spec: Sequence, what: str) -> Checks:
    """Return all checks of one kind of sequence. `what` begins their names."""

    def ask(query: str, **options: Any) -> Any:
        return interpolator(written(spec), **options).interpolate(_queries(spec)[query])

    checks = common.over_options(
        partial(_answers, spec),
        what,
        interpolation_mode=["linear", "nearest_neighbor"],
        keep_nans=[True, False],
        cache_data=[True, False],
        data=list(STORAGE)[1:],
    )
    checks |= common.over_options(
        partial(_normalized, spec),
        f"{what}, normalized",
        normalize_subtract_mean=[True],
        normalize_std_threshold=[0.03],
    )
    checks[f"{what} with statistics in a column"] = partial(
        _normalized, spec, ((5, 1), (5, 1)), normalize_subtract_mean=True
    )
    longer = replace(spec, rate=8, start=10, last_row=1)
    for mode in "nearest_neighbor", "linear":
        checks[f"{what} whose last row lasts until end_time, {mode}"] = partial(
            _answers, longer, interpolation_mode=mode
        )
        checks[f"{what} at 70,000 times, {mode}"] = partial(_many_times, spec, mode)
    for signals in 0, 1:
        few = replace(spec, signals=signals, nans=())
        checks[f"{what} with n_signals={signals}"] = partial(_answers, few, "npy")
    checks[f"the attributes of {what}"] = partial(_about, spec)
    checks[f"{what} that is cached, once its file changes"] = partial(_cached, spec)
    checks |= common.without_an_oracle(
        common.over_options(partial(_closed, spec), f"closing {what}", cache_data=[True])
    )
    checks |= errors(
        {
            "an unknown interpolation_mode": partial(ask, "a chunk", interpolation_mode="cubic"),
            "a query after closing": partial(_after_closing, spec),
            "too few means": partial(_normalized, spec, ((1,), (5,))),
            "too few stds": partial(_normalized, spec, ((5,), (1,))),
        }
    )
    return checks | common.user_warnings(
        {
            "no valid time": partial(ask, "no valid time"),
            "one time": partial(ask, "one time"),
            "both ends, linear": partial(ask, "both ends", interpolation_mode="linear"),
        }
    )


def scenario_plain() -> Checks:
    return _checks(PLAIN, "a sequence")


def scenario_phase_shifted() -> Checks:
    return _checks(SHIFTED, "a phase-shifted sequence")
