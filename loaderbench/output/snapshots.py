"""A snapshot is a value as it was at one moment, in plain types that any process can load.

It is a pickle, since that walks large containers quickly and follows cycles. Two values with the
same snapshot are the same. `mismatches.py` says whether two that differ do so in a way that counts.

A snapshot is normally *passive*: it reads what objects hold, and runs none of the library's code.
So it changes no cache, consumes no iterator and computes nothing that is lazy. One that *asks*
leaves private state out, and has each object's `repr`, items and properties in its place.
"""

import hashlib
import io
import os
import pickle
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from loaderbench.batches import is_tensor
from loaderbench.output import views
from loaderbench.output.differences import label_of, labelled
from loaderbench.output.values import array_of_tensor, with_rounded_decimals

# The cost of a snapshot is counted in bytes of pickle, each of which takes some 10 ns.
OBJECT_COST = 300  # for an object, which Python code has to take apart
ARRAY_BYTES_A_UNIT = 16  # as a checksum of an array's memory is that much quicker
MOST_COST = 150_000_000  # of one snapshot. That is some seconds, or an array of 2.4 GB
MOST_COPIED = 400_000_000  # bytes of arrays in a snapshot that is kept, as it is copied thrice
MOST_ITEMS = 200_000  # that are asked of one object, so that an endless one ends

BLANK = "~"  # of which a folder's name is made in a snapshot

_BY_NAME = type, types.ModuleType, types.BuiltinFunctionType, types.CodeType
_BY_TYPE = types.FrameType, types.TracebackType, io.IOBase
_PENDING = types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType, views.Lazy
_SCALARS = str, bytes, int, float, complex


