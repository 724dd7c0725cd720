"""Each dataset and cached function has a name that all processes of a job agree on.

An object gets a random name when it is made, so that no other ever has it: neither a copy, nor a
later object at the same address. Workers inherit the name by a fork, or get it with the pickle.

Ranks each make their own objects. Those count as one if they were made in the same order and hold
the same contents.
"""

import gc
import hashlib
import multiprocessing
import os
import pickle
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from itertools import count
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from loaderbench.loaders.cache import store
from loaderbench.loaders.cache.copies import LayoutPickler

_MOST_HASHED = 500_000_000  # bytes of an object that ranks compare, which take about a second


@dataclass
class _Identity:
    place: str  # what the object is, and how many such the process had made before it
    name: bytes
    rank: int | None = None  # for which `name` was agreed on


_identities: dict[int, _Identity] = {}  # by the id of the object
_made: dict[str, "count[int]"] = defaultdict(count)


def hashed(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=store.KEY_BYTES).digest()


def identify(value: Any, kind: str, is_imported: bool = False) -> str:
    """Give a new object its name. Return its place, which is the same in every process.

    An object that `is_imported` is made again by each spawned worker, and must get the same name
    there. It takes it from the key that multiprocessing gives to all processes of one program.
    """
    place = f"{kind.replace('__mp_main__', '__main__')} {next(_made[kind])}"
    program = bytes(multiprocessing.current_process().authkey)
    name = hashed(program + place.encode() if is_imported else os.urandom(store.KEY_BYTES))
    _identities[id(value)] = _Identity(place, name)
    with suppress(TypeError):  # its class has __slots__, and the next at its address replaces it
        weakref.finalize(value, _identities.pop, id(value), None).atexit = False
    ForkingPickler.register(type(value), _with_identity)
    return place


def name_of(value: Any) -> bytes | None:
    """Return an object's name, or None if it was never given one."""
    identity = _identities.get(id(value))
    return identity.name if identity else None


def is_renamed_for_ranks(value: Any) -> bool:
    """In a rank, give an object the name of its likes in other ranks. Say whether that is new."""
    identity, rank = _identities[id(value)], _rank()
    if rank is None or rank == identity.rank:
        return False
    # The first worker to ask speaks for the whole rank, as later ones may have opened files.
    key, shared = hashed(b"%d %s" % (rank, identity.name)), store.of_the_job()
    found = shared.get(key)
    name = found[0] if found else shared.agreed(key, _by_contents(value, identity.place) or key)
    identity.name, identity.rank = name, rank
    return True


def _rank() -> int | None:
    """Return this process's rank, or that of the process whose fork it is, or else None."""
    if (given := os.environ.get("LOCAL_RANK", "")).isdecimal():
        return int(given)
    group: Any = sys.modules.get("torch.distributed")
    return group.get_rank() if group and group.is_available() and group.is_initialized() else None


def _by_contents(value: Any, place: str) -> bytes | None:
    """Name an object by all that it holds. Return None if that cannot be read, or is too much."""
    hashing = _Hashing()
    try:
        _ContentsPickler(hashing).dump((place, value))
    except Exception:
        return None
    return hashed(hashing.state.digest())


class _Hashing:
    """A stream that only hashes what is written to it."""

    def __init__(self) -> None:
        self.state, self._size = hashlib.sha256(), 0

    def write(self, content: Any) -> None:
        self._size += memoryview(content).nbytes
        if self._size > _MOST_HASHED:
            raise OverflowError
        self.state.update(content)


class _ContentsPickler(LayoutPickler):
    """Writes a pickle that is only hashed. So it can take lambdas, with what they enclose."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType:
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            held = enclosed, value.__defaults__, value.__kwdefaults__
            return str, (value.__qualname__,), held
        if hasattr(type(value), "__array__") and getattr(value, "nbytes", 0) > _MOST_HASHED:
            raise OverflowError  # before it is copied into order
        return super().reducer_override(value)


def _with_identity(value: Any) -> Any:
    """Pickle an object for another process of multiprocessing's, where it keeps its name."""
    reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if name_of(value) is None:
        return reduced
    is_renamed_for_ranks(value)  # a spawned worker cannot tell that it is a rank's
    if isinstance(reduced, str):  # the name by which it is imported
        reduced = _imported, (value.__module__, reduced)
    return _arrived, (_identities[id(value)], *reduced[:2]), *reduced[2:]


def _imported(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module) or __import__(module, fromlist=["_"])
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _arrived(identity: _Identity, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    value = make(*arguments)
    _identities[id(value)] = identity
    return value


def identify_instances(kind: Any, existing: bool = False) -> None:
    """Give a name to each instance that is made of a class from now on, and to the `existing`."""
    if not isinstance(vars(kind).get("__new__"), _IdentifyingNew):
        kind.__new__ = _IdentifyingNew(vars(kind).get("__new__"))
    for value in gc.get_objects() if existing else ():
        if kind in type(value).__mro__ and id(value) not in _identities:
            identify(value, type(value).__qualname__)


class _IdentifyingNew:
    """Stands in for a class's `__new__`, which `copy` and `pickle` call too."""

    def __init__(self, replaced: Any) -> None:
        self._replaced = replaced

    def __get__(self, _: object, asked: Any) -> Callable[..., Any]:
        holder = next(base for base in asked.__mro__ if vars(base).get("__new__") is self)

        @wraps(asked.__init__)  # so that `inspect.signature` still shows the class's arguments
        def new(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            make: Any = self._replaced or super(holder, kind).__new__
            value = make(kind) if make is object.__new__ else make(kind, *args, **kwargs)
            identify(value, kind.__qualname__)
            return value

        return new
