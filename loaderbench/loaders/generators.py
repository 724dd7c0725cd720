"""This finds the random generators of Python, NumPy and torch, and keeps their states."""

import ctypes
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

_KINDS = random.Random, np.random.RandomState, np.random.Generator
_DEEPEST = 6  # levels that are searched: enough for a transform in a list, in wrapped datasets
_MOST_PARTS = 100  # members of a container that is searched. A larger one holds data


class Generators:
    """The global random generators, and those that some objects hold."""

    def __init__(self, *owners: Any) -> None:
        self.each: list[Any] = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
        if torch := sys.modules.get("torch"):
            self.each.append(torch.default_generator)
        seen = set(map(id, self.each))
        for _ in range(_DEEPEST):
            new = {id(owner): owner for owner in owners if id(owner) not in seen}
            seen |= new.keys()
            self.each += filter(is_generator, new.values())
            owners = tuple(part for owner in new.values() for part in _parts(owner))

    def get(self) -> list[Any]:
        """Return the state of each generator."""
        return list(map(state_of, self.each))

    def set(self, states: Sequence[Any]) -> None:
        """Give each generator its state from an earlier `get`."""
        for generator, state in zip(self.each, states, strict=True):
            set_state(generator, state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Restore the generators' states at the end of the `with` block."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


def seed(generator: Any, value: int) -> None:
    """Seed a generator of Python, NumPy or torch in place."""
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(value).state)
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(value)


def seed_globally(seed: int) -> None:
    """Seed the global generators of Python, NumPy and, if it is imported, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def is_generator(value: Any) -> bool:
    """Whether it is a random generator whose state can be saved."""
    kinds = *_KINDS, getattr(sys.modules.get("torch"), "Generator", ())
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state that `state_of` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


def state_of(generator: Any) -> Any:
    """Return the state of a generator of Python, NumPy or torch."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def differ(one: Any, other: Any) -> bool:
    """Whether two results of `state_of` differ."""
    if isinstance(one, dict):
        return any(differ(one[key], other[key]) for key in one)
    return one != other if isinstance(one, tuple | str) else not np.array_equal(one, other)


def _parts(owner: Any) -> Sequence[Any]:
    """List an object's attributes and a container's members, unless there are too many."""
    if isinstance(owner, type | ModuleType):
        return ()
    attributes = getattr(owner, "__dict__", ())
    members = owner if isinstance(owner, list | tuple | dict) else ()
    parts: list[Any] = []
    for group in attributes, members:
        if len(group) <= _MOST_PARTS:
            parts += group.values() if isinstance(group, dict) else group
    return parts


def global_states() -> tuple[object, ...]:
    """Return a value that changes with every draw from a global generator, and with a new seed.

    Python and NumPy keep their states inside the generator objects, whose bytes are read here.
    That is several times as quick as `state_of`, so it can be done around every call.
    """
    python, numpy = random.random.__self__, np.random.mtrand._rand  # type: ignore[attr-defined]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return (
        _fields_of(python),
        python.gauss_next,
        _fields_of(numpy),
        _fields_of(numpy._bit_generator),
        torch and torch.get_state().numpy().tobytes(),
    )


def _fields_of(value: Any) -> bytes:
    """Return the bytes of a compiled object, without the header that counts its references."""
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)
