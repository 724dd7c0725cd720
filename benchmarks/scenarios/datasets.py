"""A session as a dataset of chunks."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scenarios import common
from benchmarks.scenarios.common import errors, feature, member, members
from benchmarks.scenarios.recordings import Session, aligned_session, session, written
from harness.library import measured
from loaderbench.errors import Skip
from loaderbench.operation import Checks

SESSION = session()
STATISTICS = {"means": [[1.5, -2, 30, 0.1]], "stds": [[0.5, 3, 700, 0.02]]}


def devices(**settings: Any) -> dict[str, Any]:
    """Return a modality_config. A setting is DEVICE__KEY, or one of the screen's keys."""
    rates = {"screen": (9.1, 4), "responses": (6.1, 3), "eye_tracker": (12.3, 5)}
    rates["treadmill"] = 17.9, 6
    config: dict[str, Any] = {
        name: {
            "sampling_rate": rate,
            "chunk_size": chunk,
            "offset": 0,
            "transforms": {},
            "interpolation": {},
        }
        for name, (rate, chunk) in rates.items()
    }
    config["screen"] |= {"sample_stride": 1, "include_blanks": False}
    config["screen"] |= {"valid_condition": {"tier": "train"}}
    for setting, value in settings.items():
        device, _, key = setting.rpartition("__")
        own = config[device or "screen"]
        if key == "normalization":
            own["transforms"][key] = value
        elif key == "nan_filter":
            target = f"{measured().package}.filters.common_filters.nan_filter"
            own["filters"] = {key: {"__target__": target, "__partial__": True, "vicinity": value}}
        elif key == "rescale_size":
            own["interpolation"] |= {"rescale": True, key: value}
        elif key == "interpolation_mode":
            own["interpolation"][key] = value
        else:
            own[key] = value
    return config


def _open(recording: Session | str = SESSION, config: Any = None, **settings: Any) -> Any:
    """Open a recording as a ChunkDataset. Settings that are no device's are its arguments."""
    chunk_dataset = feature("datasets", "ChunkDataset")
    own = {
        key: value for key, value in settings.items() if "__" in key or key in devices()["screen"]
    }
    arguments = {key: value for key, value in settings.items() if key not in own}
    common.require_options("datasets", arguments)
    arguments = {"global_sampling_rate": None, "global_chunk_size": None} | arguments
    folder = recording if isinstance(recording, str) else written(recording)
    config = config or measured().config(devices(**own))
    return chunk_dataset(folder, modality_config=config, **arguments)


def items_of(dataset: Any, count: int = 3) -> dict[str, Any]:
    """Return a dataset's length, and so many items from its first to its last."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, min(count, len(dataset))).astype(int))
    return {"len": len(dataset)} | {f"item {index}": dataset[index] for index in indices.tolist()}


def _items(recording: Session = SESSION, **settings: Any) -> dict[str, Any]:
    return items_of(_open(recording, **settings))


def _starts_of(dataset: Any) -> dict[str, Any]:
    """Return a dataset's length and some items' timestamps, which show what was selected."""
    found = items_of(dataset, 6)
    return {key: item if key == "len" else item["timestamps"] for key, item in found.items()}


def _starts(recording: Session, **settings: Any) -> dict[str, Any]:
    return _starts_of(_open(recording, **settings))


def _is_contiguous(recording: Session = SESSION, **settings: Any) -> dict[str, bool]:
    item = _open(recording, **settings)[0]
    return {key: value.is_contiguous() for key, value in item.items() if key != "timestamps"}


def scenario_items() -> Checks:
    feature("datasets", "ChunkDataset")
    checks = common.over_options(
        _items,
        "a ChunkDataset",
        global_sampling_rate=[7.7],
        global_chunk_size=[5, 1],
        cache_data=[True],
        normalize_timestamps=[False, True],
        interpolate_precision=[2, 7],
        screen__offset=[0.113],
        responses__offset=[-0.087],
        screen__rescale_size=[[3, 4]],
        responses__interpolation_mode=["linear"],
        eye_tracker__interpolation_mode=["linear"],
        out_keys=[["responses", "timestamps"], ["screen", "treadmill", "eye_tracker"]],
    )
    colour = SESSION.changed("screen", size=(7, 10, 3))
    wide = SESSION.changed("responses", dtype="float64")
    channels: dict[str, Any] = {"add_behavior_as_channels": True, "global_chunk_size": 5}
    checks |= {
        "a ChunkDataset in colour": partial(_items, colour),
        "three frames in colour": partial(_items, colour, chunk_size=3),
        "a ChunkDataset of float64": partial(_items, wide),
        "a ChunkDataset of float64, with cache_data=True": partial(_items, wide, cache_data=True),
        "add_behavior_as_channels=True": partial(_items, **channels),
        "replace_nans_with_means=True": partial(_items, replace_nans_with_means=True),
    }
    return checks | common.without_an_oracle(
        {
            "whether an item is contiguous": _is_contiguous,
            "whether an item in colour is contiguous": partial(_is_contiguous, colour),
        }
    )


class _Attributes(dict[str, Any]):
    """A configuration as Munch or EasyDict give it, which can hold any object."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return _Attributes(self[name]) if type(self[name]) is dict else self[name]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "_Attributes":
        return cls({name: cls(settings) for name, settings in config.items()})


