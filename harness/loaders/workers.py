"""What a worker process would have of its own, for a thread: an identity, and perhaps a dataset."""

import os
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from torch.utils.data._utils import worker as torchs

from harness.loaders import LoaderError
from harness.loaders.generators import Generators
from harness.loaders.introspection import copy_of, datasets_in


class _Current(threading.local):
    worker: "Worker | None" = None  # whose work this thread does
    info: Any = None  # while it loads an item. With one, torch would collate into shared memory


current = _Current()
_worker_info: Any  # a global of torch's module, in which the function below runs


def _get_worker_info() -> Any:
    return current.info or _worker_info  # noqa: F821


def _answer_for_threads() -> None:
    """Datasets have imported torch's function by name, so only a new body reaches them all."""
    vars(torchs)["current"] = current
    torchs.get_worker_info.__code__ = _get_worker_info.__code__


class Worker:
    def __init__(self, loader: Any, number: int, seed: int) -> None:
        self._init, self.states = loader.worker_init_fn, list[Any]()
        self.dataset = self._original = loader.dataset
        count = loader.num_workers
        self.info: Any = None
        if not count:
            return
        _answer_for_threads()
        changed = self._init or isinstance(self.dataset, IterableDataset)  # by the worker itself
        if changed and not loader.dataset_factory:
            self.dataset = copy_of(self.dataset, {})
            if count > 1 and self.dataset is loader.dataset and isinstance(self.dataset, Dataset):
                raise LoaderError(
                    f"each worker needs a copy of the {type(self.dataset).__name__}, whose "
                    "__del__, __new__ or __slots__ forbids one. Use num_workers=1, or processes."
                )
        self.info = torchs.WorkerInfo(
            id=number, num_workers=count, seed=seed + number, dataset=self.dataset
        )

    def start(self) -> None:
        """Seed and initialize as torch does, but leave the trainer's generators as they were."""
        if self.states or not (
            self.info and (self._init or isinstance(self.dataset, IterableDataset))
        ):
            return
        shared, gpus = Generators(), torch.cuda.is_initialized() and torch.cuda.device_count()
        with shared.borrowed(), torch.random.fork_rng(range(gpus), bool(gpus)):
            random.seed(self.info.seed)
            torch.default_generator.manual_seed(self.info.seed)
            np.random.seed(torchs._generate_state(self.info.seed - self.info.id, self.info.id))
            if self._init:
                self._initialize(self._init)
            self.states = shared.get()

    def _initialize(self, init: Callable[[int], object]) -> None:
        """What it sets on the user's dataset, as a method or a closure would, goes to our copy."""
        pairs = zip(datasets_in(self._original), datasets_in(self.dataset), strict=False)
        copied = [(vars(old), dict(vars(old)), vars(new)) for old, new in pairs if old is not new]
        current.info = self.info
        try:
            init(self.info.id)
        finally:
            current.info = None
            for now, before, own in copied:
                own.update({k: v for k, v in now.items() if k not in before or v is not before[k]})
                now.clear()
                now.update(before)


class PerThread(Dataset):
    """A dataset of which each thread, in each process, makes an instance of its own."""

    def __init__(self, template: Any, factory: Callable[[], Any]) -> None:
        self._template, self._factory, self._own = template, factory, threading.local()

    def instance(self) -> Any:
        made = vars(self._own)
        if os.getpid() not in made:
            made[os.getpid()] = self._factory()  # type: ignore[index]
        return made[os.getpid()]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._template)

    def __getitem__(self, index: Any) -> Any:
        return self.instance()[index]

    def __getattr__(self, name: str) -> Any:
        if name == "__getitems__" and getattr(self._template, name, None):
            return lambda indices: self.instance().__getitems__(indices)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._template, name)

    def __reduce__(self) -> Any:
        return PerThread, (self._template, self._factory)
