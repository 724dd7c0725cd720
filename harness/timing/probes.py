"""Timers that are put around the known parts of a dataset and of a step, and taken off again."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

from harness import library
from harness.loaders.introspection import datasets_in
from harness.stages import stage
from harness.timing.timer import finish_cuda

_TRANSFORMS = "transform", "transforms", "target_transform"


class _Probe:
    """Stands in for a callable, and passes for it in isinstance, attributes and pickles."""

    _inner: Any
    _stage: stage

    def __init__(self, name: str, inner: Callable[..., Any]) -> None:
        vars(self).update(_stage=stage(name), _inner=inner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._stage:
            return self._inner(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return _same, (self._inner,)

    __class__ = property(lambda self: type(self._inner))


class _SequenceProbe(_Probe):
    """For a transform such as nn.Sequential, which a dataset may also index or loop over."""

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)


def _same(value: Any) -> Any:
    return value


def attach(dataset: Any, undo: ExitStack) -> None:
    """Time the reading, decoding and transforms of `dataset` and of the datasets that it wraps."""
    for part in datasets_in(dataset):
        for name in _TRANSFORMS:
            held = vars(part).get(name)
            if isinstance(held, dict | list):
                for key in list(held) if isinstance(held, dict) else range(len(held)):
                    _swap(held, key, "transform", undo)
            else:
                _swap_attribute(part, name, "transform", undo)
        if "samples" in vars(part):  # a folder of files, whose `loader` opens and decodes one
            _swap_attribute(part, "loader", "decode", undo)
        for device, method, name in library.device_methods(part):
            _swap_attribute(device, method, name, undo)


def _swap_attribute(owner: Any, attribute: str, name: str, undo: ExitStack) -> None:
    own = getattr(owner, "__dict__", {})
    if attribute in own:
        _swap(own, attribute, name, undo)
    elif callable(getattr(type(owner), attribute, None)):  # a method: shadow it on the instance
        own[attribute] = _Probe(name, getattr(owner, attribute))
        undo.callback(own.pop, attribute, None)


def _swap(holder: Any, key: Any, name: str, undo: ExitStack) -> None:
    original = holder[key]
    if not callable(original) or issubclass(type(original), _Probe):
        return
    kind = _SequenceProbe if hasattr(type(original), "__len__") else _Probe
    probe = holder[key] = kind(name, original)

    @undo.callback
    def restore() -> None:
        if holder[key] is probe:  # the dataset may have put another there since
            holder[key] = original


def timed_step(step: Callable[[Any], object], undo: ExitStack) -> Callable[[Any], None]:
    """The step under its timers, with the forward and backward passes of torch apart."""
    # The step's thread, while it is in the step and in neither pass. Modules that run inside
    # another, or as a dataset's transform, are thus left alone.
    watched: list[int] = []

    def watch(owner: Any, attribute: str, name: str) -> None:
        original = getattr(owner, attribute)
        compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)

        @wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not watched or watched[0] != threading.get_ident():
                return original(*args, **kwargs)
            thread = watched.pop()
            try:
                finish_cuda()
                with stage(name):
                    result = original(*args, **kwargs)
                    finish_cuda()
                return result
            finally:
                watched.append(thread)

        setattr(owner, attribute, timed)
        undo.callback(setattr, owner, attribute, original)

    if torch := sys.modules.get("torch"):
        # Global module hooks would put every inner module on torch's slow path.
        watch(torch.nn.Module, "__call__", "forward")
        watch(torch.autograd, "backward", "backward")

    def run(batch: Any) -> None:
        watched.append(threading.get_ident())
        try:
            with stage("step"):
                step(batch)
                finish_cuda()
        finally:
            watched.clear()

    return run