def _resized() -> dict[str, Any]:
    resize = {"_target_": "torchvision.transforms.v2.Resize", "size": [4, 6]}
    transforms = {"normalization": "normalize", "Resize": resize}
    return items_of(_open(config=_Attributes.of(devices(transforms=transforms))))


def scenario_normalization() -> Checks:
    feature("datasets", "ChunkDataset")
    usual = ["normalize", "normalize_variance_only"]
    checks = common.over_options(
        _items,
        "items",
        screen__normalization=usual,
        responses__normalization=usual,
        eye_tracker__normalization=usual,
        treadmill__normalization=usual[:1],
    )
    more: tuple[tuple[str, Any], ...] = (
        ("screen", "screen_default"),
        ("responses", "recompute_responses"),
        ("eye_tracker", "recompute_behavior"),
        ("eye_tracker", STATISTICS),
        ("eye_tracker", {"means": STATISTICS["means"]}),
        ("eye_tracker", {"stds": STATISTICS["stds"]}),
    )
    own: Checks = {
        f"items with the {device}'s normalization={how!r}": partial(
            _items, **{f"{device}__normalization": how}
        )
        for device, how in more
    }
    return checks | common.without_an_oracle(own | {"items with a Resize transform": _resized})


def _with_filter(given: Any) -> dict[str, Any]:
    """Return the chunks of a dataset whose eye tracker has this as its filter."""
    config = devices(eye_tracker__filters={"mine": given})
    return _starts_of(_open(config=_Attributes.of(config)))


def _first_seconds(device_: Any) -> list[Any]:
    """Keep only the start of a device. It is a filter as a user would write one."""
    return [feature("intervals", "TimeInterval")(device_.start_time, device_.start_time + 2.2)]


def _selection_by_its_methods() -> dict[str, Any]:
    """Return what each of the dataset's public methods for selecting chunks gives."""
    dataset = _open(eye_tracker__nan_filter=0.2, treadmill__nan_filter=0.3)
    conditions = [{"tier": "train", "modality": "video"}, {"tier": "test"}]
    of_trials = member(dataset, "get_condition_mask_from_meta_conditions")
    of_samples = member(dataset, "get_screen_sample_mask_from_meta_conditions")
    intervals = member(dataset, "get_valid_intervals_from_filters")
    times = member(dataset, "get_full_valid_sample_times")
    return members(dataset, "start_time", "end_time") | {
        "trials": [of_trials(conditions), of_trials([])],
        "samples": [of_samples(count, conditions) for count in (1, 2, 5)],
        "samples with no filter": of_samples(2, conditions, False),
        "intervals": [intervals(), intervals(visualize=True)],
        "intervals with no filter": member(_open(), "get_valid_intervals_from_filters")(),
        "times": [times(), times(filter_for_valid_intervals=False)],
    }


def _with_margins_that_meet() -> Any:
    """Open a dataset whose margins at both ends leave exactly no time."""
    whole = _open(aligned_session(), safe_interval_threshold=0)
    half = (member(whole, "end_time") - whole.start_time) / 2
    return _open(aligned_session(), safe_interval_threshold=half, chunk_size=1)


