"""Watching the calls that make a few items, to learn which of them could be cached.

Nothing is called again, and no result is touched, so the training stays as it is.
"""

import inspect
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from loaderbench import clock
from loaderbench.batches import is_tensor, leaves
from loaderbench.loaders.cache.functions import CachedFunction
from loaderbench.loaders.cache.items import holds_a_generator
from loaderbench.loaders.cache.keys import can_be_key
from loaderbench.loaders.generators import Generators, differ, global_states, is_generator, state_of
from loaderbench.loaders.introspection import datasets_in, is_users
from loaderbench.timing import guard
from loaderbench.timing.probes import MEMBER, _Probe

Function = tuple[str, str]  # a file, and a qualified name

_MOST_ITEMS = 3  # that are watched, since Python runs at half its speed meanwhile
_LONGEST_WATCH = 0.02  # seconds, after which no further item is begun
_MOST_CALLS = 8  # of one function that are looked at. Later ones are only counted
_MOST_LEAVES = 1000  # of a result. One with more is an index of the data, and slow to walk
_PASS_ON = "torch.", "loaderbench."  # the modules whose datasets do no work of their own
_NUMBER_BYTES = 8  # that a number is taken to need in the cache


class SeenFunction(NamedTuple):
    """What the calls of one function showed, while a few items were made."""

    function: Function
    name: str  # by which it would be cached: its own, or for a `__getitem__` the dataset's class
    is_fixed: bool  # in all calls, it drew no random number, and had arguments that can be a key
    calls: float  # for an item
    size: float  # bytes of a result
    is_item: bool = False  # it is a dataset's `__getitem__`
    first_random: str = ""  # the member of its Compose before which an item would be kept


@dataclass
class _OpenCall:
    """A call that has not returned yet. Draws are counted from the start of the watch."""

    draws: int
    has_key: bool
    dataset: Any = None  # whose `__getitem__` it is
    # Of the members of that dataset's Compose:
    member_draws: int = 0
    first_random: str = ""
    size_before: int | None = None  # bytes that the first random one was given
    last_result: Any = None


@dataclass
class _CallTotals:
    name: str
    is_item: bool
    is_fixed: bool = True
    first_random: str = ""
    sizes: list[int] = field(default_factory=list)


