"""One session of pytest in a fork, whose tests are run one by one as they are asked for.

`pytest.main` would keep control until its last test. So the session is started as `main` starts
it, and each test then goes through pytest's own hook, with every plugin and fixture.
"""

import inspect
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Literal

import pytest
from _pytest.config import ConftestImportFailure, _prepareconfig

from loaderbench import clock
from loaderbench.cases import Case, Extras
from loaderbench.errors import UserError, explain
from loaderbench.gate.calls.stopwatch import CallStopwatch
from loaderbench.undisturbed import read_clocks

# pytest's rewriting of assertions would bypass ours, and its capture would hide what a call prints.
_ARGUMENTS = "--assert=plain", "--capture=no", "--tb=native", "-qq"
# The project's options that would leave tests out, shuffle them, or measure them in our place.
_OVERRIDDEN: dict[str, Any] = {
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "stepwise", "usepdb", "trace"], False),
    **dict.fromkeys(["benchmark_skip", "benchmark_only", "benchmark_enable", "codspeed"], False),
    **{"benchmark_disable": True, "cov_source": [], "maxfail": 0, "dist": "no"},
    **{"randomly_reorganize": False, "random_order_enabled": False},
}
_BENCHMARK_PLUGINS = {"pytest_benchmark", "pytest_codspeed"}
_BENCHMARK_NAMES = "benchmark", "codspeed_benchmark"  # of their fixtures, and of their markers
LONGEST_LOOP = 0.1  # seconds for which a benchmark's function is repeated in one run of its test

Wrapper = Generator[None, Any, None]


@dataclass
class Ran:
    """How one run of a test has ended."""

    status: Literal["passed", "failed", "skipped", "absent"] = "passed"
    reason: str = ""
    error: BaseException | None = None
    is_set_up: bool = False  # it was collected, and its fixtures were made
    # Its timed part by the wall clock, and by the CPU's. That is None if the test has waited.
    wall: float = 0
    cpu: float | None = None


