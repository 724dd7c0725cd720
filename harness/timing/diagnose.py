"""Where the time of each batch goes, from the dataset to the end of the step."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from harness import system
from harness.loaders import LoaderError
from harness.loaders.introspection import copy_of, inner_loaders, is_torch_loader, setting
from harness.stages import Span, SpanLog, Tracer, tracing
from harness.timing import probes, render
from harness.timing.advice import verdict
from harness.timing.attribution import BatchCost, Stage, attribute, summarize
from harness.timing.benchmark import Timing, timing_of
from harness.timing.result import Result
from harness.timing.timer import BatchTimer, Wait

MAX_TRACE = 200_000

_REBUILT = (
    "The loader's workers were already running, so a rebuilt copy was measured. "
    "The memory includes the original's idle workers."
)
_CONSUMER_ONLY = (
    "This loader cannot be rebuilt with timers inside, so this is the consumer's side, with any "
    "stages of your own in this process. Give the DataLoader itself, not an iterator over it."
)
_CACHED = (
    "Almost nothing came from storage: the page cache served this run, unless the data is in "
    "memory or on a network. Data that does not fit in memory will be slower to read."
)


@dataclass(frozen=True)
class Usage(Result):
    """Of the whole process tree. The counts are over `batches`, which include the warm-up."""

    pss: int  # bytes, at the last batch
    page_faults: int
    storage_bytes: int
    from_cache: bool
    batches: int


@dataclass(frozen=True, repr=False)
class Report(Result):
    stages: dict[str, Stage]
    bottleneck: str | None  # None only when no batch was timed
    stall: float  # the share of the loop that is spent waiting for data
    verdict: str
    timing: Timing
    usage: Usage | None  # on Linux
    rebuilt: bool
    notes: list[str]  # how it was measured
    warnings: list[str]
    _spans: list[tuple[int, Span]]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, to open in Perfetto."""
        Path(path).write_text(json.dumps(render.chrome_trace(self._spans)))

    def __repr__(self) -> str:
        return render.report_text(self)

    def _repr_html_(self) -> str:
        return render.report_html(self)


def diagnose(
    loader: Iterable[Any],
    step: Callable[[Any], object] | None = None,
    n_batches: int | None = 50,
    n_warmup: int = 5,
    *,
    timeout: float | None = None,
) -> Report:
    """Time each stage of loading, inside the workers too, and say which costs most.

    `step` is called with every batch, those of the warm-up included, so it updates the model.
    The other arguments are those of `benchmark`. The loader and its dataset are left as they were.
    """
    if step is not None and not callable(step):
        raise LoaderError(f"step must be a function of a batch, not {step!r}.")
    costs: list[BatchCost] = []
    spans: deque[tuple[int, Span]] = deque(maxlen=MAX_TRACE)
    with ExitStack() as undo:
        before = _counters()
        tracer = undo.enter_context(tracing())
        twin, rebuilt = _instrumented(loader, undo)
        run_step = probes.timed_step(step, undo) if step is not None else None
        with BatchTimer(twin, n_batches, n_warmup, timeout) as timer:
            for wait in timer:
                if run_step:
                    run_step(timer.batch)
                log = _log_of(wait, tracer)
                costs.append(attribute(log, wait))
                spans.extend([(wait.number, span) for span in log.spans])
            usage = _usage(before, len(costs))  # while the workers are still there

    timed = [costs[wait.number] for wait in timer.timed]
    stages = summarize(timed)
    busy = sum(stages["step"].samples) if "step" in stages else 0
    timing = timing_of(timer, busy)
    worst, stall, words = None, float("nan"), "There is nothing to diagnose."
    if timed:
        worst = max(stages, key=lambda name: stages[name].cost)
        stall = sum(timing.batch_times) / (sum(timing.batch_times) + busy)
        workers = sum(setting(inner, "num_workers") for inner in inner_loaders(loader))
        words = verdict(stages, worst, workers, system.usable_cores())
    notes = [_REBUILT] if rebuilt else []
    if timed and "fetch" not in stages:
        notes.append(_CONSUMER_ONLY)
    warnings = timing.warnings + ([_CACHED] if usage and usage.from_cache else [])
    return Report(stages, worst, stall, words, timing, usage, rebuilt, notes, warnings, list(spans))


def _instrumented(loader: Any, undo: ExitStack) -> tuple[Any, bool]:
    """What to measure, and whether the original's workers were running. `undo` ends it all.

    A torch loader is copied, so that the original keeps its workers and its place.
    """
    inside = list(inner_loaders(loader))
    for inner in inside:
        if not (is_torch_loader(inner) and inner.num_workers):  # workers attach their own
            probes.attach(inner.dataset, undo)
    if not inside:
        probes.attach(loader, undo)  # it may be a dataset itself
    if not any(map(is_torch_loader, inside)):
        return loader, False

    from harness.timing.workers import instrument

    copies: dict[int, Any] = {}
    twin = copy_of(loader, copies)
    twins = [copies[id(one)] for one in inside if is_torch_loader(one) and id(one) in copies]
    running = [instrument(inner, undo) for inner in twins]
    return twin, any(running)


def _log_of(wait: Wait, tracer: Tracer) -> SpanLog:
    """What ended since the last batch, and what threads did for this one under `for_batch`."""
    log = tracer.take()
    if keys := tracer.waiting():
        log.merge(tracer.take(wait.position if wait.position in keys else keys[0]))
    return log


def _counters() -> list[int]:
    return [system.tree_faults(), *system.tree_reads()] if psutil.LINUX else []


def _usage(before: list[int], batches: int) -> Usage | None:
    if not before or not batches:
        return None
    faults, storage, read = (max(0, a - b) for a, b in zip(_counters(), before, strict=True))
    # Read calls miss memory maps, so a page for each batch is the least that counts as reading.
    from_cache = storage < max(read / 10, 4096 * batches)
    return Usage(system.tree_pss(), faults, storage, from_cache, batches)
