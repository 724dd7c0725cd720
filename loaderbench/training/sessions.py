"""The lab's loader, built from the library's parts so that its datasets are opened only once."""

import inspect
import math
import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import yaml

import harness
from harness.library import Library, session_key
from loaderbench import clock
from loaderbench.errors import Skip, UserError
from loaderbench.loaders.introspection import overwrite
from loaderbench.memory import Need
from loaderbench.recordings.data import Lab
from loaderbench.recordings.session import estimate_in_words, need, too_short
from loaderbench.target import users_code
from loaderbench.timing.remedies import Effect, Remedy
from loaderbench.training.forks import is_a_fork
from loaderbench.training.tunable import (
    NEED_WORKERS,
    UNDECLARED,
    UNPINNED,
    Settings,
    changes_between,
)

_OUR_LOADER = """\
Build the loader like this, where `sessions` maps each session's key to its path:

import harness
from {package}.datasets import ChunkDataset
from {package}.utils import LongCycler

loader = LongCycler({{
    key: {name}(ChunkDataset(path, **cfg["dataset"]), **cfg["dataloader"])
    for key, path in sessions.items()
}})"""

# The library's loader draws the next epoch's order as early as it prefetches, so any change to it
# moves that draw among the others from torch's generator.
_OTHER_SHUFFLE = Remedy(
    action="Change the library's loader", only_if=None, effect=Effect.RANDOM_NUMBERS
)


