"""A copy of a loader that reports its stages, so that the original keeps its workers and place."""

import copy
import random
import sys
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from harness.timing import probes
from harness.timing.members import LONGEST, is_loader, members


def rebuild(loader: Any, undo: ExitStack) -> tuple[Any, bool]:
    """What to measure, and whether the original's workers were running. `undo` ends it all."""
    inside = list(members(loader))
    for member in inside:
        if not (_is_torch(member) and member.num_workers):  # workers attach their own
            probes.attach(member.dataset, undo)
    if not inside:
        probes.attach(loader, undo)  # it may be a dataset itself
    if not any(map(_is_torch, inside)):
        return loader, False

    from harness.timing.workers import instrument

    copies: dict[int, Any] = {}
    twin = _copy(loader, copies)
    twins = [copies[id(m)] for m in inside if _is_torch(m) and id(m) in copies]
    running = [instrument(member, undo) for member in twins]
    return twin, any(running)


def _is_torch(loader: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(loader, data.DataLoader)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Loaders, samplers and their bookkeeping are copied. Datasets and the rest are shared."""
    if id(value) in copies:
        return copies[id(value)]
    generators = random.Random, np.random.RandomState, np.random.Generator
    if isinstance(value, (*generators, sys.modules["torch"].Generator)):
        with suppress(TypeError, NotImplementedError):  # old torch cannot copy a generator
            return copies.setdefault(id(value), copy.deepcopy(value))
    elif type(value) is tuple and len(value) <= LONGEST:
        return tuple(_copy(item, copies) for item in value)
    elif isinstance(value, dict | list | set):
        twin = copies[id(value)] = copy.copy(value)
        if not isinstance(twin, set) and len(twin) <= LONGEST:
            for key in list(twin) if isinstance(twin, dict) else range(len(twin)):
                twin[key] = _copy(twin[key], copies)
        return twin
    elif is_loader(value) and _can_copy(type(value)):
        twin = copies[id(value)] = object.__new__(type(value))
        for name, held in vars(value).items():
            shared = name in ("dataset", "data_source")
            vars(twin)[name] = held if shared else _copy(held, copies)
        return twin
    return value


def _can_copy(kind: type) -> bool:
    """Not if the copy would miss state, or its finalizer would close what the two share."""
    slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and not slots and not hasattr(kind, "__del__")
