"""The cases on which the bundled library must agree with experanto, and their recorder.

recorded.json was written by this file, with a checkout of experanto 09fd691 and its packages:

    PYTHONPATH=.:PATH/TO/experanto python tests/reference/record.py

Result again when harness.synthetic changes its data, and never from the bundled library.
"""

import copy
import importlib
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from harness import synthetic
from reference.refanto.configs import DEFAULT_CONFIG

RECORDED = Path(__file__).with_name("recorded.json")
SPECS = {
    "session": synthetic.Session(synthetic.SIZES["smoke"], complete=True),
    "late": synthetic.Sequence(20, 5, rate=7.3, start=2.567, nans=True),
    "late_shifted": synthetic.Sequence(20, 5, start=2.567, shifted=True, nans=True),
    "mapped_spikes": synthetic.Spikes(20, 5, memmap=True),
}
# Before the start, across every kind of trial, through rows of NaN, and after the end.
TIMES = np.concatenate([[-1.0], np.arange(10, 620) / 30, [99.0]])
LINEAR = {"interpolation_mode": "linear"}
FILTER = {"__target__": "experanto.filters.common_filters.nan_filter", "vicinity": 0.05}


def write_recordings(root):
    for name, spec in SPECS.items():
        synthetic.write(spec, root / name)


def summary(value):
    """Shape, dtype, NaNs, and two weighted means that move if any value or its place does."""
    if isinstance(value, dict):
        return {key: summary(inner) for key, inner in sorted(value.items())}
    array = np.asarray(value)
    numbers = np.nan_to_num(array.astype(np.float64)).ravel()
    means = [np.mean(numbers * np.cos(np.arange(len(numbers)) * turn)) for turn in (0, 1)]
    layout = f"{array.dtype}{list(array.shape)}, {np.isnan(array).sum()} NaN"
    return [layout, *(float(f"{mean:.10g}") for mean in means)]


def query(folder, library, root, as_config, **options):
    create = importlib.import_module(f"{library}.interpolators").Interpolator.create
    values, valid = create(str(root / folder), **options).interpolate(TIMES, return_valid=True)
    return {"values": values, "valid": valid}


def devices(**changes):
    config = copy.deepcopy(DEFAULT_CONFIG["dataset"]["modality_config"])
    return {name: {**config[name], **changes.get(name, {})} for name in config}


def experiment(library, root, as_config):
    kind = importlib.import_module(f"{library}.experiment").Experiment
    config = {name: {"interpolation": {}} for name in SPECS["session"].devices()}
    values, valid = kind(str(root / "session"), config).interpolate(TIMES, return_valid=True)
    return {"values": values, "valid": valid}


def dataset(config, library, root, as_config, **options):
    kind = importlib.import_module(f"{library}.datasets").ChunkDataset
    chunks = kind(str(root / "session"), modality_config=as_config(config), **options)
    return {"length": len(chunks), "early": chunks[3], "last": chunks[len(chunks) - 1]}


CASES = {
    "nearest": partial(query, "late"),
    "nearest from .npy": partial(query, "session/treadmill"),
    "linear": partial(query, "late", **LINEAR),
    "linear keeping NaNs": partial(query, "late", keep_nans=True, **LINEAR),
    "shifted nearest": partial(query, "late_shifted"),
    "shifted linear": partial(query, "late_shifted", **LINEAR),
    "screen": partial(query, "session/screen"),
    "screen cached": partial(query, "session/screen", cache_data=True),
    "screen by whole factors": partial(query, "session/screen", rescale=True, rescale_size=(9, 32)),
    "screen by fractions": partial(query, "session/screen", rescale=True, rescale_size=(20, 30)),
    "intervals": partial(query, "session/intervals"),
    "spikes": partial(query, "session/spikes"),
    "spikes left": partial(query, "mapped_spikes", interpolation_align="left"),
    "spikes right, smoothed": partial(
        query, "mapped_spikes", interpolation_align="right", smoothing_sigma=2.0
    ),
    "experiment": experiment,
    "dataset": partial(dataset, devices()),
    "dataset without blanks": partial(
        dataset, devices(screen={"include_blanks": False, "sample_stride": 3})
    ),
    "dataset with either tier": partial(
        dataset, devices(screen={"valid_condition": [{"tier": "train"}, {"tier": "invalid"}]})
    ),
    "dataset filtered": partial(dataset, devices(eye_tracker={"filters": {"nan_filter": FILTER}})),
    "dataset linear, offset": partial(
        dataset, devices(responses={"offset": 0.1, "interpolation": LINEAR})
    ),
    "dataset with global settings": partial(
        dataset,
        devices(),
        global_sampling_rate=10,
        global_chunk_size=7,
        add_behavior_as_channels=True,
        normalize_timestamps=False,
    ),
}

if __name__ == "__main__":
    from omegaconf import OmegaConf

    with tempfile.TemporaryDirectory() as folder:
        write_recordings(Path(folder))
        lines = [
            f'"{name}": {json.dumps(summary(case("experanto", Path(folder), OmegaConf.create)))}'
            for name, case in CASES.items()
        ]
    head = '{"version": 1, "library": "experanto 09fd691", "cases": {\n'
    RECORDED.write_text(head + ",\n".join(lines) + "\n}}\n")
