"""How long a consumer waits for each batch of any iterable."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.timing import render
from harness.timing.result import Result
from harness.timing.timer import BatchTimer


@dataclass(frozen=True, repr=False)
class Timing(Result):
    """Times are in seconds. The rates are None where a batch does not show its size."""

    avg_time: float
    std_time: float
    p50_time: float
    p95_time: float
    p99_time: float
    first_batch_time: float
    items_per_second: float | None
    bytes_per_second: float | None
    batch_times: list[float]
    restart_times: list[float]
    warnings: list[str]

    def __repr__(self) -> str:
        return render.timing_text(self)


def benchmark(
    loader: Iterable[Any],
    n_batches: int | None = 100,
    n_warmup: int = 10,
    verbose: bool = False,
    *,
    timeout: float | None = None,
) -> Timing:
    """Time `n_batches` batches (None: one epoch), after `n_warmup` that are not timed.

    A loader that ends is restarted. That cost, up to the next batch, goes to `restart_times`.
    `verbose` prints each batch. A wait longer than `timeout` seconds raises TimeoutError.
    """
    with BatchTimer(loader, n_batches, n_warmup, timeout, verbose) as timer:
        for _ in timer:
            pass
    return timing_of(timer)


def timing_of(timer: BatchTimer, busy: float = 0) -> Timing:
    """`busy` is the time that the consumer spent on the timed batches, which the rates include."""
    timed = timer.timed
    times = [wait.seconds for wait in timed]
    known = np.array(times or [np.nan])
    p50, p95, p99 = np.percentile(known, [50, 95, 99]).tolist()
    return Timing(
        avg_time=float(known.mean()),
        std_time=float(known.std()),
        p50_time=p50,
        p95_time=p95,
        p99_time=p99,
        first_batch_time=timer.first_batch_time,
        items_per_second=_rate([wait.items for wait in timed], sum(times) + busy),
        bytes_per_second=_rate([wait.bytes for wait in timed], sum(times) + busy),
        batch_times=times,
        restart_times=[wait.seconds for wait in timer.waits if wait.restart],
        warnings=timer.notes,
    )


def _rate(amounts: Sequence[int | None], seconds: float) -> float | None:
    return sum(filter(None, amounts)) / seconds if seconds and None not in amounts else None
