"""Borrowing a loader: whatever looping over it changes is put back afterwards."""

import copy
import io
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from operator import is_
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from harness.batches import is_tensor
from harness.loaders.generators import Generators, is_generator, set_state, state_of
from harness.loaders.introspection import LONGEST, inner_loaders, is_users, running_iterators

_MOST_OBJECTS = 100_000  # the nearest to the loader come first
_MOST_BYTES = 100_000_000  # of integer arrays, which may hold an order or a count
_CONSTANTS = str, bytes, int, float, type(None)
_LOADING = "torch.utils.data", "torchdata", "webdataset", "harness"


class Snapshot(AbstractContextManager["Snapshot"]):
    """The state of the global random generators, of a loader, and of what the loader holds.

    Within `with`, torch loaders have new workers, and the ones that were running stand aside.
    """

    def __init__(self, loader: Any) -> None:
        self.objects: list[Any] = []  # loaders, samplers, datasets, transforms and their helpers
        self.warnings: list[str] = []
        self.had_workers = False
        self._loader, self._undo, self._bytes = loader, ExitStack(), 0
        self._packages: set[str] = set(_LOADING)

    def __enter__(self) -> "Snapshot":
        with ExitStack() as self._undo:
            self._undo.enter_context(Generators().borrowed())
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                self._undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            seen, queue = dict[int, Any](), deque([self._loader])
            while queue and len(seen) < _MOST_OBJECTS:
                if id(value := queue.popleft()) not in seen:
                    seen[id(value)] = value
                    queue.extend(x for x in self._save(value) if not isinstance(x, _CONSTANTS))
            kind = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())
            for loader in self.objects:
                if isinstance(loader, kind):
                    self._start_anew(loader)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _save(self, value: Any) -> Any:
        """Arrange to put one object back. Returns what it holds."""
        if is_generator(value):
            self._undo.callback(set_state, value, state_of(value))
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                self._undo.callback(_refill, value, copy.copy(value))
            parts = value.values() if isinstance(value, dict) else value
            return list(parts) if len(value) <= LONGEST else ()
        elif (numbers := _integers(value)) is not None:
            self._bytes += numbers.nbytes
            if self._bytes < _MOST_BYTES:
                self._undo.callback(_rewrite, numbers, numbers.copy())
        elif isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):
                if not value.writable():
                    self._undo.callback(_quietly, partial(value.seek, value.tell()))
        elif self._follows(value):
            self.objects.append(value)
            self._undo.callback(self._restore, value, dict(vars(value)))
            return list(vars(value).values())
        return ()

    def _follows(self, value: Any) -> bool:
        """Not into models, which a step changes, nor into a library's connections and locks."""
        if not isinstance(getattr(value, "__dict__", None), dict) or _is_torchs_iterator(value):
            return False
        model = getattr(sys.modules.get("torch.nn"), "Module", ())
        if isinstance(value, (type, ModuleType, FunctionType, model)) or is_tensor(value):
            return False
        modules = [kind.__module__ for kind in type(value).__mro__]
        loads = any(name.startswith(_LOADING) for name in modules)
        if value is self._loader or loads or next(inner_loaders(value), None) is not None:
            self._packages |= {modules[0].partition(".")[0]} - {"torch"}
        file = getattr(sys.modules.get(modules[0]), "__file__", None) or ""
        known = loads or modules[0].partition(".")[0] in self._packages
        composed = isinstance(vars(value).get("transforms"), list)
        return known or composed or is_users(file) or type(value) is SimpleNamespace

    def _restore(self, owner: Any, before: dict[str, Any]) -> None:
        for name, held in before.items():
            closed = (
                isinstance(held, io.IOBase) and held.closed and vars(owner).get(name) is not held
            )
            if closed or is_one_shot(held):
                what = "a file that it has closed" if closed else "an iterator"
                self.warnings.append(
                    f"{type(owner).__name__}.{name} is {what}, which cannot be put back, so the "
                    "next epoch may start elsewhere. Build the loader anew before you train."
                )
                return
        vars(owner).update(before)
        for name in vars(owner).keys() - before.keys():
            del vars(owner)[name]

    def _start_anew(self, loader: Any) -> None:
        own = vars(loader)
        self._undo.callback(_end_new_workers, loader, list(own.values()))
        if "_kept" in own:  # a threaded loader's persistent workers
            own["_kept"] = ()
        for name in running_iterators(loader):
            self.had_workers |= bool(getattr(own[name], "_workers", ()))
            # torch starts persistent workers when it needs them. A subclass expects its own.
            own[name] = None if name == "_iterator" else loader._get_iterator()
        if own.get("_initial_iter_for_state_dict"):  # torchdata's would count on its iterator
            own["_initial_iter_for_state_dict"] = False


def _is_torchs_iterator(value: Any) -> bool:
    module = sys.modules.get("torch.utils.data.dataloader")
    return isinstance(value, getattr(module, "_BaseDataLoaderIter", ()))


def is_one_shot(value: Any) -> bool:
    """An iterator that keeps its place out of reach, as a generator does."""
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


def _end_new_workers(loader: Any, before: list[Any]) -> None:
    for name in running_iterators(loader):
        iterator = vars(loader)[name]
        if hasattr(iterator, "_shutdown_workers") and all(iterator is not old for old in before):
            iterator._shutdown_workers()


def _integers(value: Any) -> np.ndarray | None:
    if is_tensor(value) and value.is_cpu and not value.is_floating_point():
        with suppress(TypeError, RuntimeError):  # not every layout has a NumPy view
            value = value.numpy()
    plain = type(value) is np.ndarray and value.dtype.kind in "iub" and value.flags.writeable
    return value if plain and value.ndim <= 1 and not isinstance(value.base, np.memmap) else None


def _rewrite(numbers: np.ndarray, before: np.ndarray) -> None:
    if numbers.shape == before.shape and not np.array_equal(numbers, before):
        numbers[...] = before


def _refill(container: Any, before: Any) -> None:
    same = len(container) == len(before) and all(map(is_, container, before))
    if not same or (
        isinstance(before, dict) and not all(map(is_, container.values(), before.values()))
    ):
        container.clear()
        if isinstance(container, dict):
            for key, value in before.items():
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)


def _quietly(call: Callable[[], object]) -> None:
    with suppress(OSError, ValueError):
        call()
