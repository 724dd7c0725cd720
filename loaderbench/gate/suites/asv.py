"""Any asv suite as it is. asv_runner finds the benchmarks, and sets them up."""

import importlib
import itertools
import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.errors import Skip, explain
from harness.workloads.operation import Operation
from loaderbench.cases import Case, Extras, may_match
from loaderbench.gate.sides.imports import prove_for_new_processes
from loaderbench.gate.suites import Listing, Place, scenarios, setup_cache
from loaderbench.gate.suites.last_value import last_value

OWN_DATA = "this case has data of its own, and cannot use yours"
PATIENCE = 3  # times a case's time-out, since a tracer slows it


@dataclass(frozen=True)
class AsvSuite:
    folder: Path  # of the benchmarks. A relative one lies in each side's checkout
    extras: Extras = Extras()
    default_timeout: float = 60
    third_party: tuple[str, ...] = ()  # that every case imports
    library: tuple[str, ...] = ()  # modules of the side that the cases import only as they start
    data: Any = None  # in place of the suite's own, for classes that have `operation_for`
    generated: Path | None = None  # a folder into which cases put data on first use

    @property
    def oracle(self) -> dict[str, str]:
        return self.extras.oracle

    @property
    def small(self) -> dict[str, str]:
        return self.extras.small

    @property
    def computed_in(self) -> str:
        return self.extras.computed_in

    @property
    def preloaded(self) -> tuple[str, ...]:
        return "asv_runner.discovery", *self.third_party  # its import reads every package's name

    def timeout(self, case: Case | None) -> float:
        return PATIENCE * ((case and case.timeout) or self.default_timeout)

    def generation(self) -> int:
        folder = self.generated
        return folder.stat().st_mtime_ns if folder and folder.exists() else 0

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        folder = self._importable(place)
        cases: dict[str, Case] = {}
        broken: dict[str, str] = {}
        for module, file in _modules_for(folder, patterns):
            try:
                for benchmark in _benchmarks_of(module):
                    if getattr(_owner(benchmark), "compared", True):
                        cases |= {case.name: case for case in self._cases(benchmark, module)}
                cases |= {case.name: case for case in scenarios.cases_of(module)}
            except (Exception, SystemExit) as error:
                broken[str(file.relative_to(folder.parent))] = explain(error)
        place.imports.prove()
        return Listing(tuple(cases.values()), broken)

    def _cases(self, benchmark: Any, module: str) -> Iterator[Case]:
        timeouts = [one for one in (benchmark.timeout, benchmark.setup_cache_timeout) if one]
        combinations = [*itertools.product(*benchmark.params)]
        for index, params in enumerate(combinations):
            yield replace(
                Case.listed(vars(benchmark), params, self.extras),
                module=module,
                position=(index, len(combinations)),
                timeout=max(timeouts, default=None),
                setup_cache=benchmark.setup_cache_key,
            )

    def load(self, case: Case, place: Place) -> None:
        self._importable(place)
        _benchmarks_of(case.module)
        for module in self.library:
            with suppress(Exception):  # the cases that need it will say why
                importlib.import_module(module)

    def open(self, case: Case, place: Place) -> Operation:
        self._importable(place)
        if case.is_scenario:
            if self.data is not None:
                raise Skip(OWN_DATA)
            return scenarios.opened(case, place)
        benchmark = _benchmark_for(case)
        owner = _owner(benchmark)
        if hasattr(owner, "operation_for"):
            return owner.operation_for(benchmark._current_params, self.data, place.is_brief)
        if self.data is not None:
            raise Skip(OWN_DATA)
        if benchmark.setup_cache_key is not None:
            small = place.is_brief and bool(self.small)
            benchmark.set_cache(setup_cache.loaded(benchmark, place, small))
        _set_up(benchmark)
        place.imports.prove()
        return _operation(benchmark, case, place)

    def _importable(self, place: Place) -> Path:
        from asv_runner._aux import update_sys_path

        folder = place.side.folder / self.folder
        update_sys_path(str(folder))
        os.chdir(place.scratch)
        return folder


