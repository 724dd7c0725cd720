"""The only code that knows the measured library's API and how it changed over time.

Eras are told by probing the code, never by hash, so that forks work. A feature that a commit lacks
raises Skip; one that it has but breaks raises the library's own error.
"""

import inspect
import os
import re
import sys
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from loaderbench.errors import Skip
from loaderbench.folders import SUITE

MODULES = ("interpolators", "experiment", "datasets", "dataloaders", "utils", "configs")
# What every era does unless it is told otherwise, also those that have no such option.
DEFAULTS = {"cache_data": False, "rescale": False, "interpolation_mode": "nearest_neighbor"}


@dataclass(frozen=True)
class Library:
    """An adapter to experanto, or to a package with its calls, as it is found on `sys.path`."""

    package: str

    def module(self, name: str) -> ModuleType:
        """Import one of the library's modules, or raise Skip if this commit lacks it."""
        try:
            return import_module(f"{self.package}.{name}")
        except ModuleNotFoundError as error:
            is_own = (error.name or "").startswith(f"{self.package}.")
            if is_own and f"{self.package}.{name}.".startswith(f"{error.name}."):
                raise Skip(f"this commit has no {error.name}") from None
            missing = (error.name or self.package).partition(".")[0]
            if missing == self.package:
                raise
            raise ModuleNotFoundError(
                f"this commit needs the package {missing}. "
                f"Add it with: loaderbench use PATH --with {missing}",
                name=missing,
            ) from None

    def feature(self, module: str, name: str) -> Any:
        """Return a class, function or value of the library's, or raise Skip if it lacks it."""
        if not hasattr(self.module(module), name):
            raise Skip(f"this commit has no {module}.{name}")
        return getattr(self.module(module), name)

    @property
    def checkout(self) -> Path:
        """Return the folder that holds the package."""
        return Path(str(self.module("interpolators").__file__)).parents[1]

    def require(self, kind: str) -> None:
        """Skip unless the commit reads this kind of data."""
        classes = {
            "time_interval": "TimeIntervalInterpolator",
            "spikes": "SpikeInterpolator",
            "encoded": "EncodedVideoTrial",
        }
        self.feature("interpolators", classes.get(kind, "Interpolator"))

    def interpolator(self, folder: Path, **options: Any) -> Any:
        """Open one device. Options that every era takes as its default are left out."""
        given = dict(option for option in options.items() if option not in DEFAULTS.items())
        self._caching(given.get("cache_data", False))
        return self.device(folder, **given)

    def device(self, folder: Path | str, **options: Any) -> Any:
        """Open one device with exactly these options, or raise Skip if its class lacks one.

        An option that only `**kwargs` takes counts as lacking, since the class ignores it.
        """
        create = self.feature("interpolators", "Interpolator").create
        try:
            device = create(str(folder), **options)
        except TypeError:
            _require_options(type(create(str(folder))), options)
            raise
        _require_options(type(device), options)
        return device

    def experiment(
        self, folder: Path | str, devices: Mapping[str, Any], cache_data: bool = False
    ) -> Any:
        """Open a session as an Experiment. `devices` is its modality_config."""
        experiment = self.feature("experiment", "Experiment")
        caching = self._caching(cache_data)
        if len(inspect.signature(experiment).parameters) == 1:
            return experiment(str(folder))
        return experiment(str(folder), self.config(devices), **caching)

    def config(self, content: Mapping[str, Any]) -> Any:
        """Convert a configuration as the library wants it: experanto takes only OmegaConf's."""
        if self.package.endswith("refanto"):
            return content
        self.module("experiment")  # skips or names the missing package where OmegaConf would fail
        return import_module("omegaconf").OmegaConf.create(content)

    def default_config(self) -> Any:
        """Return the configuration that this commit ships."""
        if self == REFERENCE:
            raise Skip("no default is right or wrong, so the reference has no say")
        return self.feature("configs", "DEFAULT_CONFIG")

    def dataset(self, folder: Path | str, config: Any) -> Any:
        """Open a session as a ChunkDataset. `config` comes from `config` or `default_config`."""
        chunk_dataset = self.feature("datasets", "ChunkDataset")
        self._caching(config["dataset"].get("cache_data", False))
        return chunk_dataset(str(folder), **config["dataset"])

    def devices(self, dataset: Any) -> Mapping[str, Any]:
        """Return the interpolators of a ChunkDataset, by each device's name."""
        return dataset._experiment.devices

    def loader(self, kind: str, folders: Sequence[Path | str], config: Any) -> Any:
        """Make a "multi_epoch" loader of the first session, or a "multisession" or "concat" one.

        `config` comes from `config` or `default_config`.
        """
        self._caching(config["dataset"].get("cache_data", False))
        paths = [str(folder) for folder in folders]
        # It defaults to true in one era, and true raises in the next.
        arguments = {**config["dataloader"], "shuffle_each_epoch": False}
        if kind == "multi_epoch":
            multi_epoch = self.feature("utils", "MultiEpochsDataLoader")
            return multi_epoch(self.dataset(paths[0], config), **arguments)
        if kind == "multisession":
            build = self.feature("dataloaders", "get_multisession_dataloader")
            return build(paths, self.config({**config, "dataloader": arguments}))
        loader = self.feature("dataloaders", "get_multisession_concat_dataloader")(paths, config)
        if loader is None:
            self.dataset(paths[0], config)  # raises what the loader turned into a warning
            raise RuntimeError("the concat loader opened no session")
        return loader

    def session_loader(self, dataset: Any, **arguments: Any) -> Any:
        """Make the loader of one session, as the "multisession" loader does for each."""
        multi_epoch = self.feature("utils", "MultiEpochsDataLoader")
        return multi_epoch(dataset, **{"shuffle_each_epoch": False, **arguments})

    def cycler(self, loaders: Mapping[str, Any]) -> Any:
        """Join the loaders of several sessions, as the "multisession" loader does."""
        return self.feature("utils", "LongCycler")(loaders)

    def _caching(self, cache_data: bool) -> dict[str, bool]:
        """Return the keyword that turns caching on, if wanted. A commit without it is skipped."""
        if not cache_data:
            return {}
        create = self.feature("interpolators", "Interpolator").create
        if "cache_data" not in inspect.signature(create).parameters:
            raise Skip("this commit has no cache_data, or ignores it")
        return {"cache_data": True}


