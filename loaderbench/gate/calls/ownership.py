"""Whose code a function or an object is: the library's, the benchmark's, or somebody else's."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any


class Ownership:
    """Tells the library's objects from all others, without running any of their code.

    The library is all in the folder `top`, apart from the files that are `is_a_caller`'s.
    """

    def __init__(self, top: str, is_a_caller: Callable[[str], bool]) -> None:
        self._top, self._is_a_caller = f"{top}/", is_a_caller
        self._modules: dict[object, str] = {}
        self._classes: dict[type, bool] = {}
        self._nameless: dict[int, tuple[object, bool]] = {}

    def _owner_of(self, module: object) -> str:
        """Return "library", "caller" or "" for the module of this name."""
        if not isinstance(module, str) or module not in sys.modules:
            return ""
        if module not in self._modules:
            file = str(getattr(sys.modules[module], "__dict__", {}).get("__file__"))
            owner = "library" if file.startswith(self._top) else ""
            self._modules[module] = "caller" if self._is_a_caller(file) else owner
        return self._modules[module]

    def has_module(self, name: object) -> bool:
        return self._owner_of(name) == "library"

    def has_class(self, kind: type) -> bool:
        """Tell whether a class is the library's, or derives from one that is."""
        try:
            return self._classes[kind]
        except KeyError:
            owners = (self._owner_of(one.__module__) for one in kind.__mro__)
            return self._classes.setdefault(kind, "library" in owners)
        except TypeError:  # its metaclass makes it unhashable
            return False

    def has_object(self, value: Any) -> bool:
        """Tell whether a value is one of the library's modules or classes, or an object of one."""
        kind = type(value)
        if issubclass(kind, ModuleType):
            return self._owner_of(value.__name__) == "library"
        if issubclass(kind, type):
            return self.has_class(value)
        return self.has_class(kind)

    def has_function(self, function: Any) -> bool:
        """Tell whether calling this goes into the library."""
        kind = type(function)
        if kind is FunctionType:
            return self._owner_of(function.__module__) == "library"
        if kind is MethodType:
            return self.has_function(function.__func__)
        if kind is partial:
            return self.has_function(function.func)
        if kind in (BuiltinFunctionType, MethodWrapperType):
            module = getattr(function, "__module__", None)
            return self._owner_of(module) == "library" or self.has_object(function.__self__)
        if issubclass(kind, type):
            return self.has_object(function)
        return self.has_class(kind) or self._has_wrapper(function)

    def is_the_callers(self, function: Any) -> bool:
        """Tell whether a function is the benchmark's own, and so records its calls itself."""
        function = function.__func__ if type(function) is MethodType else function
        return type(function) is FunctionType and self._owner_of(function.__module__) == "caller"

    def _has_wrapper(self, function: Any) -> bool:
        """Tell whether another package's callable is the library's, as a cached function may be.

        A ufunc names no module, so the library's modules are searched for it.
        """
        with suppress(AttributeError):
            if self._owner_of(object.__getattribute__(function, "__module__")) == "library":
                return True
        if type(function).__name__ != "ufunc":
            return False
        if id(function) not in self._nameless:
            own = [name for name in list(sys.modules) if self._owner_of(name) == "library"]
            held = (one for name in own for one in vars(sys.modules[name]).values())
            self._nameless[id(function)] = function, any(one is function for one in held)
        return self._nameless[id(function)][1]
