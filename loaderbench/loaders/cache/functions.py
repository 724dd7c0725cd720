"""A function whose results are kept, with the checks that it may be."""

import os
import sys
import threading
from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from loaderbench.loaders.cache import CacheError, identities, keys, store
from loaderbench.loaders.cache.copies import as_bytes, copy_from
from loaderbench.loaders.generators import Generators, global_states, seed_globally
from loaderbench.output.outputs import Output, between

# A hit is computed again if its number is a power of two, or a multiple of this. It is
# prime, so that it meets other items in each epoch, and costs 0.2 % of the work that was saved.
_CHECK_PERIOD = 499  # hits
# So is one that another process wrote, or this one before an attribute of the dataset was set.
_FIRST_EXTRA_CHECKS = 8  # of those in a process, which is enough for as many other workers
_EXTRA_CHECK_PERIOD = 100  # hits for each one more, since an attribute may be a counter
_LONGEST_SHOWN = 60  # characters of the arguments in a message, so that it stays short


class Call(NamedTuple):
    """The arguments of one call. A method's begin with its object."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CachedFunction:
    """Stands in for a function or a method, and gives copies of its earlier results."""

    _ON_A_DRAW = "Cache only the part that comes before the first draw, as a function of its own."

    def __init__(self, function: Callable[..., Any], limit: int | None, name: str = "") -> None:
        """`limit` is in bytes. `name` is for messages and reports, in place of the function's."""
        update_wrapper(self, function, updated=())
        self._function, self._limit, self._is_method = function, limit, False
        self._name = name or _name_of(function)
        self._store = store.of_the_job()
        self._account = self._store.account(self._name, limit)
        is_imported = type(function) is FunctionType and "<" not in function.__qualname__
        kind = f"{getattr(function, '__module__', '')}.{self._name} {limit}"
        self._place = identities.identify(self, kind, is_imported).encode()  # among its object's
        self._pid, self._first_hit, self._checked = 0, 0, set[tuple[int, int]]()

    def __set_name__(self, kind: type, _: str) -> None:
        if type(self._function) is FunctionType:
            self.become_method_of(kind)

    def become_method_of(self, kind: type, existing: bool = False) -> None:
        """Keep results apart for each instance of a class: the later ones, and the `existing`."""
        self._is_method = True
        identities.identify_instances(kind, existing)

    def __get__(self, instance: Any, _: object = None) -> Any:
        binds = self._is_method or type(self._function) is FunctionType
        return MethodType(self, instance) if binds and instance is not None else self

    def __reduce__(self) -> Any:
        """Pickle it by its name if it can be imported, as a function is, and else as a new one."""
        found: Any = sys.modules.get(self.__module__)
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        if found is self:
            return name
        return (
            type(self),
            (self._function, self._limit, self._name),
            {"_is_method": self._is_method},
        )

    def __repr__(self) -> str:
        return f"<cached {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        key = self._key(call)
        hit = self._store.get(key)
        if not hit and identities.is_renamed_for_ranks(args[0] if self._is_method else self):
            hit = self._store.get(key := self._key(call))
        if hit:
            content, stamp = hit
            if self._is_due(stamp, call):
                self._check(call, content)
        else:
            content = self._computed(call)
            if not keys.are_simple(args[self._is_method :], kwargs) and self._key(call) != key:
                raise self._refusal("it changes its arguments", "Change a copy of them.")
            self._store.put(key, content, self._stamp(call), self._account)
        return self._result(call, copy_from(content))

    def _compute(self, call: Call, earlier: bytes | None) -> Any:
        """Return what is kept for a call. For a check, `earlier` is what was kept before."""
        return self._function(*call.args, **call.kwargs)

    def _result(self, call: Call, kept: Any) -> Any:
        """Return the result of a call, from a copy of what `_compute` gave."""
        return kept

    def _key(self, call: Call) -> bytes:
        """Hash the function, its object and its arguments."""
        args, kwargs = call
        name = identities.name_of(args[0] if self._is_method else self)
        if name is None:
            raise self._refusal(
                f"this {type(args[0]).__name__} was not seen being made",
                "Cache its bound method, as in `dataset.load = cached(dataset.load)`.",
            )
        try:
            given = ",".join(map(keys.key_of, args[self._is_method :]))
            if kwargs:
                given += f";{keys.key_of(sorted(kwargs.items()))}"
        except keys.NoKey as kind:
            raise self._refusal(
                f"an argument of type {kind} cannot be a key",
                f"Pass only {keys.KINDS}. On a method, make `cached` the outermost decorator.",
            ) from None
        return identities.hashed(b"%s%s\0%s" % (name, self._place, given.encode()))

    def _stamp(self, call: Call) -> int:
        """Hash the circumstances of a call: its process, and which attributes its object has."""
        owner = call.args[0] if self._is_method else getattr(self._function, "__self__", None)
        attributes = getattr(owner, "__dict__", {})
        if "__wrapped__" in attributes:
            attributes = getattr(attributes["__wrapped__"], "__dict__", {})
        return hash((os.getpid(), *map(id, attributes.values())))

    def _is_due(self, stamp: int, call: Call) -> bool:
        """Count a hit with this stamp, and say whether it is one of those that are checked."""
        number, present = self._store.count_hit(self._account), self._stamp(call)
        if stamp != present and (stamp, present) not in self._checked:
            if self._pid != os.getpid():
                self._pid, self._first_hit, self._checked = os.getpid(), number, set()
            earned = (number - self._first_hit) // _EXTRA_CHECK_PERIOD
            if len(self._checked) < _FIRST_EXTRA_CHECKS + earned:
                self._checked.add((stamp, present))
                return True
        return number.bit_count() == 1 or not number % _CHECK_PERIOD

    def _check(self, call: Call, content: bytes) -> None:
        """Compute a result again, and raise an error if it is not the one that was kept."""
        if how := _difference(content, self._computed(call, content)):
            shown = ", ".join(map(repr, (*call.args[self._is_method :], *call.kwargs.values())))
            raise self._refusal(
                f"it gave another result when called again with ({shown:.{_LONGEST_SHOWN}}), "
                f"in {how}",
                "Leave out what is random, and pass as an argument whatever changes between "
                "epochs, workers or ranks.",
            )

    def _computed(self, call: Call, earlier: bytes | None = None) -> bytes:
        """Call the function, and return its result as bytes unless it draws random numbers."""
        before = global_states()
        content = self._bytes_of(self._compute(call, earlier))
        if global_states() != before and self._draws(call, earlier, content):
            raise self._refusal("it draws from a global random generator", self._ON_A_DRAW)
        return content

    def _draws(self, call: Call, earlier: bytes | None, content: bytes) -> bool:
        """Find out by a second call whether it was this function that drew, or another thread."""
        if threading.current_thread() is not threading.main_thread():  # the loop draws all the time
            return bool(_difference(content, self._bytes_of(self._compute(call, earlier))))
        with Generators().borrowed():
            seed_globally(int.from_bytes(os.urandom(4), "little"))  # it may set a seed of its own
            before = global_states()
            self._compute(call, earlier)
            return global_states() != before

    def _bytes_of(self, result: Any) -> bytes:
        try:
            return as_bytes(result)
        except Exception as error:
            raise self._refusal(
                f"its result cannot be pickled ({error})", "Return arrays or other plain values."
            ) from error

    def _refusal(self, reason: str, remedy: str) -> CacheError:
        return CacheError(f"{self._name} cannot be cached: {reason}. {remedy}")


def _difference(old: bytes, new: bytes) -> str:
    """Describe how two results differ beyond rounding, which depends on a process's threads."""
    return "" if old == new else difference(copy_from(old), copy_from(new))


def difference(old: Any, new: Any) -> str:
    return between(Output.of(old, name="result"), Output.of(new, name="result"))


def _name_of(function: Any) -> str:
    """Name a function, a partial of one, or an object that can be called."""
    inner = getattr(function, "func", function)
    return getattr(inner, "__qualname__", type(inner).__qualname__).rpartition("<locals>.")[2]
