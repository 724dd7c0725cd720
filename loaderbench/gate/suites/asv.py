"""Any asv suite as it is. asv_runner finds the benchmarks, and sets them up."""

import importlib
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from loaderbench.cases import Case, Extras, Variables, may_match
from loaderbench.errors import Skip, explain
from loaderbench.folders import SUITE
from loaderbench.gate.sides import Side
from loaderbench.gate.suites import CannotRun, Listing, Place, scenarios, setup_cache
from loaderbench.gate.suites.calling import operation_of, owner_of
from loaderbench.operation import Operation

OWN_DATA = "this case has data of its own, and cannot use yours"
PATIENCE = 3  # times a case's time-out, since its calls are made twice and recorded


@dataclass(frozen=True)
class AsvSuite:
    """A folder of asv benchmarks, as the `Suite` of a gate."""

    folder: Path  # of the benchmarks. A relative one lies in each side's checkout
    extras: Extras = Extras()
    default_timeout: float = 60
    third_party: tuple[str, ...] = ()  # that every case imports
    library: tuple[str, ...] = ()  # modules of the side that the cases import only as they start
    data: Any = None  # in place of the suite's own, for classes that have `operation_for`
    generated: Path | None = None  # a folder into which cases put data on first use
    skips: Callable[[BaseException], Skip | None] | None = None  # as its base classes do under asv
    combinations: tuple[Variables, ...] = ((),)  # of the variables in asv's matrix
    project: str = "project"  # as asv.conf.json names it
    conf_dir: Path = SUITE
    declares_output: bool = False  # each class has `operation_for`, whose checks return all of it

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
        return self.third_party

    @property
    def runner(self) -> tuple[str, ...]:
        return ("asv_runner.discovery",)  # whose import reads every installed package's name

    def records_calls(self, case: Case) -> bool:
        """A case that reports a time or a size has no output, as the library may measure that."""
        return not (self.declares_output or case.is_scenario or case.is_measure)

    def caller_name(self, side: Side, file: str) -> str:
        folder = (side.folder / self.folder).resolve()
        is_inside = file.startswith(f"{folder}/")
        return file.removeprefix(f"{folder.parent}/") if is_inside else ""

    def timeout(self, case: Case | None) -> float:
        return PATIENCE * ((case and case.timeout) or self.default_timeout)

    def as_skip(self, error: BaseException) -> Skip | None:
        return self.skips(error) if self.skips else None

    def generation(self) -> int:
        folder = self.generated
        return folder.stat().st_mtime_ns if folder and folder.exists() else 0

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        """Import the modules that may hold a match, and list their benchmarks and scenarios."""
        folder = self._importable(place)
        cases: dict[str, Case] = {}
        broken: dict[str, str] = {}
        every, wanted = dict(_modules(folder, folder.name)), dict(_modules_for(folder, patterns))
        for module, file in wanted.items():
            try:
                for benchmark in _benchmarks_of(module):
                    if getattr(owner_of(benchmark), "compared", True):
                        cases |= {case.name: case for case in self._cases(benchmark, module)}
                cases |= {case.name: case for case in scenarios.cases_of(module)}
            except (Exception, SystemExit) as error:
                broken[str(file.relative_to(folder.parent))] = explain(error)
        place.imports.prove()
        passed_over = (str(every[module].relative_to(folder)) for module in every.keys() - wanted)
        return Listing(tuple(cases.values()), broken, tuple(sorted(passed_over)))

    def _cases(self, benchmark: Any, module: str) -> Iterator[Case]:
        """Yield a case for each combination of a benchmark's parameters."""
        from asv_runner.benchmarks.track import TrackBenchmark

        entry = vars(benchmark)
        if isinstance(benchmark, TrackBenchmark):  # it may give itself any type, for asv's pages
            entry = entry | {"type": "track"}
        timeouts = [one for one in (benchmark.timeout, benchmark.setup_cache_timeout) if one]
        combinations = [*itertools.product(*benchmark.params)]
        for index, params in enumerate(combinations):
            yield replace(
                Case.listed(entry, params, self.extras),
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
        """Set a scenario or a benchmark up, and return what the instruments measure."""
        for name, value in place.side.built_with.items():
            if dict(case.variables).get(name) != value:
                raise CannotRun(
                    f"it needs a build with another {name}, and a side is built only once. To "
                    "check it, name a configuration with only its variables, with --suite"
                )
        self._importable(place)
        if case.is_scenario:
            if self.data is not None:
                raise Skip(OWN_DATA)
            return scenarios.opened(case, place)
        benchmark = _benchmark_for(case)
        owner = owner_of(benchmark)
        if hasattr(owner, "operation_for"):
            return owner.operation_for(benchmark._current_params, self.data)
        if self.data is not None:
            raise Skip(OWN_DATA)
        if benchmark.setup_cache_key is not None:
            benchmark.set_cache(setup_cache.loaded(benchmark, place, case.variables))
        return operation_of(benchmark, case, place)

    def variables_of_asv(self, side: Side) -> dict[str, str]:
        """Return the variables that asv gives a benchmark, with this Python as its environment."""
        return {
            "ASV": "true",
            "ASV_PROJECT": self.project,
            "ASV_CONF_DIR": str(self.conf_dir),
            "ASV_ENV_NAME": f"existing-py{sys.executable.replace(os.sep, '_')}",
            "ASV_ENV_DIR": sys.prefix,
            "ASV_ENV_TYPE": "existing",
            "ASV_COMMIT": side.commit,
            "ASV_BUILD_DIR": str(side.folder / side.subfolder),
            "ASV_BUILD_CACHE_DIR": str(side.root),
            "PIP_USER": "false",
        }

    def _importable(self, place: Place) -> Path:
        """Give this process asv's import path, variables and folder.

        Return the benchmarks' folder.
        """
        from asv_runner._aux import update_sys_path

        folder = place.side.folder / self.folder
        os.environ.update(self.variables_of_asv(place.side))
        update_sys_path(str(folder))
        os.chdir(place.scratch)
        return folder


def _modules_for(folder: Path, patterns: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Yield the modules that may hold a match, since some suites take a minute to import whole."""
    sources = (file.read_bytes() for file in folder.rglob("*.py"))
    renames = any(re.search(rb"\bbenchmark_name\b", source) for source in sources)
    for module, file in _modules(folder, folder.name):
        inner = module.partition(".")[2]  # with which its benchmarks' names start
        if renames or not inner or may_match(f"{inner}.", patterns):
            yield module, file


def _modules(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of a package and of each module in it. Nothing is imported."""
    yield name, folder / "__init__.py"
    for module in pkgutil.iter_modules([str(folder)]):
        if module.ispkg:
            yield from _modules(folder / module.name, f"{name}.{module.name}")
        else:
            yield f"{name}.{module.name}", folder / f"{module.name}.py"


@cache
def _benchmarks_of(name: str) -> list[Any]:
    """Return asv's benchmarks of one module, without importing its submodules."""
    from asv_runner.discovery import disc_benchmarks

    module = importlib.import_module(name)
    search_path = vars(module).pop("__path__", None)  # by which asv would go on to its submodules
    try:
        found = [*disc_benchmarks(name)]
    finally:
        if search_path is not None:
            module.__path__ = search_path
    return found


def _benchmark_for(case: Case) -> Any:
    """Return asv's object for a case, set to the case's parameters."""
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
