"""Recordings that are stored in other ways: their order in memory, their type and their trials."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.scenarios import properties, subjects
from benchmarks.scenarios.common import described, feature, over_options, without_an_oracle
from benchmarks.scenarios.properties import Subject
from benchmarks.scenarios.recordings import TRIALS, Intervals, Screen, Sequence, Session, Trial
from benchmarks.scenarios.reuse import CACHING, MODES, RESCALING, SESSION, SHIFTS
from harness.library import measured
from loaderbench.operation import Checks

LATE = 1.7e9  # seconds. Some recordings count from 1970, where float32 has steps of two minutes
SEQUENCES: dict[str, dict[str, Any]] = {
    "in Fortran order": {"memmap": False, "fortran": True},
    "of float64 in Fortran order": {"memmap": False, "fortran": True, "dtype": "float64"},
    "of float16": {"dtype": "float16", "signals": 2},
    "of uint8": {"dtype": "uint8"},
    "of int32 in .npy": {"memmap": False, "dtype": "int32"},
    "of big-endian floats": {"memmap": False, "dtype": ">f4"},
    "that starts late": {"start": LATE, "rate": 8},
}
IMAGES = tuple(replace(one, modality="image") for one in TRIALS)
VIDEOS = tuple(replace(one, modality="video") for one in TRIALS)
_FLOATS_LATER = (*TRIALS[:2], *(replace(one, dtype="float32") for one in TRIALS[2:]))
SCREENS = {
    "a screen in Fortran order": Screen(fortran=True),
    "a screen of float32 in Fortran order": Screen(fortran=True, dtype="float32", levels=(-1, 1)),
    "a screen of uint16": Screen(dtype="uint16", levels=(0, 65535)),
    "a screen of uint8 and then float32": Screen(trials=_FLOATS_LATER),
    "a screen of images alone": Screen(trials=IMAGES),
    "a screen of videos alone": Screen(trials=VIDEOS),
    "a screen that starts late": Screen(start=LATE),
}


def _checks(found: dict[str, Subject]) -> Checks:
    return {what: partial(properties.as_it_comes, subject) for what, subject in found.items()}


def scenario_sequences() -> Checks:
    feature("interpolators", "Interpolator")
    checks: Checks = {}
    for (what, shifts), (how, changes) in product(SHIFTS.items(), SEQUENCES.items()):
        recording = Sequence(shifts=shifts, **changes)
        for mode, caching in product(MODES, CACHING):
            name = described(f"{what} {how}", mode | caching)
            check = _checks({name: subjects.device(recording, **mode | caching)})
            # experanto caches a map as float32, and the reference library in its stored type.
            checks |= without_an_oracle(check) if caching and recording.memmap else check
    return checks


def _long_screen() -> Subject:
    """Describe a screen with more trials than 8 bits can count, and more frames than 16 can."""
    trials = (*[Trial("image", 0.5, "train")] * 260, Trial("video", 5000, "train"))
    screen = Screen(size=(2, 2), trials=trials)
    queries = {"the images": 0.1 + np.arange(261) / 2, "the video": 130.1 + np.arange(50) * 101.3}
    times = {name: screen.start + offsets for name, offsets in queries.items()}
    return replace(subjects.device(screen), queries=times)


def scenario_screens() -> Checks:
    feature("interpolators", "Interpolator")
    found = {}
    for (what, screen), caching, rescaling in product(SCREENS.items(), CACHING, RESCALING):
        found[described(what, caching | rescaling)] = subjects.device(screen, **caching | rescaling)
    mixed = Screen(trials=(*TRIALS[:2], *(replace(one, size=(14, 20)) for one in TRIALS[2:])))
    for options in (caching | rescaling for caching, rescaling in product(CACHING, RESCALING[1:])):
        found[described("a screen of two sizes", options)] = subjects.device(mixed, **options)
    return _checks(found | {"a long screen": _long_screen()})


def scenario_time_intervals() -> Checks:
    measured().require("time_interval")
    kinds = {"in Fortran order": Intervals(fortran=True), "of integers": Intervals(dtype="int64")}
    return _checks(
        {
            described(f"time intervals {how}", caching): subjects.device(recording, **caching)
            for (how, recording), caching in product(kinds.items(), CACHING)
        }
    )


def scenario_datasets() -> Checks:
    feature("datasets", "ChunkDataset")
    fortran = SESSION.changed("screen", fortran=True)
    for name in "responses", "eye_tracker":
        fortran = fortran.changed(name, memmap=False, fortran=True)
    late = {name: replace(one, start=one.start + LATE) for name, one in SESSION.devices.items()}
    sessions = {
        "in Fortran order": fortran,
        "of images alone": SESSION.changed("screen", trials=IMAGES),
        "of videos alone": SESSION.changed("screen", trials=VIDEOS),
        "that starts late": Session(late),
    }
    settings = {"responses__normalization": "normalize", "eye_tracker__nan_filter": 0.05}
    checks = _checks(
        {
            described(f"a dataset {how}", caching): subjects.dataset(recording, settings, **caching)
            for (how, recording), caching in product(sessions.items(), CACHING)
        }
    )
    of_types = over_options(
        _typed_items,
        "a dataset of other types",
        dtype=["uint8", "int16", "float16", "float64"],
        cache_data=[False, True],
        normalized=[False, True],
        mode=["nearest_neighbor", "linear"],
        as_channels=[False, True],
    )
    return checks | without_an_oracle(of_types)


def _typed_items(
    dtype: str = "float32",
    cache_data: bool = False,
    normalized: bool = False,
    mode: str = "nearest_neighbor",
    as_channels: bool = False,
) -> dict[str, Any]:
    """Return some items of a dataset whose devices, but for the screen, are stored in this type."""
    recording, settings = SESSION, dict[str, Any]()
    for name in SESSION.devices.keys() - {"screen"}:
        recording = recording.changed(name, dtype=dtype, nans=())
        settings[f"{name}__interpolation_mode"] = mode
        settings |= {f"{name}__normalization": "normalize"} if normalized else {}
    more = {"add_behavior_as_channels": True, "global_chunk_size": 5} if as_channels else {}
    subject = subjects.dataset(recording, settings, cache_data=cache_data, **more)
    return subject.copies(subject.opened())