def options_of(kind: type) -> set[str]:
    """Return the parameters that a class or its parents name, in a constructor or in `create`."""
    owners = [one for one in kind.__mro__ if one is not object]
    makers = (
        getattr(one, name) for one in owners for name in ("__init__", "create") if name in vars(one)
    )
    return {name for maker in makers for name in inspect.signature(maker).parameters}


def _require_options(kind: type, options: Mapping[str, Any]) -> None:
    if options and (lacking := sorted(options.keys() - options_of(kind))):
        raise Skip(f"this commit's {kind.__name__} has no option {lacking[0]}")


def values(result: Any) -> Any:
    """Return the values in what `interpolate` returned. Older eras add the valid positions."""
    return result[0] if isinstance(result, tuple) else result


def tensors(batch: Any) -> Any:
    """Return a batch without the session key that multi-session loaders put before it."""
    return batch[1] if isinstance(batch, tuple | list) else batch


def session_key(folder: Path | str, number: int) -> str:
    """Return the key that the "multisession" loader gives the session at this place in its list."""
    named = re.search(r"dynamic(.*?)(?:-Video|dynamic|$)", str(folder))
    return named[1] if named else f"session_{number}"


def installed() -> Path | None:
    """Return where experanto is installed. A clone in the current folder does not count."""
    spec = find_spec("experanto")
    return Path(spec.origin).parent if spec and spec.origin else None


def measured() -> Library:
    """Return the library that LOADERBENCH_PACKAGE names, or an installed one, or the bundled."""
    package = os.environ.get("LOADERBENCH_PACKAGE")
    if not package:
        package = "experanto" if installed() else "refanto"
        if not find_spec(package):
            # It names typing.Self, of Python 3.11. An edit would change its history's hashes.
            vars(typing).setdefault("Self", Any)
            sys.path.append(str(SUITE / "reference"))
    return Library(package)


# The oracle for output and the floor for speed. Its name differs from the bundled library's as
# measured (refanto), so that a commit of the example history can be loaded beside it.
REFERENCE = Library("reference.refanto")
