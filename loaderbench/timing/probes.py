"""Timers that are put around the known parts of a dataset, and taken off again."""

from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any

from loaderbench.loaders.introspection import datasets_in
from loaderbench.loaders.multisession import device_methods
from loaderbench.stages import stage

MEMBER = "· "  # begins the name of a stage that is one member of a Compose
_TRANSFORMS = "transform", "transforms", "target_transform"
_ABSENT = object()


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
        return getitem, ((self._inner,), 0)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._inner == other)

    def __hash__(self) -> int:
        return hash(self._inner)

    __class__ = property(lambda self: type(self._inner))


class _SequenceProbe(_Probe):
    """Stands in for a transform such as nn.Sequential, which may be indexed too."""

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)


class Probes:
    """Times the reading, decoding and transforms of a dataset and of the datasets that it wraps.

    They are in place only within `with`, so between batches the dataset is as its owner left it.
    """

    def __init__(self, dataset: Any) -> None:
        self._swaps: list[tuple[Any, Any, Any, _Probe]] = []  # holder, key, original, probe
        self._depth = 0
        for part in datasets_in(dataset):
            for name in _TRANSFORMS:
                held = vars(part).get(name)
                if isinstance(held, dict | list):
                    for key in list(held) if isinstance(held, dict) else range(len(held)):
                        self._add(held, key, "transform")
                else:
                    self.add(part, name, "transform")
            if "samples" in vars(part):  # a folder of files, whose `loader` opens and decodes one
                self.add(part, "loader", "decode")
            for device, method, name in device_methods(part):
                self.add(device, method, name)

    def add(self, owner: Any, attribute: str, name: str) -> None:
        """Time an object's callable attribute or method as the stage `name`, if it has it."""
        own = getattr(owner, "__dict__", {})
        if attribute in own:
            self._add(own, attribute, name)
        elif callable(getattr(type(owner), attribute, None)):  # a method: shadow it on the instance
            self._swaps.append((own, attribute, _ABSENT, _Probe(name, getattr(owner, attribute))))

    def _add(self, holder: Any, key: Any, name: str) -> None:
        """Time the callable `holder[key]`, and each of its members if it is a Compose."""
        original = holder[key]
        if not callable(original) or issubclass(type(original), _Probe):
            return
        kind = _SequenceProbe if hasattr(type(original), "__len__") else _Probe
        self._swaps.append((holder, key, original, kind(name, original)))
        members = getattr(original, "__dict__", {}).get("transforms")
        if name == "transform" and isinstance(members, list):
            for number, member in enumerate(members):
                called = getattr(member, "__name__", type(member).__name__)
                self._add(members, number, f"{MEMBER}{number + 1} {called}")

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            for holder, key, original, probe in self._swaps:
                _exchange(holder, key, original, probe)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            for holder, key, original, probe in self._swaps:
                _exchange(holder, key, probe, original)


def _exchange(holder: Any, key: Any, old: Any, new: Any) -> None:
    """Replace `old` by `new` in `holder[key]`, unless the dataset has put something else there."""
    try:
        present = holder[key]
    except LookupError:
        present = _ABSENT
    if present is old:
        if new is _ABSENT:
            del holder[key]
        else:
            holder[key] = new
