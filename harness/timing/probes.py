"""Timers around the parts of a dataset that are known by name, and taken off again afterwards."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from harness import library
from harness.stages import stage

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
    for part in _datasets(dataset, set()):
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


def _datasets(dataset: Any, seen: set[int]) -> Iterator[Any]:
    if id(dataset) not in seen and isinstance(getattr(dataset, "__dict__", None), dict):
        seen.add(id(dataset))
        yield dataset
        several = vars(dataset).get("datasets")
        for inner in [vars(dataset).get("dataset"), *(several if type(several) is list else ())]:
            yield from _datasets(inner, seen)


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
