"""The loaders over several sessions, on real datasets."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.scenarios import common
from benchmarks.scenarios.common import errors, feature, member
from benchmarks.scenarios.datasets import devices
from benchmarks.scenarios.recordings import session, written
from harness.library import measured
from loaderbench.operation import Checks

NAMES = "dynamic29-4-Video-abc", "datasets/monkey_gaze_2", "plain"


def _paths(count: int = 3) -> list[str]:
    return [written(session(number), name) for number, name in enumerate(NAMES[:count])]


def _config(dataset: dict[str, Any] | None = None, stride: int = 7, /, **loading: Any) -> Any:
    """Return a configuration with more settings for the dataset and for the loader."""
    modalities = devices(sample_stride=stride, responses__offset=0.01 * stride)
    content = {
        "dataset": {"global_sampling_rate": None, "global_chunk_size": None}
        | {"modality_config": modalities, "out_keys": ["responses", "timestamps"]}
        | (dataset or {}),
        "dataloader": {"batch_size": 2, **loading},
    }
    return measured().config(content)


def _unlike_configs(**loading: Any) -> list[Any]:
    """Return a configuration for each of three sessions, with unlike strides and batches."""
    return [
        _config(None, 5 + 2 * number, **loading | {"batch_size": 3 - number}) for number in range(3)
    ]


def epoch_of(loader: Any) -> list[Any]:
    """Return one epoch. A cycler is asked for only its length, as some commits then raise."""
    return [*islice(loader, len(loader) if hasattr(loader, "max_batches") else 100)]


def _epochs(loader: Any) -> dict[str, Any]:
    return {"len": len(loader)} | {f"epoch {n}": epoch_of(loader) for n in (1, 2)}


def _cycled(configs: str = "one", **loading: Any) -> dict[str, Any]:
    given = _config(**loading) if configs == "one" else _unlike_configs(**loading)
    return _epochs(feature("dataloaders", "get_multisession_dataloader")(_paths(), given))


def scenario_multisession() -> Checks:
    build = feature("dataloaders", "get_multisession_dataloader")
    checks = common.over_options(
        _cycled,
        "get_multisession_dataloader",
        shuffle=[True],
        drop_last=[True],
        shuffle_each_epoch=[True],
        configs=["one for each"],
    )
    checks["num_workers=2"] = lambda: _epochs(build(_paths(1), _config(num_workers=2)))
    checks["config= for configs"] = lambda: _epochs(build(_paths(1), config=_config()))
    checks["both config= and configs"] = lambda: len(build(_paths(1), _config(), config=None))
    checks["a plain dict"] = lambda: len(build(_paths(2), dict(_config())))
    return checks | errors(
        {
            "no configuration": lambda: build(_paths(1)),
            "too few configurations": lambda: build(_paths(), _unlike_configs()[:2]),
        }
    )


def _concatenated(
    configs: str = "one", seed: int | None = 0, batch_size: int = 2, **loading: Any
) -> dict[str, Any]:
    given = (
        _config(batch_size=batch_size, **loading)
        if configs == "one"
        else _unlike_configs(**loading)
    )
    build = feature("dataloaders", "get_multisession_concat_dataloader")
    return _epochs(build(_paths(), given, seed))


def _seeds(in_config: dict[str, Any], **arguments: Any) -> list[Any]:
    """Return the seeds that the concat loader gives its sessions' datasets."""
    build = feature("dataloaders", "get_multisession_concat_dataloader")
    datasets = build(_paths(), _config(in_config), **arguments).dataset.datasets
    return [member(dataset, "seed") for dataset in datasets]


def scenario_concatenated() -> Checks:
    build = feature("dataloaders", "get_multisession_concat_dataloader")

    def with_another(**changes: Any) -> dict[str, Any]:
        other = written(replace(session(1).changed("screen", **changes), meta=None))
        return _epochs(build([other, *_paths(1)], _config()))

    checks = common.over_options(
        _concatenated,
        "get_multisession_concat_dataloader",
        shuffle=[True],
        drop_last=[True],
        seed=[5, None],
        configs=["one for each"],
    )
    untrained = tuple(replace(trial, tier="test") for trial in session().devices["screen"].trials)
    own: Checks = {
        "num_workers=2": lambda: _epochs(build(_paths(1), _config(num_workers=2))),
        "config= for configs": lambda: _epochs(build(_paths(1), config=_config())),
        "both config= and configs": lambda: len(build(_paths(1), _config(), config=None)),
        "dataloader_config": lambda: len(build(_paths(), _config(), 0, {"batch_size": 3})),
        "a configuration of the dataset alone": lambda: len(build(_paths(), _config()["dataset"])),
        "a session with no chunk": partial(with_another, trials=untrained),
        "a session with one chunk": lambda: len(build(_paths(), _config(None, 500))),
        "a session that cannot be opened": partial(with_another, start=900),
        "no session that can be opened": lambda: [build(["absent"], _config()) is None],
        "the datasets' seeds": partial(_seeds, {"seed": 1}),
        "the datasets' seeds with seed=5": partial(_seeds, {"seed": 1}, seed=5),
        "the datasets' seeds with seed=None": partial(_seeds, {"seed": 1}, seed=None),
        "the seeds of datasets that have none": partial(_seeds, {}),
    }
    checks |= common.without_an_oracle(own)
    checks |= common.user_warnings({"a missing session": lambda: build(["absent"], _config())})
    return checks | errors(
        {
            "no configuration": lambda: build(_paths(1)),
            "too few configurations": lambda: build(_paths(), _unlike_configs()[:2]),
        }
    )