class LabLoader:
    """The loader over a lab's sessions, as a `Tunable`: one DataLoader for each session."""

    streams = drops_last = can_cache = False  # the library has its own cache_data

    def __init__(self, lab: Lab, library: Library, thread_safe: bool = False) -> None:
        self.lab, self.library, self._thread_safe = lab, library, thread_safe
        loading = lab.settings["dataloader"]
        self.present = Settings(
            loading.get("num_workers") or 0,
            loading.get("prefetch_factor") or 2,
            cache_data=bool(lab.settings["dataset"].get("cache_data")),
            persistent_workers=bool(loading.get("persistent_workers")),
        )
        self.cautions = (
            [UNPINNED] if loading.get("pin_memory") and torch.cuda.is_available() else []
        )
        self.loaders = len(lab.surveyed)
        self.notes = [estimate_in_words(lab.surveyed, lab.settings), *lab.notes]
        self._keys = [session_key(s.path, number) for number, s in enumerate(lab.surveyed)]
        if len(set(self._keys)) < self.loaders:
            self.notes.append(
                "experanto gives several of these paths the same key (the text between 'dynamic' "
                "and '-Video'), and would train on only one of them. All were measured."
            )
            self._keys = [f"session_{number}" for number in range(self.loaders)]
        self._paths = lab.paths(lab.scratch)
        self._datasets: dict[bool | None, list[Any]] = {}  # by the value of cache_data
        self._timed_opening = False
        with users_code(f"importing {library.package}"):
            try:
                library.module("datasets")
            except Skip as skip:
                raise UserError(f"{skip}. Use a newer {library.package}.") from None
        lab.make_importable()
        self.hint = ""  # is added to any error that the library raises
        if trial := next(filter(None, (one.encoded for one in lab.surveyed)), None):
            try:
                library.require("encoded")
            except Skip:
                self.hint = (
                    f"This {library.package} cannot read encoded trials, such as {trial}. Store "
                    "them as .npy, or choose a version that can."
                )
                self.notes.append(self.hint)

    def config(self, settings: Settings) -> dict[str, Any]:
        """Return the lab's configuration, changed to give these settings."""
        if settings == self.present:
            return self.lab.settings
        dataset, loading = (dict(self.lab.settings[key]) for key in ("dataset", "dataloader"))
        if settings.cache_data != self.present.cache_data:
            dataset["cache_data"] = settings.cache_data
        loading["num_workers"] = settings.num_workers
        if not settings.num_workers:
            for key in "prefetch_factor", *NEED_WORKERS:
                loading.pop(key, None)
        elif settings.prefetch_factor != self.present.prefetch_factor:
            loading["prefetch_factor"] = settings.prefetch_factor
        if settings.persistent_workers and not self.present.persistent_workers:
            loading["persistent_workers"] = True
        if ours := _our_class(settings):
            accepted = inspect.signature(ours.__init__).parameters
            loading = {key: value for key, value in loading.items() if key in accepted}
        for key in {"thread_safe", "oversubscribe"} & settings.arguments().keys():
            loading[key] = True
        return {"dataset": dataset, "dataloader": loading}

    def need(self, settings: Settings) -> Need:
        """Estimate the memory that loading all sessions would take under these settings."""
        needed = need(self.lab.surveyed, self.config(settings), settings.threads)
        return needed.outside_shm() if settings.reuses_memory else needed

    def objection(self, settings: Settings) -> str | None:
        """Say why these settings must not even be tried, or return None."""
        if _our_class(settings) and self.lab.settings["dataloader"].get("shuffle_each_epoch"):
            return f"{settings.class_name} has no shuffle_each_epoch"
        if settings.persistent_workers > self.present.persistent_workers and not _our_class(
            settings
        ):
            return f"{self.library.package}'s loader starts its workers only once as it is"
        if settings.threads and not self._thread_safe:
            return f"the dataset is not known to be thread-safe. {UNDECLARED}"
        return None

    def prepare(self, settings: Settings) -> None:
        self._opened(settings)

    def warmed(self, settings: Settings) -> Any:
        return self.build(settings)

    def build(self, settings: Settings, batches: int | None = None) -> Any:
        """Build the loader that cycles through all sessions. With `batches`, fix its indices."""
        config, loaders = self.config(settings), dict[str, Any]()
        for key, dataset in zip(self._keys, self._opened(settings), strict=True):
            arguments = config["dataloader"]
            if is_a_fork():
                arguments = arguments | {"pin_memory": False}
            if batches:
                items = math.ceil(batches / self.loaders) * (arguments.get("batch_size") or 1)
                sampler = np.random.default_rng(0).integers(len(dataset), size=items).tolist()
                arguments = arguments | {"shuffle": False, "sampler": sampler}
            make = _our_class(settings) or self.library.session_loader
            loaders[key] = make(dataset, **arguments)
        return self.library.cycler(loaders)

    def unstarted(self) -> Any:
        """Build the present loader without starting its workers, for `diagnose`.

        The library starts workers as it builds a loader, and `diagnose` starts those of its own
        copy. Two sets would take twice the memory.
        """
        loader = self.build(replace(self.present, num_workers=0))
        if self.present.num_workers:
            loading = self.lab.settings["dataloader"]
            options = {key: loading[key] for key in NEED_WORKERS if loading.get(key)}
            for session in loader.loaders.values():
                overwrite(session, **self.present.arguments(), **options)
        return loader

    def keep(self, settings: Settings | None) -> None:
        """Free the datasets that were opened with another cache_data than that of `settings`."""
        kept = settings.cache_data if settings else None
        self._datasets = {cached: one for cached, one in self._datasets.items() if cached == kept}

    def _opened(self, settings: Settings) -> list[Any]:
        """Return each session's dataset. They are opened once for each value of cache_data."""
        if settings.cache_data not in self._datasets:
            began, config = clock.now(), self.config(settings)
            datasets = [self._open(number, config) for number in range(self.loaders)]
            self._datasets[settings.cache_data] = datasets
            if not self._timed_opening:
                self._timed_opening = True
                self.notes.append(f"Opening took {clock.now() - began:.2f} s.")
        return self._datasets[settings.cache_data]

    def _open(self, number: int, config: dict[str, Any]) -> Any:
        """Open one session's dataset, or raise an error that names the session."""
        session, path = self.lab.surveyed[number], self._paths[number]
        try:
            with warnings.catch_warnings():
                # experanto says these of every session.
                warnings.filterwarnings("ignore", "Falling back|The transform `ToTensor")
                dataset = self.library.dataset(path, self.library.config(config))
        except Exception as error:
            cause = re.sub(r"\s+", " ", str(error))
            raise UserError(
                f"{self.library.package} cannot open {session.folder} with this configuration. "
                f"{type(error).__name__}: {cause}"
            ) from error
        # Filters may have left less than the trials promised.
        if problem := too_short(session, config, len(dataset)):
            raise UserError(problem)
        return dataset

    def lines(self, settings: Settings) -> str:
        """Write the changes to the YAML configuration, and the code for a loader of ours."""
        old, new, lines = self.lab.settings, self.config(settings), []
        for section in old:
            changes = []
            for key in old[section] | new[section]:
                was, now = (_yaml(side[section].get(key)) for side in (old, new))
                if key not in new[section]:
                    changes.append(f"  # remove {key}")
                elif now != was:
                    remark = f"  # was {was}" if key in old[section] else ""
                    changes.append(f"  {key}: {now}{remark}")
            if changes:
                lines += [f"{section}:", *changes]
        parts = ["In your configuration:\n\n" + "\n".join(lines)] if lines else []
        if _our_class(settings):
            parts.append(_OUR_LOADER.format(package=self.library.package, name=settings.class_name))
        return "\n\n".join(parts)

    def remedies(self, settings: Settings) -> list[Remedy]:
        """List each part of the change to these settings, with its condition and its effect."""
        same_class = replace(settings, reuses_memory=False)
        parts = changes_between(self.present, same_class, self.streams)
        is_same_loader = replace(settings, cache_data=self.present.cache_data) == self.present
        return parts if is_same_loader else [*parts, _OTHER_SHUFFLE]


def _our_class(settings: Settings) -> Any:
    """Return our class that these settings use in place of the library's loader, or None."""
    if settings.threads:
        return harness.ThreadedDataLoader
    return harness.DataLoader if settings.reuses_memory else None


def _yaml(value: Any) -> str:
    """Write a plain value as YAML does, such as `true` for True."""
    return yaml.safe_dump(value).partition("\n")[0]