def _modules_for(folder: Path, patterns: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Those that may hold a case which matches. Some suites take a minute to import whole."""
    sources = (file.read_bytes() for file in folder.rglob("*.py"))
    renames = any(re.search(rb"\bbenchmark_name\b", source) for source in sources)
    for module, file in _modules(folder, folder.name):
        inner = module.partition(".")[2]  # with which its benchmarks' names start
        if renames or not inner or may_match(f"{inner}.", patterns):
            yield module, file


def _modules(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    """The names and files of a package and of all that is in it. Nothing is imported."""
    yield name, folder / "__init__.py"
    for module in pkgutil.iter_modules([str(folder)]):
        if module.ispkg:
            yield from _modules(folder / module.name, f"{name}.{module.name}")
        else:
            yield f"{name}.{module.name}", folder / f"{module.name}.py"


@cache
def _benchmarks_of(name: str) -> list[Any]:
    """Those of one module, so that another which cannot be imported does not stop them."""
    from asv_runner.discovery import disc_benchmarks

    module = importlib.import_module(name)
    search_path = vars(module).pop("__path__", None)  # by which asv would go on to its submodules
    try:
        found = [*disc_benchmarks(name)]
    finally:
        if search_path is not None:
            module.__path__ = search_path
    return found


def _owner(benchmark: Any) -> Any:
    """The instance of its class, or None for a function."""
    _, *instance, _ = benchmark._attr_sources
    return instance[0] if instance else None


def _benchmark_for(case: Case) -> Any:
    """asv's object, set to the case's parameters."""
    benchmark = next(
        (one for one in _benchmarks_of(case.module) if one.name == case.benchmark), None
    )
    if benchmark is None:
        raise Skip("this revision has no such benchmark, or marks it as skipped")
    combinations = [*itertools.product(*benchmark.params)]
    index, count = case.position
    if case.params in combinations:
        index = combinations.index(case.params)
    elif len(combinations) != count:  # otherwise its parameters only print differently here
        raise Skip("this revision has no such parameters")
    benchmark.set_param_idx(index)
    return benchmark


def _set_up(benchmark: Any) -> None:
    """asv's `do_setup` only says that it skips. This keeps the reason."""
    reasons = []

    def noting(setup: Callable[..., object], *params: object) -> None:
        try:
            setup(*params)
        except NotImplementedError as error:
            reasons.append(str(error))
            raise

    setups = benchmark._setups
    benchmark._setups = [partial(noting, setup) for setup in setups]
    skipped = benchmark.do_setup()
    benchmark._setups = setups
    if skipped:
        raise Skip(next(filter(None, reasons), "the benchmark skips it"))


def _operation(benchmark: Any, case: Case, place: Place) -> Operation:
    from asv_runner.benchmarks.mark import SkipNotImplemented
    from asv_runner.benchmarks.timeraw import TimerawBenchmark

    params = benchmark._build_params()
    prepare = benchmark.redo_setup if benchmark._setups else None

    # After each setup, asv makes so many calls. All but the first find what the first has cached.
    number = max(1, benchmark.number) if prepare and case.timed else 1

    def several_calls() -> None:
        function = benchmark.func
        for _ in range(number):
            function(*params)

    def output() -> object:
        if prepare:
            prepare()
        try:
            first = last_value(benchmark.func, params)
            return first if number == 1 else [first, last_value(benchmark.func, params)]
        except SkipNotImplemented as error:
            raise Skip(str(error) or "the benchmark skips it") from None
        finally:
            place.imports.prove()

    def more_checks() -> dict[str, Callable[[], object]]:
        declared = getattr(_owner(benchmark), "output_checks", None)
        if declared and prepare:
            prepare()
        return declared(*params) if declared else {}

    operation = Operation(
        partial(benchmark.func, *params) if number == 1 else several_calls,
        prepare=prepare,
        number=number,
        first_checks=lambda: {"the measured call": output},
        last_checks=more_checks,
        close=benchmark.do_teardown,
        without_gc=True,  # as under timeit
    )
    if case.type == "memory":
        return replace(operation, size=partial(benchmark.run, *params))
    if not isinstance(benchmark, TimerawBenchmark):
        return operation
    prove_for_new_processes(place.side)
    timer, runs = benchmark._get_timer(*params), max(1, benchmark.number)
    return replace(
        operation,
        call=lambda: timer.timeit(runs),
        number=runs,
        times_itself=True,
        first_checks=dict,
    )
