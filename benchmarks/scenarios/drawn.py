"""Devices, datasets and loaders on the random recordings of `draws.py`, with random options.

The reference library has no say here, since the draws also meet what it does differently. The
checks of spikes are in `events.py`, so that their kernel is compiled only once.
"""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import numpy as np

from benchmarks.scenarios import common, draws
from benchmarks.scenarios.common import feature, interpolator
from benchmarks.scenarios.datasets import devices, items_of
from benchmarks.scenarios.loaders import epoch_of
from benchmarks.scenarios.recordings import Recording, written
from harness.library import measured, values
from loaderbench.operation import Checks

MODES = "nearest_neighbor", "linear"


def drawn(what: str, run: Callable[[Random], object], count: int) -> Checks:
    """Make so many checks, each of which calls `run` with a generator of its own."""
    names = (f"{what} of draw {number}" for number in range(count))
    return common.without_an_oracle({name: partial(_seeded, run, name) for name in names})


def _seeded(run: Callable[[Random], object], name: str) -> object:
    return run(Random(name))


def answers(recording: Recording, queries: list[np.ndarray], **options: Any) -> dict[str, Any]:
    """Ask one device each query in turn.

    All rows go into one array, since rounding is judged by a value's neighbours.
    """
    device, forms, rows = interpolator(written(recording), **options), [], []
    for times in queries:
        try:
            rows.append(np.array(values(device.interpolate(times))))
            forms.append(f"{rows[-1].dtype} {rows[-1].shape}")
        except IndexError:  # which experanto raises at the very end of some recordings
            forms.append("IndexError")
    return {"the form of each answer": forms, "their rows": np.concatenate(rows)}


def _sequence(chance: Random) -> dict[str, Any]:
    recording = draws.sequence(chance, is_shifted=chance.random() < 0.5)
    nans = [recording.start + row / recording.rate for row in recording.nans]
    return answers(
        recording,
        draws.queries(chance, recording.rate, nans, is_sorted=False),
        interpolation_mode=chance.choice(MODES),
        keep_nans=chance.random() < 0.3,
        cache_data=chance.random() < 0.3,
    )


def _screen(chance: Random) -> dict[str, Any]:
    recording, options = draws.screen(chance), dict[str, Any](cache_data=chance.random() < 0.5)
    if size := chance.choice([None, None, recording.size, (2, 2), (3, 5), (11, 13)]):
        options |= {"rescale": True, "rescale_size": size}
    starts = [float(onsets[0]) for onsets in recording.onsets()]
    return answers(recording, draws.queries(chance, recording.rate, starts, True), **options)


def _intervals(chance: Random) -> dict[str, Any]:
    queries = draws.queries(chance, chance.choice([2, 8]), [], is_sorted=False)
    return answers(draws.intervals(chance), queries, cache_data=chance.random() < 0.5)


def spikes(chance: Random) -> dict[str, Any]:
    return answers(
        draws.spikes(chance),
        draws.queries(chance, 8, [], is_sorted=False),
        interpolation_window=chance.choice([0.05, 0.25, 2]),
        interpolation_align=chance.choice(["left", "center", "right"]),
        smoothing_sigma=chance.choice([0, 0, 1.5]),
    )


def scenario_devices() -> Checks:
    feature("interpolators", "Interpolator")
    return drawn("the sequence", _sequence, 120) | drawn("the screen", _screen, 20)


def scenario_time_intervals() -> Checks:
    measured().require("time_interval")
    return drawn("the time intervals", _intervals, 12)


def _dataset_config(chance: Random, longest_stride: int) -> dict[str, Any]:
    """Draw the section `dataset` of a configuration."""
    settings: dict[str, Any] = {"sample_stride": chance.randint(1, longest_stride)}
    settings["include_blanks"] = chance.random() < 0.5
    for name in devices():
        settings[f"{name}__sampling_rate"] = chance.choice([8, 8, 13.7, 30])
        settings[f"{name}__chunk_size"] = chance.choice([2, 5, 5, 9])
        settings[f"{name}__offset"] = chance.choice([0, 0, 0.11, -0.07])
        if chance.random() < 0.5:
            settings[f"{name}__normalization"] = "normalize"
        if name != "screen":
            settings[f"{name}__interpolation_mode"] = chance.choice(MODES)
        if name != "screen" and chance.random() < 0.6:
            settings[f"{name}__nan_filter"] = chance.choice([0.05, 0.05, 0.3])
    arguments = {"cache_data": chance.random() < 0.4, "seed": 0}
    common.require_options("datasets", arguments)
    unset = {"global_sampling_rate": None, "global_chunk_size": None}
    return {"modality_config": devices(**settings), **unset, **arguments}


def _dataset(chance: Random) -> dict[str, Any]:
    config = measured().config({"dataset": _dataset_config(chance, 3)})
    return items_of(measured().dataset(written(draws.session(chance)), config), 4)


def scenario_datasets() -> Checks:
    feature("datasets", "ChunkDataset")
    return drawn("the dataset", _dataset, 12)


def _loader(kind: str, workers: int, chance: Random) -> dict[str, Any]:
    """Read two epochs, between which the chunks are moved. Some sessions fill no batch."""
    from torch.utils.data import DataLoader

    paths = [written(draws.session(chance), f"dynamic{chance.getrandbits(32)}-Video") for _ in "ab"]
    dataset: dict[str, Any] = _dataset_config(chance, 1) | {"out_keys": ["treadmill"]}
    # A batch has too few values for rounding to be told from a change.
    dataset["modality_config"]["treadmill"]["interpolation"] = {}
    rate = dataset["modality_config"]["screen"]["sampling_rate"]
    dataset["modality_config"]["screen"]["sample_stride"] = int(rate * chance.uniform(0.6, 1))
    loading = {"batch_size": chance.choice([2, 3, 16]), "shuffle": chance.random() < 0.5}
    config = {"dataset": dataset, "dataloader": loading | {"num_workers": workers}}
    loader = measured().loader(kind, paths, measured().config(config))
    found = {"the first epoch": epoch_of(loader)}
    if kind == "concat":
        found["under torch's loader"] = [*DataLoader(loader.dataset, 3, collate_fn=list)]
        for one in loader.dataset.datasets:
            if hasattr(one, "set_state"):
                state = one.get_state()
                one.set_state(state | {"valid_screen_times": state["valid_screen_times"] + 0.05})
    return found | {"the second epoch": epoch_of(loader)}


def scenario_loaders() -> Checks:
    feature("dataloaders", "get_multisession_dataloader")
    return (
        drawn("the multisession loader", partial(_loader, "multisession", 0), 3)
        | drawn("the concat loader", partial(_loader, "concat", 0), 4)
        | drawn("the concat loader with a worker", partial(_loader, "concat", 1), 1)
    )
