"""The recorder follows a benchmark's operations, and notes those that go into the library.

Of each such call it takes the result or the error, the object and the arguments afterwards, what
was printed, and the files that were written. `Ledger` keeps those.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, MethodType
from typing import Any

from loaderbench.gate import observer
from loaderbench.gate.calls.effects import Effects, files_at
from loaderbench.gate.calls.ledger import END, ITERATOR, RAISES, Ledger
from loaderbench.gate.calls.ownership import Ownership
from loaderbench.gate.calls.rewriting import Compiler, Site

PRINTED = "printed"  # the file in the observer's folder that takes all output
_IMMUTABLE = {bool, int, float, complex, str, bytes, type(None), range, slice}
_OF_PLAIN_ITERATORS = "builtins", "itertools"
_NO_VALUE = object()


@dataclass
class _Pending:
    """An operation that has begun."""

    site: str
    frame: FrameType | None
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_recorded: bool
    probes: list[int] = field(default_factory=list)  # that have fired in it


class Recorder:
    """Records the calls that this thread makes from rewritten files, until `stop` is called.

    `compiler` knows the callers' files. The library is the rest of the folder `top`. Files in
    `folders` are the case's own.
    """

    def __init__(
        self, top: str, compiler: Compiler, folder: Path, folders: tuple[str, ...]
    ) -> None:
        self._sites = compiler.sites
        self._ownership = Ownership(top, lambda file: bool(compiler.name_of(file)))
        self._effects = Effects(str(folder / PRINTED), folders)
        self.ledger = Ledger(self._sites, self._ownership.has_class, folders)
        self._pending: list[_Pending] = []
        self._of_lookups: dict[str, list[int]] = {}  # the probes, by the site of the coming call
        observer.rewriters.append(compiler)
        os.register_at_fork(after_in_child=self.stop)
        self.start()

    def go_on_in(self, folder: Path, folders: tuple[str, ...]) -> None:
        """Go on recording in a fork, which has folders of its own."""
        self._effects.go_on_in(str(folder / PRINTED), folders)
        self.ledger.leave_out(folders)
        self.start()

    def start(self) -> None:
        self._pending.clear()
        self._of_lookups.clear()
        observer.calls.recorder = self

    def stop(self) -> None:
        observer.calls.recorder = None

    @property
    def _is_inside(self) -> bool:
        """Whether the library is running. What it has the benchmark do is its own business."""
        return bool(self._pending) and self._pending[-1].is_recorded

    def _hand_probes_outwards(self) -> None:
        """Give the probes that have fired so far to the operation that is under way, if any."""
        if earlier := observer.take():
            for outer in self._pending[-1:]:
                outer.probes += earlier

    def begin_lookup(self) -> None:
        """Note that a method is looked up, which may run a descriptor or `__getattr__`."""
        if not self._is_inside:
            self._hand_probes_outwards()

    def end_lookup(self, key: str) -> None:
        """Keep the probes that the lookup has fired for the method's call."""
        if not self._is_inside:
            self._of_lookups[key] = observer.take()

    def enter(
        self,
        key: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType | None,
        is_recorded: bool = False,
    ) -> None:
        """Note that an operation begins."""
        if self._is_inside:
            return
        site, ownership = self._sites[key], self._ownership
        self._hand_probes_outwards()
        if site.kind == "call":
            is_recorded = is_recorded or ownership.has_function(function)
        else:
            is_recorded = is_recorded or any(map(ownership.has_object, args))
        if is_recorded and (probe := observer.plan.get("names", {}).get(site.name)):
            observer.fire(probe)
        is_recorded = is_recorded or key in self.ledger.wanted
        probes = self._of_lookups.pop(key, [])
        self._pending.append(_Pending(key, frame, function, args, kwargs, is_recorded, probes))
        if is_recorded:
            self._effects.begin((*args, *kwargs.values()))

    def leave(self, key: str, value: Any, frame: FrameType | None) -> Any:
        """Note that an operation has ended, and return its value or a stand-in for that."""
        pending = self._pending
        for depth in range(len(pending) - 1, -1, -1):
            if pending[depth].frame is frame and pending[depth].site == key:
                operation = pending[depth]
                del pending[depth:]  # with those whose errors another package has caught
                return self._ended(operation, value)
        return value

    def raised(self, error: BaseException, frame: FrameType) -> None:
        """End the operations of this frame, and of those that it has called, with an error."""
        callers, caller = [], frame.f_back
        while caller:
            callers.append(caller)
            caller = caller.f_back
        while self._pending and not any(self._pending[-1].frame is one for one in callers):
            self._ended(self._pending.pop(), _as_a_result(error))

    def produced(self, key: str, value: Any) -> None:
        """Note a value that came of a definition or an `await`, if changed code ran for it."""
        if not self._is_inside:
            if isinstance(value, type):
                value = {name: one for name, one in vars(value).items() if name[:1] != "_"}
            self._add_if_wanted(key, value, observer.take())

    def note(self, text: str, value: Any, folder: Path | None = None) -> None:
        """Record a value that the suite has, with the probes that have just fired.

        With a `folder`, the files in that count too.
        """
        self._sites[text] = Site(text, "", "value")
        self.ledger.leave_out([str(folder)] if folder else [])
        self.ledger.add(
            text, value, observer.take(), files=files_at([str(folder)] if folder else [])
        )

    def managed(self, key: str, manager: Any) -> Any:
        """Return a stand-in for a library's context manager, which records entering and leaving."""
        made_by = getattr(getattr(manager, "__dict__", {}).get("gen"), "gi_frame", None)
        is_the_librarys = self._ownership.has_object(manager) or (
            type(manager).__name__ == "_GeneratorContextManager"
            and self._ownership.has_module(made_by and made_by.f_globals.get("__name__"))
        )
        return _Managed(self, key, manager) if is_the_librarys and not self._is_inside else manager

    def call(self, key: str, function: Callable[..., Any], *args: Any, shown: Any = ()) -> Any:
        """Make a call that no rewritten code makes, and record it with the operands `shown`."""
        if self._is_inside or observer.calls.recorder is not self:
            return function(*args)
        self.enter(key, None, shown, {}, None, is_recorded=True)
        try:
            value = function(*args)
        except BaseException as error:
            self.leave(key, _as_a_result(error), None)
            raise
        self.leave(key, value, None)
        return value

    def _ended(self, operation: _Pending, value: Any) -> Any:
        """Record an operation if it went into the library, and return what stands for its value."""
        key, site = operation.site, self._sites[operation.site]
        probes = operation.probes + observer.take()
        operands = [*operation.args, *operation.kwargs.values()]
        is_lazy = site.kind == "call" and _is_a_plain_iterator(value)
        if not operation.is_recorded:
            # The items of `map(library.function, ...)` are results of the library.
            if not (is_lazy and any(map(self._ownership.has_function, filter(callable, operands)))):
                if not self._ownership.is_the_callers(operation.function):
                    self._add_if_wanted(key, value, probes)
                return value
            self._effects.begin(())
        printed, files = self._effects.end()
        function = operation.function
        owner = function.__self__ if type(function) is MethodType else _owner_of(function)
        self.ledger.use(function, owner, *operands)
        state = {} if site.kind == "attribute" else _state_of(operation, owner)
        is_lazy |= site.kind == "loop" and isinstance(value, Iterator)
        with self._reading():
            call = self.ledger.add(
                key, ITERATOR if is_lazy else value, probes, state, printed, files
            )
        return _Items(self, key, call, value) if is_lazy else value

    def _add_if_wanted(self, key: str, value: Any, probes: list[int]) -> None:
        """Handle an operation of another package's, in which the library may have run.

        If changed code did run, the ledger asks for that site to be recorded in a further run. That
        the operation only reads a changed file is the caller's own business.
        """
        if key in self.ledger.wanted:
            with self._reading():
                self.ledger.add(key, value, probes)
        elif value is not None and set(probes).difference(observer.plan.get("data", ())):
            self.ledger.ask_for(key, probes)

    def next_item(self, key: str, call: int, position: int, step: Callable[[], Any]) -> Any:
        """Take an item from an iterator that a recorded call has returned, and record it."""
        if self._is_inside or observer.calls.recorder is not self:
            self.ledger.mark_used(key)
            return step()
        # Probes that fired since the last operation count too, as a pool works ahead.
        self._pending.append(pending := _Pending(key, None, None, (), {}, True))
        self._effects.begin(())
        item = _NO_VALUE
        try:
            item = step()
        except BaseException as error:
            item = END if isinstance(error, StopIteration) else _as_a_result(error)
            raise
        finally:
            self._pending[:] = [one for one in self._pending if one is not pending]
            probes, effects = observer.take(), self._effects.end()
            with self._reading():
                self.ledger.add_item(key, call, position, (item, *effects), probes)
        return item

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Pause while values are read. The probes that reading fires cover nothing."""
        self.stop()
        try:
            yield
        finally:
            observer.take()
            observer.calls.recorder = self


def _as_a_result(error: BaseException) -> tuple[Any, ...]:
    """Describe an error by its classes. Its words may change freely."""
    return RAISES, *(kind.__name__ for kind in type(error).__mro__)


def _is_a_plain_iterator(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ in _OF_PLAIN_ITERATORS and hasattr(kind, "__next__")


def _owner_of(function: Any) -> Any:
    """Return the object on which a compiled method or a callable object works, if any."""
    kind = type(function)
    if kind.__name__ in ("builtin_function_or_method", "method-wrapper"):
        return function.__self__
    is_an_object = kind.__module__ not in ("builtins", "functools") and not issubclass(kind, type)
    return function if is_an_object and not hasattr(kind, "__get__") else None


def _state_of(operation: _Pending, owner: Any) -> dict[str, Any]:
    """Return the object and the arguments of a call that it could have changed, by name."""
    named = {
        "its object": owner,
        **{f"argument {number}": one for number, one in enumerate(operation.args, 1)},
        **{f"argument {name}": one for name, one in operation.kwargs.items()},
    }
    return {name: one for name, one in named.items() if type(one) not in _IMMUTABLE}


class _Items:
    """Stands in for an iterator, and records each item that is taken from it."""

    __slots__ = "_recorder", "_key", "_call", "_iterator", "_position"

    def __init__(self, recorder: Recorder, key: str, call: int, iterator: Any) -> None:
        self._recorder, self._key, self._call = recorder, key, call
        self._iterator, self._position = iterator, 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._iterator.__reduce_ex__(protocol)

    def __iter__(self) -> "_Items":
        return self

    def __next__(self) -> Any:
        return self._take(self._iterator.__next__)

    def send(self, value: Any) -> Any:
        return self._take(lambda: self._iterator.send(value))

    def _take(self, step: Callable[[], Any]) -> Any:
        self._position += 1
        return self._recorder.next_item(self._key, self._call, self._position - 1, step)


@dataclass
class _Managed:
    """Stands in for a context manager, and records how it is entered and left."""

    recorder: Recorder
    key: str
    manager: Any

    def __enter__(self) -> Any:
        manager = self.manager
        return self.recorder.call(self.key, type(manager).__enter__, manager, shown=(manager,))

    def __exit__(self, *error: Any) -> Any:
        manager = self.manager
        return self.recorder.call(
            self.key, type(manager).__exit__, manager, *error, shown=(manager,)
        )
