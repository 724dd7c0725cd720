"""Devices, experiments, datasets and loaders, each as a `Subject` with the queries for it."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.datasets import devices
from benchmarks.scenarios.loaders import epoch_of
from benchmarks.scenarios.properties import Subject
from benchmarks.scenarios.recordings import Recording, Screen, Session
from harness.library import measured, values

_STRIDE = 13  # frames between the chunks of a loader, which leaves two batches for each session


def _times(recording: Recording) -> dict[str, np.ndarray]:
    """Return queries that invite a shortcut, or that a cache might take for one another.

    Their names say what they meet in the usual screen. Most have the same length.
    """
    start, rate = (getattr(recording, name, getattr(Screen, name)) for name in ("start", "rate"))
    steps = np.arange(6)
    run = start + (2.3 + steps) / rate
    return {
        "a run of stored samples": run,
        "the next run": run + len(run) / rate,
        "the first run, slightly later": run + 0.4 / rate,
        "other times between the same ends": np.array([*run[0] + steps[:-1] / 97, run[-1]]),
        "the same frames of another trial": run + 2.5,
        "a blank": start + 1.52 + steps / 31,
        "an image": start + 1.8 + steps / 11,
        "one time": run[3:4],
        "all of the recording": start - 0.5 + np.arange(41) / 3.3,
    }


def _interpolate(opened: Any, times: np.ndarray) -> Any:
    """Return the values at these times, and the valid positions if the commit offers them."""
    if "return_valid" in inspect.signature(opened.interpolate).parameters:
        return opened.interpolate(times, return_valid=True)
    return values(opened.interpolate(times))


def device(recording: Recording, **options: Any) -> Subject:
    opening = partial(common.interpolator, **options)
    return Subject(recording, opening, _interpolate, _times(recording))


def experiment(recording: Session, cache_data: bool = False, **options: dict[str, Any]) -> Subject:
    """Describe an Experiment. `options` are those of its interpolators, by device."""
    config = {name: {"interpolation": options.get(name, {})} for name in recording.devices}
    opening = partial(measured().experiment, devices=config, cache_data=cache_data)
    return Subject(recording, opening, _interpolate, _times(recording.devices["screen"]))


def _config(settings: Mapping[str, Any], arguments: Mapping[str, Any], **loading: Any) -> Any:
    """Return a configuration from devices' settings and a dataset's and a loader's arguments."""
    common.require_options("datasets", arguments)
    dataset: dict[str, Any] = {"global_sampling_rate": None, "global_chunk_size": None}
    if "seed" in common.options_in("datasets"):
        dataset["seed"] = 0  # experanto cannot pickle a dataset that has none
    dataset |= {"modality_config": devices(**settings), **arguments}
    return measured().config({"dataset": dataset, "dataloader": loading})


def dataset(recording: Session, settings: Mapping[str, Any], **arguments: Any) -> Subject:
    """Describe a ChunkDataset. `settings` are those of `datasets.devices`."""

    def opening(folder: str) -> Any:
        return measured().dataset(folder, _config(settings, arguments))

    def item(opened: Any, index: int) -> Any:
        return opened[index % len(opened)]

    places = {"the first item": 0, "the next item": 1, "a later item": 11, "the last item": -1}
    return Subject(recording, opening, item, places)


def loader(kind: str, recording: Session, workers: int = 0, **arguments: Any) -> Subject:
    """Describe a "multisession" or "concat" loader over two sessions of one shape."""
    second = Session(recording.twin().twin().devices, '{"data_key": "second"}')
    both = Session({"dynamic1-Video": recording, "dynamic2-Video": second})

    def opening(folder: str) -> Any:
        config = _config({"sample_stride": _STRIDE}, arguments, batch_size=2, num_workers=workers)
        return measured().loader(kind, [f"{folder}/{name}" for name in both.devices], config)

    return Subject(both, opening, lambda opened, _: epoch_of(opened), {"an epoch": None})
