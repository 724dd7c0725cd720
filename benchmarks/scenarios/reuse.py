"""The properties of `properties.py`, on every device, dataset and loader.

Those of spikes are in `events.py`, so that their kernel is compiled only once.
"""

from itertools import product
from typing import Any

from benchmarks.scenarios import properties, subjects
from benchmarks.scenarios.common import described, feature
from benchmarks.scenarios.recordings import Intervals, Screen, Sequence, session
from harness.library import measured
from loaderbench.operation import Checks

Choices = tuple[dict[str, Any], ...]

CACHING: Choices = {}, {"cache_data": True}
MODES: Choices = {}, {"interpolation_mode": "linear"}
RESCALING: Choices = (
    {},
    {"rescale": True, "rescale_size": Screen.size},
    {"rescale": True, "rescale_size": (3, 4)},
)
SHIFTS = {"a sequence": None, "a phase-shifted sequence": (-0.03, 0.11)}
# A result can be a view of the data where both have one type, and frames come as float32.
SESSION = session().changed("screen", dtype="float32")
NORMALIZED = {f"{name}__normalization": "normalize" for name in SESSION.devices}


def scenario_sequences() -> Checks:
    feature("interpolators", "Interpolator")
    found = {}
    for what, shifts in SHIFTS.items():
        mapped, whole = (Sequence(shifts=shifts, nans=(20, 47), memmap=m) for m in (True, False))
        found[f"{what} in .npy"] = subjects.device(whole)
        for mode, caching in product(MODES, CACHING):
            found[described(what, mode | caching)] = subjects.device(mapped, **mode | caching)
    return properties.checks(found)


def scenario_screens() -> Checks:
    feature("interpolators", "Interpolator")
    found = {}
    ways = [*product(["uint8"], RESCALING[::2]), *product(["float32"], RESCALING[:2])]
    for (dtype, rescaling), caching in product(ways, CACHING):
        options, screen = caching | rescaling, Screen(dtype=dtype)
        found[described(f"a screen of {dtype}", options)] = subjects.device(screen, **options)
    return properties.checks(found)


def scenario_time_intervals() -> Checks:
    measured().require("time_interval")
    return properties.checks(
        {described("time intervals", one): subjects.device(Intervals(), **one) for one in CACHING}
    )


def scenario_experiments() -> Checks:
    feature("experiment", "Experiment")
    ways = *CACHING, {"screen": RESCALING[2], "responses": MODES[1]}
    return properties.checks(
        {described("an Experiment", one): subjects.experiment(SESSION, **one) for one in ways}
    )


def scenario_datasets() -> Checks:
    feature("datasets", "ChunkDataset")
    filtered = NORMALIZED | {"eye_tracker__nan_filter": 0.05}
    # Each device is then asked for a run of its stored samples.
    stored_rates = {f"{name}__sampling_rate": one.rate for name, one in SESSION.devices.items()}
    as_channels = {"add_behavior_as_channels": True, "global_chunk_size": 5}
    return properties.checks(
        {
            "a normalized and filtered dataset": subjects.dataset(SESSION, filtered),
            "a cached dataset": subjects.dataset(SESSION, stored_rates, cache_data=True),
            "a cached and normalized dataset with behavior as channels": subjects.dataset(
                SESSION, NORMALIZED, cache_data=True, global_sampling_rate=13.7, **as_channels
            ),
        }
    )


def scenario_loaders() -> Checks:
    feature("dataloaders", "get_multisession_dataloader")
    alone = {
        "a multisession loader": subjects.loader("multisession", SESSION),
        "a cached concat loader": subjects.loader("concat", SESSION, cache_data=True),
    }
    with_workers = {"a loader with workers": subjects.loader("multisession", SESSION, workers=1)}
    return properties.checks(alone) | properties.checks(with_workers, properties.IN_ONE_PROCESS)