def scenario_selection() -> Checks:
    """Check which chunks a dataset has."""
    feature("datasets", "ChunkDataset")
    checks = common.over_options(
        partial(_starts, SESSION),
        "the chunks",
        valid_condition=[
            {"tier": "validation"},
            {"tier": "train", "modality": "video", "valid_trial": True},
            [{"tier": "test"}, {"tier": "train"}, {"modality": "video"}],
        ],
        include_blanks=[True],
        sample_stride=[3],
        safe_interval_threshold=[0.83],
        eye_tracker__nan_filter=[0.21],
        treadmill__nan_filter=[0.05],
    )
    checks |= common.over_options(
        partial(_starts, aligned_session(), sampling_rate=8, eye_tracker__nan_filter=0.125),
        "the chunks on a grid that meets the trials' ends",
        chunk_size=[1, 2],
        include_blanks=[True],
    )
    checks |= {
        "the chunks of a tier that no trial has": partial(
            _starts, SESSION, valid_condition={"tier": "none"}
        ),
        "the chunks of a tier with one trial": partial(
            _starts, SESSION, valid_condition={"modality": "invalid"}, chunk_size=2
        ),
    }
    checks |= common.without_an_oracle(
        {
            "a filter that is a function": partial(_with_filter, _first_seconds),
            "the methods that select chunks": _selection_by_its_methods,
        }
    )
    nan_filter = devices(treadmill__nan_filter=1)["treadmill"]["filters"]["nan_filter"]
    return checks | errors(
        {
            "a filter that is a number": partial(_with_filter, 3),
            "a filter with no __target__": partial(_with_filter, {"vicinity": 1}),
            "a filter in no module": partial(_with_filter, {"__target__": "no_such.filter"}),
            "a filter that its module lacks": partial(_with_filter, {"__target__": "json.nothing"}),
            "a filter's unknown argument": partial(_with_filter, nan_filter | {"width": 1}),
            "margins that leave no time": partial(_open, safe_interval_threshold=30),
            "margins that meet": _with_margins_that_meet,
            "an unknown key in valid_condition": partial(_open, valid_condition={"colour": "red"}),
            "an index past the end": lambda: _open()[10_000],
        }
    )


def _shuffled(seed: int | None) -> dict[str, Any]:
    """Return the chunks of a seeded dataset after each of two shuffles."""
    dataset = _open(seed=seed, sample_stride=3)
    shuffle, found = member(dataset, "shuffle_valid_screen_times"), {}
    for epoch in "first", "second":
        shuffle()
        found[epoch] = _starts_of(dataset)
    return found


def _resumed(seed: int | None, new_seed: int | None) -> dict[str, Any]:
    """Return the chunks of a new dataset that is given the state of a shuffled one."""
    dataset, new = (_open(seed=one, sample_stride=3) for one in (seed, new_seed))
    member(dataset, "shuffle_valid_screen_times")()
    state = member(dataset, "get_state")()
    dataset.shuffle_valid_screen_times()
    new.set_state(state)
    restored = _starts_of(new)
    new.shuffle_valid_screen_times()
    return {"restored": restored, "shuffled again": _starts_of(new)}


def _key(name: str, meta: Any) -> str:
    """Return the key of a session in a folder of this name, with this as its meta.json."""
    text = meta if meta is None or isinstance(meta, str) else json.dumps(meta)
    return _open(written(replace(SESSION, meta=text), name)).data_key


def _simple(recording: Session) -> dict[str, Any]:
    config = measured().config(devices())
    return items_of(feature("datasets", "SimpleChunkedDataset")(written(recording), 9.1, 4, config))


def _with_the_defaults() -> dict[str, Any]:
    """Return an item under the configuration that the commit ships."""
    config = measured().default_config()
    if "modality_config" not in config["dataset"]:
        raise Skip("this commit's default configuration has no dataset")
    longer = tuple(replace(one, tier="train") for one in SESSION.devices["screen"].trials)
    folder = Path(written(SESSION.changed("screen", trials=longer)))
    return items_of(measured().dataset(folder, config), 1)


def scenario_state() -> Checks:
    """Check seeds, saving and resuming, and the rest of a dataset's interface."""
    feature("datasets", "ChunkDataset")
    scan = {"scan_key": {"animal_id": 29, "session": 4, "scan_idx": 7}}
    keys = {
        "a data_key": ("first", {"data_key": "mouse", **scan}),
        "a scan_key": ("second", scan),
        "a folder named dynamic": ("dynamic12-3-Video-abc", {}),
        "a folder named _gaze": ("datasets/monkey_gaze_2", {}),
        "neither": ("in/plain", {}),
        "half a scan_key": ("third", {"scan_key": {}}),
        "a meta.json that is no JSON": ("fourth", "{"),
        "no meta.json": ("dynamic5-Video", None),
    }
    checks: Checks = {f"the key for {what}": partial(_key, *how) for what, how in keys.items()}
    for seed in 0, 7, None:
        checks[f"shuffling with seed={seed}"] = partial(_shuffled, seed)
    for seeds in (7, 8), (None, None), (7, None), (None, 8):
        checks[f"resuming with the seeds {seeds}"] = partial(_resumed, *seeds)
    checks["a SimpleChunkedDataset"] = partial(_simple, SESSION)
    checks["one in colour"] = partial(_simple, SESSION.changed("screen", size=(7, 10, 3)))
    checks["the default configuration"] = _with_the_defaults
    return common.without_an_oracle(checks)
