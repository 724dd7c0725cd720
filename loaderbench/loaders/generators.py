"""Random generators of Python, NumPy and torch: finding them, and keeping their state."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

_KINDS = random.Random, np.random.RandomState, np.random.Generator


class Generators:
    """The global random generators, and those that some objects hold."""

    def __init__(self, *owners: Any) -> None:
        self.each: list[Any] = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
        if torch := sys.modules.get("torch"):
            self.each.append(torch.default_generator)
        seen = set(map(id, self.each))
        for _ in range(6):  # levels of datasets and transforms
            new = {id(owner): owner for owner in owners if id(owner) not in seen}
            seen |= new.keys()
            self.each += filter(is_generator, new.values())
            owners = tuple(part for owner in new.values() for part in _parts(owner))

    def get(self) -> list[Any]:
        return list(map(state_of, self.each))

    def set(self, states: Sequence[Any]) -> None:
        for generator, state in zip(self.each, states, strict=True):
            set_state(generator, state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put them back afterwards."""
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(value).state)
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(value)


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def is_generator(value: Any) -> bool:
    kinds = *_KINDS, getattr(sys.modules.get("torch"), "Generator", ())
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def differ(one: Any, other: Any) -> bool:
    """Of two states of a generator."""
    if isinstance(one, dict):
        return any(differ(one[key], other[key]) for key in one)
    return one != other if isinstance(one, tuple | str) else not np.array_equal(one, other)


def _parts(owner: Any) -> Sequence[Any]:
    if isinstance(owner, type | ModuleType):
        return ()
    groups = getattr(owner, "__dict__", ()), owner if isinstance(owner, list | tuple | dict) else ()
    few = (held.values() if isinstance(held, dict) else held for held in groups if len(held) <= 100)
    return [part for held in few for part in held]
