"""The instrument for memory and open files, with the limits beyond which a rise is worse."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from loaderbench.gate.instruments import batches, memory, output
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.instruments.memory import MemoryUsage
from loaderbench.gate.verdicts import Measure, Resources, Verdict, Worsening
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Pair, Task
from loaderbench.units import size


class Limit(NamedTuple):
    """A figure is worse if it rises by more than both of these."""

    share: float  # of the case's own figure on the base
    amount: float  # so that a small rise from next to nothing does not count

    def is_exceeded(self, rise: float, base: float) -> bool:
        return rise > max(self.share * base, self.amount)


LIMITS = {
    "peak": Limit(0.2, 30e6),  # bytes. A process's peak varies by some MB from run to run
    "growth": Limit(0.5, 1000),  # bytes a call
    "files": Limit(0.5, 32),  # open at once
    "file_growth": Limit(0.5, 0.04),  # files a call, which is one in 25 calls
    "size": Limit(0.1, 64),  # bytes of an object, whose size does not vary between runs
}
REPEATS = 2  # further pairs of processes that must show a rise, since one may be chance
LENGTH = 3  # times as many calls in those, so that a cache has time to stop growing
# For each figure: a label for the table, a sentence on base and head, and how to print a value.
_WORDS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "peak": ("more memory", "peak memory rose from {} to {}", size),
    "growth": ("leaks memory", "memory grows by {1} with each call, against {0}", size),
    "files": ("more open files", "it holds {1} files open, against {0}", "{:,.0f}".format),
    "file_growth": ("leaks files", "open files grow by {1} a call, against {0}", "{:.2g}".format),
    "size": ("larger object", "its object grew from {} to {} bytes", "{:,.0f}".format),
}


class ResourcesInstrument(Instrument[MemoryUsage]):
    """Measures the peak of memory and of open files, and how they grow with each call."""

    reading_type, stage = MemoryUsage, "resources"

    def measure(self, case: OpenCase) -> MemoryUsage | None:
        return _usage(case, length=1)

    def judge(
        self, verdict: Verdict, readings: Pair[MemoryUsage], tasks: Pair[Task], worker: Worker
    ) -> Verdict:
        """Compare each figure with its limit. A rise counts only if further runs show it too."""
        runs = [readings]
        for _ in range(REPEATS):
            if any(_compared(figure, runs).verdict == "worse" for figure in LIMITS):
                worker.progress(f"Measuring the memory of {verdict.name} again")
                plain = [replace(task, probes="", records=False) for task in tasks]
                base, head = worker.call(pool.each, plain, Call(_observe_longer))
                if isinstance(base, MemoryUsage) and isinstance(head, MemoryUsage):
                    runs.append((base, head))  # a large leak may not survive them
        measures = {figure: _compared(figure, runs) for figure in LIMITS}
        worse = [_worded(figure, one) for figure, one in measures.items() if one.verdict == "worse"]
        return replace(
            verdict,
            resources=Resources(**measures),
            memory=(readings[0].peak, readings[1].peak),
            worsenings=(*verdict.worsenings, *worse),
        )


def _compared(figure: str, runs: Sequence[Pair[MemoryUsage]]) -> Measure:
    """Set head's lowest value of a figure against the base's highest, over all runs."""
    old = max(getattr(base, figure) for base, _ in runs)
    new = min(getattr(head, figure) for _, head in runs)
    own = old - runs[0][0].inherited if figure == "peak" else old
    return Measure(old, new, "worse" if LIMITS[figure].is_exceeded(new - old, own) else "same")


def _worded(figure: str, measure: Measure) -> Worsening:
    label, sentence, printed = _WORDS[figure]
    return Worsening("memory", label, sentence.format(printed(measure.base), printed(measure.head)))


def _observe_longer(case: OpenCase) -> MemoryUsage:
    """Set the case up, and measure only its memory, over more calls than the first time."""
    case.inherited_bytes = memory.held()
    case.step(case.start_seeded)
    for name in case.step(lambda: case.first_checks):  # which fills any cache of them
        case.step(output.run, case, name)
    case.step(batches.read, case)
    usage = _usage(case, LENGTH)
    case.end_steps()
    return usage


def _usage(case: OpenCase, length: int) -> MemoryUsage:
    """Measure the memory and files, over `length` times the usual number of calls.

    A user's loader with workers is also measured with none, where a small leak shows too.
    """
    usage = case.step(memory.measure, case, case.operation, case.inherited_bytes, length)
    with suppress(Exception):  # the dataset may count on being in a worker
        if alone := case.step(lambda: case.without_workers):
            exact = case.step(memory.measure, case, alone, case.inherited_bytes, length)
            return replace(
                usage,
                growth=max(usage.growth, exact.growth),
                file_growth=max(usage.file_growth, exact.file_growth),
            )
    return usage
