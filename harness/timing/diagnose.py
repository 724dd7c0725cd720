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

from harness.loaders.cores import usable_cores
from harness.timing import memory, render
from harness.timing.accounts import Account, Stage, account, summarize
from harness.timing.benchmark import Timing, timing_of
from harness.timing.feed import BadArgument, Feed, Wait, check
from harness.timing.members import members, setting
from harness.timing.rebuild import rebuild
from harness.timing.record import Record
from harness.timing.stages import Ledger, Recording, Span, recording
from harness.timing.step import timed_step
from harness.timing.trace import chrome_trace
from harness.timing.verdict import verdict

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
class Usage(Record):
    """Of the whole process tree. The counts are over `batches`, which include the warm-up."""

    pss: int  # bytes, at the last batch
    page_faults: int
    storage_bytes: int
    from_cache: bool
    batches: int


@dataclass(frozen=True, repr=False)
class Report(Record):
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
        Path(path).write_text(json.dumps(chrome_trace(self._spans)))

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
    check(loader, n_batches, n_warmup, timeout)
    if step is not None and not callable(step):
        raise BadArgument(f"step must be a function of a batch, not {step!r}.")
    accounts: list[Account] = []
    spans: deque[tuple[int, Span]] = deque(maxlen=MAX_TRACE)
    with ExitStack() as undo:
        before = _counters()
        record = undo.enter_context(recording())
        twin, rebuilt = rebuild(loader, undo)
        run_step = timed_step(step, undo) if step is not None else None
        with Feed(twin, n_batches, n_warmup, timeout) as feed:
            for wait in feed:
                if run_step:
                    run_step(feed.batch)
                ledger = _ledger_of(wait, record)
                accounts.append(account(ledger, wait))
                spans.extend([(wait.number, span) for span in ledger.spans])
            usage = _usage(before, len(accounts))  # while the workers are still there

    timed = [accounts[wait.number] for wait in feed.timed]
    stages = summarize(timed)
    busy = sum(stages["step"].samples) if "step" in stages else 0
    timing = timing_of(feed, busy)
    worst, stall, words = None, float("nan"), "There is nothing to diagnose."
    if timed:
        worst = max(stages, key=lambda name: stages[name].cost)
        stall = sum(timing.batch_times) / (sum(timing.batch_times) + busy)
        workers = sum(setting(member, "num_workers") for member in members(loader))
        words = verdict(stages, worst, workers, usable_cores())
    notes = [_REBUILT] * rebuilt + [_CONSUMER_ONLY] * (bool(timed) and "fetch" not in stages)
    warnings = timing.warnings + [_CACHED] * bool(usage and usage.from_cache)
    return Report(stages, worst, stall, words, timing, usage, rebuilt, notes, warnings, list(spans))


def _ledger_of(wait: Wait, record: Recording) -> Ledger:
    """What ended since the last batch, and what threads did for this one under `for_batch`."""
    ledger = record.take()
    if keys := record.waiting():
        ledger.merge(record.take(wait.position if wait.position in keys else keys[0]))
    return ledger


def _counters() -> list[int]:
    return [memory.tree_faults(), *memory.tree_reads()] if psutil.LINUX else []


def _usage(before: list[int], batches: int) -> Usage | None:
    if not before or not batches:
        return None
    faults, storage, read = (max(0, a - b) for a, b in zip(_counters(), before, strict=True))
    # Read calls miss memory maps, so a page for each batch is the least that counts as reading.
    from_cache = storage < max(read / 10, 4096 * batches)
    return Usage(memory.tree_pss(), faults, storage, from_cache, batches)
