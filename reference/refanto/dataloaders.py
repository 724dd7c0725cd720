"""Loaders over several sessions, from their paths and a {dataset, dataloader} config."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .configs import DEFAULT_CONFIG
from .datasets import ChunkDataset
from .utils import FastSessionDataLoader, LongCycler, MultiEpochsDataLoader

Configs = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def get_multisession_dataloader(
    paths: Sequence[str], configs: Configs = DEFAULT_CONFIG
) -> LongCycler:
    """Yields (key, batch). The key is the part of the path between `dynamic` and `-Video`."""
    names = [re.search(r"dynamic([^/]*?)-Video", str(path)) for path in paths]
    keys = [name[1] if name else f"session_{number}" for number, name in enumerate(names)]
    _require_distinct(keys)
    loaders = {}
    for key, path, config in zip(keys, paths, _one_each(paths, configs), strict=True):
        dataset = ChunkDataset(path, **config["dataset"])
        loaders[key] = MultiEpochsDataLoader(dataset, **config["dataloader"])
    return LongCycler(loaders)


def get_multisession_concat_dataloader(
    paths: Sequence[str],
    configs: Configs = DEFAULT_CONFIG,
    seed: int | None = 0,
    dataloader_config: Mapping[str, Any] | None = None,
) -> FastSessionDataLoader:
    """Yields (data_key, batch). The loader's settings default to those of the first config."""
    each = _one_each(paths, configs)
    datasets = [ChunkDataset(p, **config["dataset"]) for p, config in zip(paths, each, strict=True)]
    _require_distinct([dataset.data_key for dataset in datasets])
    options = each[0]["dataloader"] if dataloader_config is None else dataloader_config
    return FastSessionDataLoader({data.data_key: data for data in datasets}, seed, **options)


def _one_each(paths: Sequence[str], configs: Configs) -> Sequence[Mapping[str, Any]]:
    each = [configs] * len(paths) if isinstance(configs, Mapping) else configs
    if not paths or len(each) != len(paths):
        raise ValueError("give at least one path, and one config or one for each path")
    return each


def _require_distinct(keys: list[str]) -> None:
    if len(set(keys)) < len(keys):
        raise ValueError(f"each session needs a key of its own, but the keys are {keys}")