class Shown(dict[Any, Any]):
    """Stands for an object in a snapshot. It has the object's items, and its attributes too."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Snapshot(NamedTuple):
    """The bytes of a snapshot, or a hash of them, and what taking it showed."""

    content: bytes  # empty if the value could not be read
    cost: int
    is_pending: bool = False  # part of the value has yet to be computed


class _TooLarge(Exception):
    pass


def restored_array(description: Any, shape: tuple[int, ...], label: Any, content: bytes) -> Any:
    """Make an array from the parts that a snapshot holds. Every release of NumPy reads these."""
    array = np.ndarray(shape, np.lib.format.descr_to_dtype(description), content)
    return labelled(array, *label) if label else array[()]  # a scalar may be a mapping's key


class Camera(pickle.Pickler):
    """Takes snapshots.

    `is_the_librarys` says of a class whether its code must not be run. With `hashes`, a snapshot is
    only a hash, and takes no memory. The names of `folders` differ between runs, and are blanked.
    """

    def __init__(
        self,
        is_the_librarys: Callable[[type], bool],
        folders: Collection[str] = (),
        hashes: bool = False,
        asks: bool = False,
    ) -> None:
        self._sink = _Sink(folders, hashes)
        super().__init__(self._sink, protocol=4)
        self._is_the_librarys, self._hashes, self._asks = is_the_librarys, hashes, asks
        self._is_pending = False

    def take(self, value: object) -> Snapshot:
        """Return a snapshot of a value. Its content is empty if it is too large or too deep."""
        self._sink.restart()
        self._is_pending = False
        try:
            self.dump(value)
        except Exception:
            return Snapshot(b"", self._sink.cost)
        finally:
            self.memo = {}  # which would keep every object alive
        return Snapshot(self._sink.content(), self._sink.cost, self._is_pending)

    def reducer_override(self, value: Any) -> Any:
        """Tell pickle what to store for a value that is not of one of Python's plain types."""
        if any(value is known for known in _STORED_BY_NAME):
            return NotImplemented
        self._sink.spend(OBJECT_COST)
        is_an_answer = type(value) is _Answer
        value = value.value if is_an_answer else value
        kind = type(value)
        self._is_pending |= issubclass(kind, _PENDING)
        if (parts := views.parts_of(value)) is not None:
            return _shown(parts, {})
        if (plain := self._of_a_known_kind(value, kind)) is not None:
            return plain
        return self._asked(value, not is_an_answer) if self._asks else self._held(value, kind)

    def _of_a_known_kind(self, value: Any, kind: Any) -> Any:
        """Reduce an array, a number, a function or the like. Any other object gives None."""
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if issubclass(kind, np.generic):
            return _as(str(value)) if issubclass(kind, str) else self._array(np.asarray(value))
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())) and is_tensor(value):
            return self._array(array_of_tensor(value))
        if kind is complex:
            return complex, (value.real, value.imag)
        if kind is memoryview:
            return bytes, (bytes(value),)
        if issubclass(kind, Enum):
            return _shown({}, {"name": value._name_, "value": value._value_})
        if issubclass(kind, BaseException):  # which may be reworded
            return _as(f"an error of the class {kind.__name__}")
        if issubclass(kind, _BY_NAME):
            return _as(f"the {_sort_of(value)} {getattr(value, '__name__', '').rpartition('.')[2]}")
        if issubclass(kind, _BY_TYPE) and not self._is_the_librarys(kind):
            return _as("a file" if issubclass(kind, io.IOBase) else kind.__name__)
        if kind is types.FunctionType:
            return _shown({}, {} if self._asks else {"_closure": _closure_of(value)})
        if kind is partial:
            held = {"_closure": [value.func, value.args, value.keywords]}
            return _shown({}, {} if self._asks else held)
        if kind is types.MethodType:
            return _shown({}, {} if self._asks else {"_self": value.__self__})
        return None

    def _array(self, array: np.ndarray) -> Any:
        """Reduce an array to its type, its shape and its values, whatever their order in memory."""
        if isinstance(array, np.memmap) and array.nbytes > MOST_COST:  # as yet only on the disk
            return _shown({"shape": array.shape, "values": views.Lazy(array.filename)}, {})
        array = np.ndarray.view(array, np.ndarray)
        if array.dtype.hasobject:
            return _shown({"shape": array.shape, "values": array.ravel().tolist()}, {})
        self._sink.spend(array.nbytes // ARRAY_BYTES_A_UNIT)
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        content = zlib.crc32(flat.data) if self._hashes else self._sink.copy_of(flat)
        description = array.dtype.descr if array.dtype.names else array.dtype.str
        return restored_array, (description, array.shape, label_of(array), content)

    def _held(self, value: Any, kind: type) -> Any:
        """Reduce an object to what it holds, without running any of the library's code."""
        attributes = _attributes_of(value)
        items = _items_of_a_builtin(value)
        if items is not None or self._is_the_librarys(kind):
            if items is None and _is_compiled(kind):  # its state cannot be seen from here
                attributes["_compiled"] = _state_by_pickle(value)
            return _shown(items or {}, attributes | {"_class": kind.__name__})
        if kind.__hash__ is not None and kind.__eq__ is not object.__eq__:
            with suppress(Exception):  # such as a date, a path or a fraction
                public = {name: one for name, one in attributes.items() if _is_public(name)}
                return _shown({"repr": _repr_of(value)}, public)
        state = None if issubclass(kind, Iterator) else _state_by_pickle(value)
        public = {name: one for name, one in attributes.items() if _is_public(name)}
        return _shown({}, public | {"_class": kind.__name__, "_state": state})

    def _asked(self, value: Any, with_properties: bool) -> Any:
        """Reduce an object to what it shows when it is asked.

        What a property gives is not asked for its properties in turn, as that need never end.
        """
        kind = type(value)
        attributes = {name: one for name, one in _attributes_of(value).items() if _is_public(name)}
        if with_properties and self._is_the_librarys(kind):
            for name in _properties_of(kind):  # type: ignore[arg-type]
                attributes[name] = self._wrapped(_answer(partial(getattr, value, name)))
        items = _items_of_a_builtin(value)
        if items is None:
            items = _answer(partial(_items_shown_by, value))
            items = items if isinstance(items, dict) else {"items": items}
        if not with_properties:
            items = {key: self._wrapped(one) for key, one in items.items()}
            attributes = {name: self._wrapped(one) for name, one in attributes.items()}
        self._sink.spend(OBJECT_COST * len(attributes))
        return _shown(items, attributes)

    def _wrapped(self, value: Any) -> Any:
        """Mark the library's objects in a value as ones whose properties are not asked for."""
        if type(value) in (list, tuple):
            return [self._wrapped(one) for one in value]
        if not self._is_the_librarys(type(value)) or isinstance(value, (Enum, *_BY_NAME)):
            return value
        return _Answer.of(value, self._sink.answers)


class _Answer:
    """An object that a property gave. There is one for each object, so that cycles still close."""

    value: Any

    @classmethod
    def of(cls, value: Any, known: dict[int, "_Answer"]) -> "_Answer":
        answer = known.setdefault(id(value), cls())
        answer.value = value
        return answer


class _Sink:
    """The file to which a snapshot is pickled. It keeps the bytes, or only a hash of them."""

    def __init__(self, folders: Collection[str], hashes: bool) -> None:
        self._folders = sorted(map(os.fsencode, folders), key=len, reverse=True)
        self._hashes = hashes
        self.restart()

    def restart(self) -> None:
        self.cost, self._kept, self._hash = 0, list[bytes](), hashlib.sha1()
        self._copied = 0  # bytes of arrays
        self.answers: dict[int, _Answer] = {}

    def spend(self, cost: int) -> None:
        self.cost += cost
        if self.cost > MOST_COST:
            raise _TooLarge

    def copy_of(self, array: np.ndarray) -> bytes:
        """Return an array's bytes. Writing them adds no cost, since the array was paid for."""
        self._copied += array.nbytes
        if self._copied > MOST_COPIED:
            raise _TooLarge
        self.cost -= array.nbytes
        return array.tobytes()

    def write(self, data: Any) -> None:
        data = bytes(data)
        self.spend(len(data))
        for folder in self._folders:  # pickle has written each text's length, which must stay
            data = data.replace(folder, b"/" + BLANK.encode() * (len(folder) - 1))
        if self._hashes:
            self._hash.update(data)
        else:
            self._kept.append(data)

    def content(self) -> bytes:
        content = self._hash.digest() if self._hashes else b"".join(self._kept)
        self._kept, self.answers = [], {}
        return content


# What a snapshot calls as it is loaded. pickle itself stores a bytearray as such a call.
_STORED_BY_NAME = Shown, restored_array, str, bytes, bytearray, complex


def _shown(items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """Return what has pickle store a `Shown` with these items and attributes."""
    return Shown, (), attributes or None, None, iter(items.items())


def _as(text: str) -> Any:
    return str, (text,)


def _sort_of(named: object) -> str:
    if isinstance(named, type):
        return "class"
    return "module" if isinstance(named, types.ModuleType) else "function"


def _is_public(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("_")


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the values that a function has taken with it from the call that made it."""
    held = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            held[str(number)] = cell.cell_contents
    return held


def _attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object holds in its `__dict__` and its slots, past any `__getattr__`."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _slots_of(type(value)):  # type: ignore[arg-type]
        with suppress(AttributeError):  # it is empty
            found[name] = slot.__get__(value)
    return {name: one for name, one in found.items() if type(name) is str}


@cache
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (item for one in kind.__mro__ for item in vars(one).items())
    return [
        (name, one)
        for name, one in members
        if type(one) is types.MemberDescriptorType and not name.endswith("__")
    ]


@cache
def _properties_of(kind: type) -> list[str]:
    """Name a class's public properties, and its other descriptors that are not methods."""
    members = {name: one for base in reversed(kind.__mro__) for name, one in vars(base).items()}
    return [
        name
        for name, one in members.items()
        if _is_public(name) and (isinstance(one, cached_property) or hasattr(type(one), "__set__"))
    ]


@cache
def _is_compiled(kind: type) -> bool:
    """Tell whether a class, or one that it derives from, keeps its state in compiled code."""
    makers = (vars(one).get("__new__") for one in kind.__mro__[:-1])
    return any(type(maker) is types.BuiltinFunctionType for maker in makers)


def _items_of_a_builtin(value: Any) -> dict[Any, Any] | None:
    """Return the content of an object whose class derives from a plain one, or else None."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.copy(value)
    if kind is types.MappingProxyType:
        return dict(value)
    for sequence in list, tuple, deque:
        if issubclass(kind, sequence):
            items = dict(enumerate(sequence.__iter__(value)))
            fields = vars(kind).get("_fields") or getattr(kind.__base__, "_fields", None)
            return items | {"fields": list(fields)} if fields else items
    if issubclass(kind, set | frozenset):
        return {"items": set(value)}
    if issubclass(kind, _SCALARS):
        plain: Any = next(one for one in _SCALARS if issubclass(kind, one))
        return {"value": plain.__getnewargs__(value)}
    return None


def _state_by_pickle(value: Any) -> Any:
    """Ask an object's class for its state, as pickle does. One that cannot tell gives None."""
    with suppress(Exception):
        kind: Any = type(value)
        reduced = kind.__reduce_ex__(value, 4)
        if isinstance(reduced, str):
            return reduced
        return [list(one) if isinstance(one, Iterator) else one for one in reduced[1:]]
    return None


def _repr_of(value: Any) -> str:
    return with_rounded_decimals(repr(value))


def _items_shown_by(value: Any) -> dict[Any, Any]:
    """Return an object's items if it is a mapping, and else its array, or its text and items."""
    kind: Any = type(value)
    if isinstance(value, Mapping):
        return dict(islice(value.items(), MOST_ITEMS))
    if hasattr(kind, "__array_interface__") or hasattr(kind, "__array__"):
        return {"values": np.asarray(value)}
    shown: dict[Any, Any] = {}
    if kind.__repr__ is not object.__repr__:
        shown["repr"] = _answer(partial(_repr_of, value))
    elif kind.__str__ is not object.__str__:
        shown["str"] = _answer(lambda: with_rounded_decimals(str(value)))
    if hasattr(kind, "__len__") and hasattr(kind, "__iter__") and not isinstance(value, Iterator):
        shown["items"] = _answer(lambda: list(islice(value, MOST_ITEMS)))
    return shown


def _answer(question: Callable[[], Any]) -> Any:
    """Return what a function gives, or else the error that it raises."""
    try:
        return question()
    except MemoryError:
        raise
    except Exception as error:
        return error
