"""How long a consumer waits for each batch of any iterable."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from loaderbench.loaders.state import DeclaredState
from loaderbench.timing.consumer import InTurn
from loaderbench.timing.recorder import Detail, Recorder, Wait
from loaderbench.timing.render import wrapped
from loaderbench.timing.result import Result
from loaderbench.timing.series import Series
from loaderbench.timing.timer import BatchTimer
from loaderbench.units import duration, number, plural, size

# Two measurements at once would disturb each other's times, and put back each other's state.
one_at_a_time = threading.RLock()

_SIZED_SHARE = 0.8  # of the batches must show their size for a rate. An epoch's last may not


@dataclass(frozen=True, repr=False)
class Timing(Result):
    """How long a consumer waited for batches, in seconds.

    The rates are None where a batch does not show its size.
    """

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
        return wrapped([*timing_lines(self), *(f"Warning: {note}" for note in self.warnings)])


def timing_lines(timing: Timing, batches: int = 0) -> list[str]:
    """Describe the waits and the rates. `batches` is their number, if not all were kept."""
    lines = ["No batch was timed."]
    if timing.batch_times:
        lines = [
            f"{plural(batches or len(timing.batch_times), 'batch')}: waited "
            f"{duration(timing.avg_time)} ± {duration(timing.std_time)} for each (median "
            f"{duration(timing.p50_time)}, p95 {duration(timing.p95_time)}, p99 "
            f"{duration(timing.p99_time)})"
        ]
    facts = []
    if timing.items_per_second is not None:
        facts.append(f"{number(timing.items_per_second)} items/s")
    if timing.bytes_per_second is not None:
        facts.append(f"{size(timing.bytes_per_second)}/s")
    if timing.first_batch_time >= 0:
        facts.append(f"first batch after {duration(timing.first_batch_time)}")
    if count := len(timing.restart_times):
        facts.append(f"{plural(count, 'restart')} of {duration(sum(timing.restart_times) / count)}")
    return [*lines, ", ".join(facts)] if facts else lines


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
    The global random generators and the loader's declared state are put back afterwards.
    """
    loader = InTurn.if_several(loader)
    timer = BatchTimer(loader, Recorder(Detail.WAITS), n_batches, n_warmup, timeout, verbose)
    with one_at_a_time, DeclaredState(loader), timer:
        for _ in timer:
            pass
    waits = Waits()
    for wait in timer.timed:
        waits.add(wait)
    restarts = [wait.seconds for wait in timer.waits if wait.restart]
    return waits.timing(timer.first_batch_time, restarts, timer.notes)


class Waits:
    """Collects the waits for timed batches. Only the latest `window` are kept one by one."""

    def __init__(self, window: int | None = None) -> None:
        self.seconds, self.numbers = Series(window), Series(window)
        self._items, self._bytes = _Rate(), _Rate()

    def add(self, wait: Wait, step: float = 0) -> None:
        """Count a wait. The rates include the seconds of its `step`."""
        self.seconds.add(wait.seconds)
        self.numbers.add(wait.number)
        self._items.add(wait.items, wait.seconds + step)
        self._bytes.add(wait.bytes, wait.seconds + step)

    @property
    def batch_bytes(self) -> float:
        """Return the mean size of a batch, or 0 if it is not known."""
        return self._bytes.amount / max(1, self._bytes.count)

    def timing(self, first: float, restarts: list[float], notes: list[str]) -> Timing:
        """Sum the waits up, with the seconds to the `first` batch and of the `restarts`."""
        times, count = self.seconds, self.seconds.count
        p50, p95, p99 = times.percentiles(50, 95, 99)
        rates = self._items.of(count), self._bytes.of(count)
        return Timing(
            times.mean, times.std, p50, p95, p99, first, *rates, list(times.recent), restarts, notes
        )


@dataclass
class _Rate:
    """Adds up the items or the bytes of the batches that show them, and their seconds."""

    count: int = 0
    amount: int = 0
    seconds: float = 0

    def add(self, amount: int | None, seconds: float) -> None:
        if amount is not None:
            self.count, self.amount = self.count + 1, self.amount + amount
            self.seconds += seconds

    def of(self, batches: int) -> float | None:
        """Return the amount a second, or None if too few of the `batches` showed theirs."""
        return (
            self.amount / self.seconds
            if self.seconds and self.count >= _SIZED_SHARE * batches
            else None
        )
