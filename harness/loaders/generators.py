"""Random generators of Python, NumPy and torch: finding them, and keeping their state."""

import random
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import numpy as np

_PYTHON_SEEDING = random.Random.seed.__code__, random.Random.setstate.__code__
_KINDS = random.Random, np.random.RandomState, np.random.Generator


class Generators:
    """The global random generators, and those that some objects hold."""

    def __init__(self, *owners: Any) -> None:
        self.each: list[Any] = [random.random.__self__, np.random.mtrand._rand]  # type: ignore[attr-defined]
        if torch := sys.modules.get("torch"):
            self.each.append(torch.default_generator)
        self.were_seeded, seen = False, set(map(id, self.each))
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

    def seed(self, seed: int) -> None:
        for generator in self.each:
            if isinstance(generator, np.random.Generator):
                set_state(generator, type(generator.bit_generator)(seed).state)
            else:
                (getattr(generator, "manual_seed", None) or generator.seed)(seed)

    @contextmanager
    def borrowed(self, states: list[Any] | None = None) -> Iterator[None]:
        """Put them back afterwards. `states` are used meanwhile, and brought up to date."""
        before = self.get()
        if states:
            self.set(states)
        try:
            yield
        finally:
            if states:
                states[:] = self.get()
            self.set(before)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note whether this thread seeds or restores one."""
        thread = threading.get_ident()

        def profile(frame: FrameType, event: str, called: Any) -> None:
            if event == "call" and frame.f_code in _PYTHON_SEEDING:
                self.were_seeded |= any(frame.f_locals["self"] is each for each in self.each)
            elif event == "c_call" and called.__name__ in ("manual_seed", "seed", "set_state"):
                self.were_seeded |= any(called.__self__ is each for each in self.each)

        def noted(original: Any, *args: Any, **kwargs: Any) -> Any:
            self.were_seeded |= threading.get_ident() == thread
            return original(*args, **kwargs)

        # No hook sees NumPy's compiled functions.
        with ExitStack() as undo:
            for name in "seed", "set_state":
                original = getattr(np.random, name)
                setattr(np.random, name, partial(noted, original))
                undo.callback(setattr, np.random, name, original)
            with hooks(profile, sys.gettrace()):
                yield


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


@contextmanager
def hooks(profile: Any, trace: Any) -> Iterator[None]:
    profiler, tracer = sys.getprofile(), sys.gettrace()
    sys.setprofile(profile)
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)
        getattr(profiler, "enable", partial(sys.setprofile, profiler))()  # cProfile is no function
