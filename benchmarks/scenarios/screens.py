"""The screen and its trials."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.common import answers, errors, interpolator, member, members
from benchmarks.scenarios.recordings import TRIALS, Screen, Trial, spoil, written
from loaderbench.operation import Checks

SCREEN = Screen()
ONSETS = np.concatenate([*SCREEN.onsets()])
QUERIES = {
    "every trial": SCREEN.start - 0.3 + np.arange(62) / 5.7,
    "the onsets": ONSETS,
    "just before the onsets": np.sort([*ONSETS[3:9] - 0.00005, *ONSETS[3:9] - 0.00015]),
    "one time": ONSETS[30:31] + 0.01,
    "no valid time": ONSETS[:1] - 1,
}
DATA: dict[str, dict[str, Any]] = {
    "uint8": {},
    "float64": {"dtype": "float64"},
    "named stimuli": {"named": True, "says_named": True},
    "three rows": {"size": (3, 8)},
}


def _open(spec: Screen = SCREEN, rescale_size: Any = None, **options: Any) -> Any:
    rescaling = {"rescale": True, "rescale_size": rescale_size} if rescale_size else {}
    return interpolator(written(spec), **rescaling, **options)


def _answers(data: str = "uint8", **options: Any) -> dict[str, Any]:
    return answers(_open(replace(SCREEN, **DATA[data]), **options), QUERIES)


def _answers_of(spec: Screen, **options: Any) -> dict[str, Any]:
    return answers(_open(spec, **options), QUERIES)


def _cached() -> Any:
    """Query a cached screen after its files are overwritten, which must change nothing."""
    device = interpolator(folder := written(SCREEN, "cached"), cache_data=True)
    spoil(folder, lambda file: file.parent.name == "data")
    return device.interpolate(ONSETS)


def _opened_again() -> Any:
    folder = written(SCREEN, "again")
    return [interpolator(folder).interpolate(QUERIES["every trial"]) for _ in range(2)]


def scenario_frames() -> Checks:
    common.feature("interpolators", "Interpolator")
    colour, named = replace(SCREEN, size=(7, 10, 3)), replace(SCREEN, named=True)
    checks = common.over_options(
        _answers,
        "the screen",
        cache_data=[True, False],
        rescale_size=[(3, 4), (7, 5), (7, 10), (14, 5)],
        data=list(DATA)[1:],
    )
    checks |= common.over_options(partial(_answers_of, colour), "colour", cache_data=[True])
    return checks | {
        "rescale=True with no size": partial(_answers_of, SCREEN, rescale=True),
        "use_stimuli_names=True": partial(_answers_of, named, use_stimuli_names=True),
        "use_stimuli_names=False, against meta.yml": partial(
            _answers_of, replace(SCREEN, says_named=True), use_stimuli_names=False
        ),
        "a screen that is cached, once its files change": _cached,
        "a screen that was opened before": _opened_again,
    }


def _trials(**options: Any) -> list[dict[str, Any]]:
    """Return the attributes and the data of each of the screen's trials."""
    return [
        members(trial, "modality", "image_size", "first_frame_idx", "num_frames")
        | {"tier": member(trial, "get_meta")("tier"), "data": member(trial, "get_data")()}
        | {"is cached": trial.get_data() is trial.get_data()}
        for trial in _open(**options).trials
    ]


def _about() -> dict[str, Any]:
    device = _open()
    found = members(device, "start_time", "end_time", "timestamps")
    return found | {"valid_interval": tuple(device.valid_interval)}


def _normalized(shapes: Any = (SCREEN.size,) * 2, **options: Any) -> dict[str, Any]:
    """Return normalized frames, from a screen whose means and deviations have these shapes."""
    device = _open(replace(SCREEN, statistics=shapes), normalize=True, **options)
    frames = device.interpolate(QUERIES["every trial"])
    return {"interpolate": frames, "normalize_data": member(device, "normalize_data")(frames[:3])}


def _from_combined_meta() -> Any:
    """Query a screen that has only its combined_meta.json left to describe its trials."""
    interpolator(folder := written(SCREEN, "combined"))
    if not Path(folder, "combined_meta.json").exists():
        return "it is not written"
    for file in Path(folder, "meta").glob("0*.yml"):
        file.unlink()
    return interpolator(folder).interpolate(QUERIES["every trial"])


def _after_closing() -> Any:
    with _open(cache_data=True) as device:
        pass
    return device.interpolate(ONSETS)


def scenario_trials() -> Checks:
    def with_trial(modality: str) -> Any:
        return _open(replace(SCREEN, trials=(*TRIALS[:2], Trial(modality, 1, "train"))))

    checks = common.over_options(_trials, "the trials", cache_data=[True])
    checks |= common.over_options(_normalized, "the screen, normalized", rescale_size=[(3, 4)])
    checks |= {"the attributes of the screen": _about}
    checks |= common.without_an_oracle({"combined_meta.json": _from_combined_meta})
    return checks | errors(
        {
            "unsorted times": lambda: _open().interpolate(ONSETS[::-1].copy()),
            "a time that comes twice": lambda: _open().interpolate(ONSETS[[1, 2, 2, 3]]),
            "an unknown kind of trial": partial(with_trial, "sound"),
            "a kind of trial in capitals": partial(with_trial, "BLANK"),
            "a stimulus with no name": partial(_open, use_stimuli_names=True),
            "rescale_size with no rescale": lambda: interpolator(
                written(SCREEN), rescale_size=(3, 4)
            ).interpolate(ONSETS),
            "means of another size": partial(_normalized, ((1,), SCREEN.size)),
            "stds of another size": partial(_normalized, (SCREEN.size, (1,))),
            "a query after closing": _after_closing,
        }
    )