class PytestSession:
    """Collects the tests of the checkout `top` that have these files and ids, or with None all."""

    stopwatch: CallStopwatch | None = None

    def __init__(
        self, top: Path, folder: Path, scratch: Path, tests: Collection[tuple[str, str]] | None
    ):
        self._top, self._files = top, None if tests is None else {file for file, _ in tests}
        self._folders = {str(parent) for file in self._files or () for parent in Path(file).parents}
        self._functions = {_without_parameters(name) for _, name in tests or ()}
        self._collectors: dict[str, tuple[str, Ran]] = {}  # the file and ending of each, by its id
        self._ran, self._error = Ran(), None
        self._loop = self._began = 0.0
        self._benchmarked: tuple[float, float | None] | None = None
        self._patched: set[type] = set()
        os.chdir(top / folder)
        sys.argv[:] = ["pytest"]
        warnings.resetwarnings()  # the worker ignores all
        places = f"--rootdir={top / folder}", f"--confcutdir={top}", f"--basetemp={scratch}/t"
        os.environ["PYTEST_VERSION"] = pytest.__version__
        try:
            config = _prepareconfig([*_ARGUMENTS, *places], [self])
            vars(config.option).update(_OVERRIDDEN)
            self._session = pytest.Session.from_config(config)
            config._do_configure()
            config.hook.pytest_sessionstart(session=self._session)
            config.hook.pytest_collection(session=self._session)
        except ConftestImportFailure as error:
            raise error.__cause__ or error from None
        except pytest.UsageError as error:
            raise UserError(
                f"pytest cannot start: {explain(error)}. Install the plugins that the tests need."
            ) from None
        self._items = {item.nodeid: item for item in self._session.items}
        self._variants: dict[str, list[pytest.Item]] = defaultdict(list)
        for name, item in self._items.items():
            self._variants[_without_parameters(name)].append(item)

    def cases(self, extras: Extras) -> Iterator[Case]:
        """Yield a case for each test, and for each file that fails or is skipped as a whole."""
        for name, (file, ran) in self._collectors.items():
            if ran.status != "passed":
                yield Case(name, type="opaque test", module=file)
        places = {item: at for same in self._variants.values() for at, item in enumerate(same)}
        for name, item in self._items.items():
            tolerance, threshold = extras.allowed_for(name)
            yield Case(
                name,
                type=_type_of(item),
                module=os.path.relpath(item.path, self._top),
                position=(places[item], len(self._variants[_without_parameters(name)])),
                tolerance=tolerance,
                threshold=threshold,
            )

    def run(
        self, case: Case, following: Case | None = None, repeats: bool = False, loop: float = 0
    ) -> Ran:
        """Run a test, and keep the fixtures that it shares with the `following` one.

        If it `repeats`, all but its own are kept. A benchmark's function is called again for at
        least `loop` seconds.
        """
        if not (item := self._item_for(case)):
            return self._without_an_item(case.benchmark)
        next_item: Any = item.parent if repeats else following and self._item_for(following)
        with suppress(Exception):  # an error in ending an earlier test's fixtures is not this one's
            self._session._setupstate.teardown_exact(item)
        self._ran, self._loop, self._began = Ran(), loop, clock.now()
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
        except (KeyboardInterrupt, pytest.exit.Exception) as error:
            return Ran("failed", "it ends the session", error)
        return self._ran

    def _item_for(self, case: Case) -> pytest.Item | None:
        """Find a test by its id, or else by its position, since an id may hold a random number."""
        variants, (index, count) = (
            self._variants[_without_parameters(case.benchmark)],
            case.position,
        )
        return self._items.get(case.benchmark) or (
            variants[index] if len(variants) == count else None
        )

    def _without_an_item(self, name: str) -> Ran:
        """Return what has become of the file or folder of a test that was not collected."""
        for collector, (_, ran) in self._collectors.items():
            is_above = collector in ("", ".") or name.startswith((f"{collector}:", f"{collector}/"))
            if collector == name or (is_above and ran.status != "passed"):
                return ran
        return Ran("absent", "this revision has no such test")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Wrapper:
        vars(early_config.known_args_namespace).update(_OVERRIDDEN)  # pytest-cov starts this early
        yield

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        path = os.path.relpath(collection_path, self._top)
        return None if self._files is None or path in self._files or path in self._folders else True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> list[Any] | None:
        """Pass over a test function that is not asked for. It may have thousands of parameters."""
        is_other = self._files is not None and f"{collector.nodeid}::{name}" not in self._functions
        is_a_test = is_other and inspect.isfunction(obj) and collector.istestfunction(obj, name)
        return [] if is_a_test else None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        report = (yield).get_result()
        ran = Ran(report.outcome, _reason_of(report), is_set_up=report.passed)
        if ran.status != "passed" or collector.nodeid not in self._collectors:
            self._collectors[collector.nodeid] = os.path.relpath(collector.path, self._top), ran

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        if isinstance(node, pytest.Collector) and node.nodeid in self._collectors:
            error = call.excinfo.value
            while isinstance(error, node.CollectError | ConftestImportFailure) and error.__cause__:
                error = error.__cause__
            self._collectors[node.nodeid][1].error = error

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Wrapper:
        is_code = isinstance(item, pytest.Function)  # a doctest's error says nothing by itself
        yield
        self._error = call.excinfo.value if call.excinfo and is_code else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note the first failure of a test, or else its skip. An expected failure is a skip."""
        ran = self._ran
        ran.is_set_up |= report.when == "setup" and report.passed
        is_a_part = hasattr(report, "context")  # a subtest, whose skip leaves the rest to run
        if ran.status != "failed" and (report.failed or (report.skipped and not is_a_part)):
            ran.status, ran.reason, ran.error = report.outcome, _reason_of(report), self._error

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        """Time what a test hands to `benchmark`, or else its calls, or else all of it."""
        fixtures = getattr(item, "funcargs", {})
        for kind in {type(fixtures.get(name)) for name in _BENCHMARK_NAMES} - self._patched:
            if kind.__module__.partition(".")[0] in _BENCHMARK_PLUGINS:
                self._time_the_targets_of(kind)
        if stopwatch := self.stopwatch:
            stopwatch.restart()
        self._benchmarked, start = None, read_clocks()
        yield
        end, ran = read_clocks(), self._ran
        ran.wall, ran.cpu = end.wall - start.wall, end.undisturbed_since(start)
        if self._benchmarked:
            ran.wall, ran.cpu = self._benchmarked
        elif stopwatch and stopwatch.wall and not _is_async(item):
            ran.wall, ran.cpu = stopwatch.wall, ran.cpu and stopwatch.cpu

    def _time_the_targets_of(self, fixture: Any) -> None:
        """Have the class of a `benchmark` fixture hand us its function. Its own timing is off."""
        self._patched.add(fixture)
        call, pedantic = fixture.__call__, fixture.pedantic

        def calling(own: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call(own, self._timed(target, may_repeat=True), *args, **kwargs)

        def calling_pedantically(own: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            may_repeat = kwargs.get("iterations", 1) > 1
            return pedantic(own, self._timed(target, may_repeat), *args, **kwargs)

        fixture.__call__, fixture.pedantic = calling, calling_pedantically

    def _timed(self, target: Callable[..., Any], may_repeat: bool) -> Callable[..., Any]:
        """Wrap a benchmark's function. It is repeated for as long as it took to get to it."""

        @wraps(target)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start, calls, more = read_clocks(), 0, 1
            seconds = min(max(self._loop, start.wall - self._began), LONGEST_LOOP)
            while more:
                for _ in range(more):
                    value = target(*args, **kwargs)
                calls += more
                is_done = not (may_repeat and self._loop) or clock.now() - start.wall > seconds
                more = 0 if is_done else calls
            end = read_clocks()
            cpu = end.undisturbed_since(start)
            self._benchmarked = (end.wall - start.wall) / calls, cpu and cpu / calls
            return value

        return timed


def _without_parameters(name: str) -> str:
    file, _, inner = name.partition("::")
    return f"{file}::{inner.partition('[')[0]}"


def _is_async(item: Any) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(getattr(item, "function", None) or print))


def _type_of(item: pytest.Item) -> str:
    """Return the `Case.type` of a test.

    Hypothesis takes constants from the library's source, so its examples differ between the sides.
    """
    if not isinstance(item, pytest.Function) or hasattr(item.function, "is_hypothesis_test"):
        return "opaque test"
    fixtures = item.fixturenames if _BENCHMARK_PLUGINS & sys.modules.keys() else ()
    is_a_benchmark = any(
        one in fixtures or item.get_closest_marker(one) for one in _BENCHMARK_NAMES
    )
    return "benchmark test" if is_a_benchmark else "test"


def _reason_of(report: Any) -> str:
    """Return a report's own words on a skip, or the last of its words on a failure."""
    if hasattr(report, "wasxfail"):
        return "it is expected to fail"
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return " ".join(" ".join(report.longreprtext.splitlines()[-6:]).split())