class CallWatch:
    """Within `with`, follows this thread's calls for the first few items of a dataset."""

    def __init__(self, dataset: Any, facts: list[Any]) -> None:
        """A SeenFunction for each function is added to `facts` at the end."""
        self._facts, self._seen = facts, dict[Function, _CallTotals]()
        parts = [
            one for one in datasets_in(dataset) if not type(one).__module__.startswith(_PASS_ON)
        ]
        self._datasets = set(map(id, parts))
        modules = [sys.modules.get(type(part).__module__) for part in parts]
        shared = [held for module in modules for held in getattr(module, "__dict__", {}).values()]
        self._own = Generators(dataset, *filter(is_generator, shared)).each[
            len(Generators().each) :
        ]
        self._states, self._own_states = global_states(), list(map(state_of, self._own))
        self._draws = self._items = 0
        self._calls = Counter[CodeType]()
        self._open: list[_OpenCall] = []  # the `__getitem__`s under way, the outermost first
        self._index: Any = None  # of the innermost
        self._is_cached = self._is_on = False
        self._deadline = clock.now() + _LONGEST_WATCH

    def __enter__(self) -> None:
        if sys.gettrace() is None:  # or a debugger is at work
            self._is_on = True
            sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        self._stop()
        if self._items and not self._is_cached:
            calls = {function_of(code): count for code, count in self._calls.items()}
            self._facts += [
                SeenFunction(
                    function,
                    one.name,
                    one.is_fixed,
                    calls[function] / self._items,
                    sum(one.sizes) / len(one.sizes),
                    one.is_item,
                    one.first_random,
                )
                for function, one in self._seen.items()
            ]

    def _stop(self) -> None:
        if self._is_on and sys.gettrace() == self._on_call:
            sys.settrace(None)
        self._is_on = False

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        """Hear of any call. Return the function that is to hear of its return, if that matters."""
        code = frame.f_code
        if code is CachedFunction.__call__.__code__:
            self._is_cached = True
        elif (
            code.co_name == "__getitem__"
            or code is _Probe.__call__.__code__
            or (self._open and is_users(code.co_filename))
        ) and (on_return := guard.attempt(guard.CALLS, self._begin, frame)):
            frame.f_trace_lines = False

            def trace(_: FrameType, event: str, result: Any) -> None:
                if event == "return":
                    guard.attempt(guard.CALLS, on_return, result)

            return trace
        return None

    def _begin(self, frame: FrameType) -> Any:
        """Note that a call begins, and return what is to be called with its result."""
        code = frame.f_code
        if code is _Probe.__call__.__code__:
            return self._begin_member(frame) if self._open else None
        if code.co_name[0] == "<" or code.co_flags & inspect.CO_GENERATOR:
            return None
        is_item = code.co_name == "__getitem__" and self._is_new_dataset(frame)
        if not (is_item or (self._open and is_users(code.co_filename))):
            return None
        self._calls[code] += 1
        if not is_item and self._calls[code] > _MOST_CALLS:
            return None
        arguments = _arguments_of(frame)
        is_method = is_item or (arguments and _is_a_method(code, arguments[0]))
        owner = arguments.pop(0) if is_method else None
        # After a draw, any other argument than the index may be a random one, which never repeats.
        draws, is_index = self._count_draws(), len(arguments) == 1 and arguments[0] is self._index
        repeats = not self._open or draws == self._open[0].draws or is_index
        # A method has its results kept for its object, so that must be one that lasts.
        lasts = owner is None or self._is_held(owner)
        call = _OpenCall(draws, repeats and lasts and can_be_key(arguments))
        if is_item:
            call.dataset, self._index = owner, arguments[0] if arguments else None
            call.has_key &= not isinstance(self._index, list)  # which is a whole batch
            self._open.append(call)
        return lambda result: self._end(code, call, result)

    def _is_new_dataset(self, frame: FrameType) -> bool:
        """Say whether a `__getitem__` is a dataset's, and not called by one of its subclass."""
        owner = frame.f_locals.get(frame.f_code.co_varnames[0])
        return id(owner) in self._datasets and all(one.dataset is not owner for one in self._open)

    def _is_held(self, owner: Any) -> bool:
        """Say whether an object is a dataset, or an attribute of one that is making an item."""
        held = (value for call in self._open for value in vars(call.dataset).values())
        return id(owner) in self._datasets or any(value is owner for value in held)

    def _end(self, code: CodeType, call: _OpenCall, result: Any) -> None:
        """Add a call that has returned to its function's totals."""
        is_item, function = call.dataset is not None, function_of(code)
        name = type(call.dataset).__name__ if is_item else function[1].rpartition("<locals>.")[2]
        totals = self._seen.setdefault(function, _CallTotals(name, is_item))
        size = _bytes_of(result) if call.has_key else None
        if call.first_random and size is not None:
            is_returned = any(leaf is call.last_result for _, leaf in leaves(result))
            size = call.size_before if is_returned else None
        drew = self._count_draws() - call.draws > call.member_draws
        totals.is_fixed &= size is not None and result is not None and not drew
        totals.first_random = totals.first_random or call.first_random
        totals.sizes.append(size or 0)
        if is_item:
            self._open.pop()
            self._items += not self._open
            if not self._open and (self._items == _MOST_ITEMS or clock.now() > self._deadline):
                self._stop()

    def _begin_member(self, frame: FrameType) -> Any:
        """Note that a timer's stand-in is called, if it is for a member of a Compose."""
        probe, item = frame.f_locals["self"], self._open[-1]
        if not (name := probe._stage.name).startswith(MEMBER):
            return None
        draws, size = self._count_draws(), _bytes_of(frame.f_locals["args"])

        def end(result: Any) -> None:
            drew = self._count_draws() - draws
            if (drew or holds_a_generator(probe._inner)) and not item.first_random:
                item.first_random, item.size_before = name.removeprefix(MEMBER), size
            item.member_draws, item.last_result = item.member_draws + drew, result

        return end

    def _count_draws(self) -> int:
        """Return how often the generators were found to have moved, now included."""
        states, own = global_states(), list(map(state_of, self._own))
        self._draws += states != self._states or any(map(differ, own, self._own_states))
        self._states, self._own_states = states, own
        return self._draws


def function_of(code: CodeType) -> Function:
    return code.co_filename, getattr(code, "co_qualname", code.co_name)


def _arguments_of(frame: FrameType) -> list[Any]:
    """List the arguments of a call that is just beginning."""
    given = inspect.getargvalues(frame)
    return [given.locals[name] for name in (*given.args, given.varargs, given.keywords) if name]


def _is_a_method(code: CodeType, first: Any) -> bool:
    """Say whether the class of a call's first argument defines the function that is called."""
    found = (vars(base).get(code.co_name) for base in type(first).__mro__)
    return any(
        getattr(inspect.unwrap(one), "__code__", None) is code for one in found if callable(one)
    )


def _bytes_of(value: Any) -> int | None:
    """Estimate the bytes of a result. Return None unless all of it is known to be plain data."""
    total = 0
    for number, (_, leaf) in enumerate(leaves(value, repeats=0)):
        if number == _MOST_LEAVES:
            return None
        package = type(leaf).__module__.partition(".")[0]
        if is_tensor(leaf):
            total += leaf.numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray | np.generic):
            total += leaf.nbytes
        elif isinstance(leaf, str | bytes | bytearray):
            total += len(leaf)
        elif isinstance(leaf, int | float | complex | None):
            total += _NUMBER_BYTES
        elif isinstance(leaf, list | tuple):  # a long one, of numbers or words
            total += _NUMBER_BYTES * len(leaf)
        elif package == "PIL" and hasattr(leaf, "getbands"):
            total += math.prod(leaf.size) * len(leaf.getbands())
        elif package == "pandas" and hasattr(leaf, "shape"):
            total += _NUMBER_BYTES * math.prod(leaf.shape)
        else:
            return None
    return total
