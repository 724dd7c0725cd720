"""An Experiment: all the devices of a session."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.common import answers, errors, feature, interpolator, member, members
from benchmarks.scenarios.recordings import Intervals, Sequence, Session, session, written
from harness.library import measured
from loaderbench.operation import Checks

SESSION = session().changed("responses", dtype="float64")  # which caching makes float32
SESSION = Session({**SESSION.devices, "labels": Intervals()})
QUERIES = {"a chunk": 12.07 + np.arange(9) / 3.3, "both ends": 8.9 + np.arange(21) / 1.3}
INTERPOLATION: dict[str, Any] = {
    "screen": {"rescale": True, "rescale_size": [3, 4]},
    "responses": {},
    "eye_tracker": {"interpolation_mode": "linear", "keep_nans": True},
    "treadmill": {"interpolation_mode": "linear"},
    "labels": {},
    "absent": {},
}


def _open(devices: dict[str, Any], cache_data: bool = False, plain: bool = False) -> Any:
    """Open the session with each device's options. `plain` passes them as a plain dict."""
    config = {name: {"interpolation": options} for name, options in devices.items()}
    if plain:
        return feature("experiment", "Experiment")(written(SESSION), config)
    return measured().experiment(Path(written(SESSION)), config, cache_data)


def _of_some(devices: tuple[str, ...] = tuple(INTERPOLATION), **options: Any) -> dict[str, Any]:
    """Return the answers of an Experiment that has only these devices."""
    opened = _open({name: INTERPOLATION[name] for name in devices}, **options)
    return answers(opened, QUERIES) | {"device_names": sorted(opened.device_names)}


def _of_one_device() -> dict[str, Any]:
    """Return what an Experiment gives when it is asked for a single device."""
    opened, times = _open(INTERPOLATION), QUERIES["both ends"]
    return {
        name: [opened.interpolate(times, name), opened.interpolate(times, name, return_valid=True)]
        for name in ("responses", "screen")
    }


def _ranges(devices: dict[str, Any], plain: bool = False) -> dict[str, Any]:
    """Return the time range of an Experiment and of each of its devices."""
    opened = _open(devices, plain=plain)
    valid_range = member(opened, "get_valid_range")
    ranges = {name: valid_range(name) for name in sorted(opened.device_names)}
    return ranges | members(opened, "start_time", "end_time")


def _with_a_target(name: str, mode: str = "linear", **options: Any) -> dict[str, Any]:
    """Return the answers of an Experiment whose interpolator's class is named by `_target_`."""
    target = name if "." in name else f"{measured().package}.interpolators.{name}"
    devices = {"responses": {"_target_": target, "interpolation_mode": mode}}
    return answers(_open(devices, **options), QUERIES)


def _given(start: float | None, end: float | None, **others: Any) -> dict[str, Any]:
    """Return the ranges of an Experiment that is given a ready interpolator with these ends."""
    device = interpolator(written(Sequence(2)))
    device.start_time, device.end_time = start, end
    return _ranges({"treadmill": device, **others}, plain=True)


def _of_a_users_class() -> Any:
    """Make the interpolators' base class alone, as a class that derives from it finds it."""
    return feature("interpolators", "Interpolator")(written(Sequence()))


def _of_an_unknown_modality() -> Any:
    Path(folder := written(Sequence(), "unknown"), "meta.yml").write_text("modality: smell")
    return interpolator(folder)


def scenario_devices() -> Checks:
    feature("experiment", "Experiment")
    checks = common.over_options(
        _of_some,
        "an Experiment",
        cache_data=[True],
        devices=[("screen",), ("treadmill", "labels"), ("responses", "eye_tracker")],
    )
    checks |= common.over_options(
        partial(_with_a_target, "PhaseShiftedSequenceInterpolator"), "a _target_", cache_data=[True]
    )
    checks |= {
        "an Experiment from a plain dict": partial(_of_some, plain=True),
        "one device": _of_one_device,
        "the valid ranges": partial(_ranges, INTERPOLATION),
    }
    for ends in (3.0, 40.0), (None, 40.0), (3.0, None), (-np.inf, 40.0), (3.0, np.nan):
        checks[f"a given interpolator over {ends}"] = partial(_given, *ends, responses={})
    times = QUERIES["a chunk"]
    checks |= common.without_an_oracle(
        {
            "a _target_ in a plain dict": partial(
                _with_a_target, "SequenceInterpolator", "nearest_neighbor", plain=True
            ),
            "a user's own class": lambda: members(_of_a_users_class(), "start_time", "end_time"),
        }
    )
    checks |= common.user_warnings({"a device with no _target_": partial(_open, INTERPOLATION)})
    return checks | errors(
        {
            "an unknown device": lambda: _open(INTERPOLATION).interpolate(times, device="nose"),
            "a device that is no name": lambda: _open(INTERPOLATION).interpolate(times, device=3),
            "no device": partial(_open, {"absent": {}}),
            "a device that ends before it starts": partial(_given, 40.0, 3.0),
            "a device of one moment": partial(_given, 3.0, 3.0),
            "a _target_ that is no interpolator": partial(_with_a_target, "builtins.dict"),
            "a user's class with no valid_interval": lambda: times in _of_a_users_class(),
            "an unknown modality": _of_an_unknown_modality,
        }
    )
