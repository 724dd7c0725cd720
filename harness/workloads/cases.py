"""The base classes that tie a workload to asv, and the list of cases for those who bypass asv."""

import ast
import hashlib
import inspect
import itertools
import json
import os
import pkgutil
import re
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from harness import notes, synthetic
from harness.errors import Skip
from harness.timing.clock import Undisturbed
from harness.workloads.operation import Operation
from harness.workloads.process import patience

SAMPLE_SECONDS = 0.01  # asv's default


class Case:
    """An asv class names its `workload`, a function of its parameters."""

    workload: ClassVar[Callable[..., Any]]
    revision: ClassVar[int] = 1  # raise it when earlier numbers are no longer comparable
    params: ClassVar[Sequence[list[Any]]] = ()

    @property
    def version(self) -> str:
        """What asv stores with a result. It shows only those of the present version."""
        cls, size = type(self), synthetic.chosen_size().name
        if "revision" not in vars(cls):  # then an edit to the workload starts a new series
            code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(cls.workload))))
            return f"{hashlib.sha256(code.encode()).hexdigest()[:12]}-{size}"
        file = Path(inspect.getfile(cls)).with_name("first_versions.json")
        first = json.loads(file.read_bytes()) if cls.revision == 1 and file.exists() else {}
        return first.get(cls.label(()), {}).get(size, f"r{cls.revision}-{size}")

    @property
    def timeout(self) -> int | None:
        return patience(0) or None  # None: as in asv.conf.json

    @classmethod
    def label(cls, params: Sequence[Any], method: str = "") -> str:
        """The name that asv gives the case, or with no method the name that notes use."""
        name = ".".join(filter(None, [cls.__module__.partition(".")[2], cls.__name__, method]))
        return f"{name}({', '.join(map(repr, params))})" if params else name

    def _begin(self, params: Sequence[Any]) -> Any:
        self._params = params
        tempfile.tempdir = os.getcwd()  # asv removes this folder, however the process ends
        return self._noting(partial(type(self).workload, *params))

    def _noting(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Skip as skip:
            notes.record(self.label(self._params), skip)
            raise NotImplementedError(str(skip)) from None
        except Exception as error:
            notes.record(self.label(self._params), error)
            if isinstance(error, NotImplementedError):  # asv would take it for a skip
                raise RuntimeError(notes.explain(error)) from error
            raise


class Timed(Case):
    """The workload returns an Operation, and the `time_` method calls `self.run()`."""

    warmup_time = 0  # done in setup, which also finds how many calls make a sample
    timer = Undisturbed()
    operation: Operation | None = None

    def setup(self, *params: Any) -> None:
        # asv calls this again before every timed call.
        if self.operation is None:
            self.operation = self._begin(params)
            assert self.operation
            self.number = self._noting(partial(self.operation.warm_up, SAMPLE_SECONDS))
        if self.operation.prepare:
            self._noting(self.operation.prepare)

    def run(self) -> None:
        assert self.operation
        self._noting(self.operation.call)


class Tracked(Case):
    """The workload returns a number or samples, and the `track_` method returns `self.value`."""

    def setup(self, *params: Any) -> None:
        value = self._begin(params)
        self.value = {"samples": value, "number": 1} if isinstance(value, list) else value


def timed(patterns: Sequence[str] = ()) -> dict[str, Callable[[], Operation]]:
    """Every timed case whose asv name matches a pattern, with the function that sets it up.

    Set a case up in a process of its own, with `tempfile.tempdir` in a folder that you remove.
    """
    found: dict[str, Callable[[], Operation]] = {}
    for module in pkgutil.iter_modules(import_module("benchmarks").__path__, "benchmarks."):
        for case in vars(import_module(module.name)).values():
            if isinstance(case, type) and issubclass(case, Timed):
                methods = [name for name in dir(case) if name.startswith("time_")]
                for method, *params in itertools.product(methods, *case.params):
                    found[case.label(params, method)] = partial(case.workload, *params)
    return {
        name: build
        for name, build in found.items()
        if not patterns or any(re.search(pattern, name) for pattern in patterns)
    }
