"""The base classes that tie a workload to asv and to the gate."""

import ast
import hashlib
import inspect
import json
import os
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from harness import synthetic
from harness.errors import as_skip
from harness.library import measured
from harness.workloads import checks
from harness.workloads.data import OWN_DATA, Data, as_default
from harness.workloads.preload import case_timeout
from loaderbench import counts
from loaderbench.errors import Skip, explain
from loaderbench.folders import digest
from loaderbench.operation import Operation
from loaderbench.undisturbed import UndisturbedClock

SAMPLE_SECONDS = 0.01  # asv's default
LEAST_SAMPLES = 4  # of a case over all rounds, so that each of two rounds shows a spread
MOST_SAMPLES = 10  # of a case over all rounds, if they fit into SAMPLING_SECONDS
SAMPLING_SECONDS = 0.2  # for a case, so that slow cases do not take up the whole run


class Benchmark:
    """The base of our asv classes. Each names its `workload`, a function of its parameters."""

    workload: ClassVar[Callable[..., Any]]
    # A tracked case takes part in comparisons if this gives an Operation with its output.
    check: ClassVar[Callable[..., Operation] | None] = None
    declared: ClassVar[bool]
    revision: ClassVar[int]  # raise it when earlier numbers are no longer comparable
    params: ClassVar[Sequence[list[Any]]] = ()
    param_names: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls) -> None:
        cls.declared = "revision" in vars(cls)
        if not cls.declared:
            cls.revision = 1  # not its parent's, which is that of another series

    @property
    def version(self) -> str:
        """Return the version that asv stores with a result. It shows only the present one's."""
        cls, size = type(self), synthetic.chosen_size().name
        if not cls.declared:  # then an edit to the workload starts a new series
            code = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(cls.workload))))
            return f"{hashlib.sha256(code.encode()).hexdigest()[:12]}-{size}"
        file = Path(inspect.getfile(cls)).with_name("first_versions.json")
        first = json.loads(file.read_bytes()) if cls.revision == 1 and file.exists() else {}
        return first.get(cls.label(()), {}).get(size, f"r{cls.revision}-{size}")

    @property
    def compared(self) -> bool:
        """Tell whether the gate runs its cases."""
        return isinstance(self, Timed) or self.check is not None

    @property
    def timeout(self) -> int | None:
        return case_timeout(0) or None  # None: as in asv.conf.json

    @classmethod
    def label(cls, params: Sequence[Any], method: str = "") -> str:
        """Return the name that asv gives the case, or with no method the name that notes use."""
        name = ".".join(filter(None, [cls.__module__.partition(".")[2], cls.__name__, method]))
        return f"{name}({', '.join(map(repr, params))})" if params else name

    @classmethod
    def build(cls, params: Sequence[Any], data: Data | None = None) -> Any:
        """Set a case up, on the suite's data or on other data."""
        return cls._on(cls.workload, params, data)

    @classmethod
    def operation_for(cls, params: Sequence[Any], data: Data | None = None) -> Operation:
        """Set a case up for the gate, with its checks of output. See `checks.checked`."""
        return checks.checked(partial(cls._on, cls.check or cls.workload, params), data)

    @classmethod
    def _on(cls, workload: Callable[..., Any], params: Sequence[Any], data: Data | None) -> Any:
        """Call a workload on this data, or raise Skip if it can run only on its own."""
        if data is None:
            return workload(*params)
        if "data" in inspect.signature(workload).parameters:
            return workload(*params, data=data)
        if cls.declared:
            raise Skip(OWN_DATA)
        with as_default(data):
            return workload(*params)

    def _begin(self, params: Sequence[Any]) -> Any:
        """Set a case up under asv, and return what its workload gives."""
        self._params = params
        tempfile.tempdir = os.getcwd()  # asv removes this folder, however the process ends
        return self._noting(partial(self.build, params))

    def _noting(self, work: Callable[[], Any]) -> Any:
        """Call `work`. If it skips or fails, note the reason and raise what asv takes for that."""
        try:
            return work()
        except Exception as error:
            if skip := as_skip(error):
                self._note("skipped", skip)
                raise NotImplementedError(str(skip)) from None
            self._note("failed", error)
            if isinstance(error, NotImplementedError):  # asv would take it for a skip
                raise RuntimeError(explain(error)) from error
            raise

    def _note(self, outcome: str, error: Exception) -> None:
        """Write why a case gave no number into a file for our plugin, as asv stores no reason."""
        if pending := os.environ.get("LOADERBENCH_NOTES"):
            note = {"case": self.label(self._params), "outcome": outcome, "reason": explain(error)}
            with open(pending, "a") as file:
                print(json.dumps({"version": 1, **note}), file=file)


class Timed(Benchmark):
    """The workload returns an Operation, and the `time_` method calls `self.run()`."""

    warmup_time = 0  # done in setup, which also finds how many calls make a sample
    timer = UndisturbedClock()
    operation: Operation | None = None
    rounds = 2  # asv's default

    @property
    def repeat(self) -> tuple[int, int, float]:
        """Tell asv the fewest and the most samples in one round, and the seconds for them."""
        rounds = self.rounds
        return LEAST_SAMPLES // rounds, MOST_SAMPLES // rounds, SAMPLING_SECONDS / rounds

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


class Tracked(Benchmark):
    """The workload returns a number or samples, and the `track_` method returns `self.value`."""

    def setup(self, *params: Any) -> None:
        value = self._begin(params)
        self.value = {"samples": value, "number": 1} if isinstance(value, list) else value


class Counted(Benchmark):
    """The work in one call of a `timed` class's cases. A `track_` method returns one count."""

    timed: ClassVar[type[Timed]]
    COUNTING = 1  # raise it when the way of counting changes

    def __init_subclass__(cls) -> None:
        cls.declared, cls.revision = True, cls.COUNTING
        if timed := vars(cls).get("timed"):
            cls.revision += timed.revision - 1
            cls.workload, cls.params = timed.workload, vars(cls).get("params", timed.params)
            cls.param_names = timed.param_names

    def setup_cache(self) -> None:
        """Do nothing. It makes asv run these cases in one folder, where they share their counts."""

    def setup(self, *params: Any) -> None:
        file = Path(f"{digest(self.label(params))}.json")
        if not file.exists():
            operation = self._begin(params)
            file.write_text(json.dumps(vars(self._noting(partial(_count, operation)))))
        self.work = counts.Work(**json.loads(file.read_bytes()))


def _count(operation: Operation) -> counts.Work:
    """Count the work in one call, or raise Skip where it cannot be counted exactly."""
    # The stored series of `allocated` is of this coarser count, and has to stay comparable.
    if work := counts.work(operation, str(measured().checkout), by_instruction=False):
        return work
    raise Skip(f"it starts workers or threads, or a call takes over {counts.LONGEST_CALL} s")
