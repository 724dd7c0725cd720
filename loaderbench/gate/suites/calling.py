"""Calling one benchmark in the way that asv_runner calls it.

The instruments need the set-up and the call apart, which asv_runner's `run` does not offer. So
the order of calls is repeated here, and a test holds it to that of real asv.
"""

import math
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from loaderbench.cases import Case, measured_in
from loaderbench.errors import Skip
from loaderbench.gate.sides.imports import prove_for_new_processes
from loaderbench.gate.suites import Place
from loaderbench.operation import Operation

THE_CALL = "the measured call"  # the name of a plain benchmark's one check of output
RETURNED = "what the benchmark returns"


def owner_of(benchmark: Any) -> Any:
    """Return the instance of the benchmark's class, or None for a function."""
    _, *instance, _ = benchmark._attr_sources
    return instance[0] if instance else None


def operation_of(benchmark: Any, case: Case, place: Place) -> Operation:
    """Set the benchmark up, and return what the instruments measure."""
    from asv_runner.benchmarks.timeraw import TimerawBenchmark

    _set_up(benchmark)
    place.imports.prove()
    if isinstance(benchmark, TimerawBenchmark):
        return _in_new_processes(benchmark, place)
    if case.is_measure:
        return _reporting_a_measure(benchmark, case, place)
    return _in_this_process(benchmark, case, place)


def _set_up(benchmark: Any) -> None:
    """Run `do_setup`, and keep the reason for a skip, which asv only prints."""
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


@contextmanager
def _checked_call(place: Place) -> Iterator[None]:
    """Around a call, turn asv's skip into ours, and check which copy of the library it imported."""
    from asv_runner.benchmarks.mark import SkipNotImplemented

    try:
        yield
    except SkipNotImplemented as error:
        raise Skip(str(error) or "the benchmark skips it") from None
    finally:
        place.imports.prove()


def _calls_between_hooks(benchmark: Any, case: Case) -> int:
    """Return how many calls asv makes before it runs `teardown` and `setup` again.

    0 is no fixed number. With a `setup`, asv runs both around every call. With only a `teardown`,
    it runs that after each sample, which has `number` calls if the benchmark sets that.
    """
    if benchmark._setups:
        return 1
    if not benchmark._teardowns:
        return 0
    return max(0, benchmark.number) if case.timed else 1


def _in_this_process(benchmark: Any, case: Case, place: Place) -> Operation:
    """Make the operation for a benchmark that is simply called, as most are."""
    params, in_a_row = benchmark._build_params(), _calls_between_hooks(benchmark, case)
    prepare = benchmark.redo_setup if in_a_row else None

    def several_calls() -> None:
        function = benchmark.func
        for _ in range(in_a_row):
            function(*params)

    def output() -> object:
        """Call the benchmark, and a timed one twice, since it may use what the first call kept."""
        for call in range(2 if case.timed else 1):
            if prepare and call % in_a_row == 0:
                prepare()
            with _checked_call(place):
                value = benchmark.func(*params)
            if case.type == "track":
                return value
            if place.recorder and value is not None:
                place.recorder.note(RETURNED, value)
        return None

    def more_checks() -> dict[str, Callable[[], object]]:
        """Return the further checks that the benchmark's class declares, if any."""
        declared = getattr(owner_of(benchmark), "output_checks", None)
        if declared and prepare:
            prepare()
        return declared(*params) if declared else {}

    operation = Operation(
        several_calls if in_a_row > 1 else partial(benchmark.func, *params),
        prepare=prepare,
        number=max(1, in_a_row),
        first_checks=lambda: {THE_CALL: output},
        last_checks=more_checks,
        close=benchmark.do_teardown,
        without_gc=case.timed,  # as under timeit
    )
    if case.type == "memory":
        return replace(operation, size=partial(benchmark.run, *params))
    if case.timed and benchmark.timer is not timeit.default_timer:
        return replace(operation, timer=benchmark.timer)
    return operation


def _in_new_processes(benchmark: Any, place: Place) -> Operation:
    """Make the operation for a `timeraw_` benchmark, which starts a Python for each sample."""
    prove_for_new_processes(place.side)
    timer, runs = benchmark._get_timer(*benchmark._build_params()), max(1, benchmark.number)

    def with_no_output() -> None:
        timer.timeit(1)

    return Operation(
        lambda: timer.timeit(runs),
        number=runs,
        times_itself=True,
        first_checks=lambda: {THE_CALL: with_no_output},
        close=benchmark.do_teardown,
    )


def _reporting_a_measure(benchmark: Any, case: Case, place: Place) -> Operation:
    """Make the operation for a `track_` benchmark whose value is a time or a size."""
    found = measured_in(case.unit)
    assert found

    def measure() -> float:
        """Call the benchmark, and return its value in seconds or in bytes."""
        with _checked_call(place):
            value = benchmark.do_run()
        try:
            number = float(median(value["samples"]) if isinstance(value, dict) else value)
        except (TypeError, ValueError, KeyError):
            raise TypeError(f"it returns {value!r:.60}, and not a number of {case.unit}") from None
        if math.isnan(number):  # which is how asv stores a skip
            raise Skip("the benchmark returns NaN")
        if math.isinf(number):
            raise ValueError(f"it returns {number}, and not a number of {case.unit}")
        return number * found[1]

    def with_no_output() -> None:
        measure()

    return Operation(
        measure,
        times_itself=True,
        first_checks=lambda: {THE_CALL: with_no_output},
        close=benchmark.do_teardown,
    )
