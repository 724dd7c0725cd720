"""Timing a given number of batches: the warm-up, restarts of the loader, and progress."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

from loaderbench import clock
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import inner_loaders, setting
from loaderbench.timing.consumer import Consumer, Sizer, length_of
from loaderbench.timing.recorder import Recorder, Wait
from loaderbench.timing.timeouts import Stuck, dead_worker

_LONGEST_TIMEOUT = 1e9  # seconds. The system's timers refuse much more
_DRAINED = 2  # times the prefetched batches. In a shorter run, half of the waits are for those
_ADVISED = 5  # times the prefetched batches, in which they are only a fifth
_PROGRESS_AFTER = 1  # seconds, so that a short run shows none
_PROGRESS_EVERY = 0.25  # seconds: often enough to look alive


class BatchTimer(AbstractContextManager["BatchTimer"]):
    """Takes the wanted number of batches from a loader, and restarts it where it ends.

    Within `with`, a loop over it yields a Wait for every batch, and `batch` is that batch. Its
    `notes` are given as warnings at the end.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        recorder: Recorder,
        n_batches: int | None,
        n_warmup: int,
        timeout: float | None,
        verbose: bool = False,
    ) -> None:
        check_arguments(loader, n_batches, n_warmup, timeout)
        self.waits: list[Wait] = []
        self.first_batch_time = float("nan")
        self.notes: list[str] = []
        self._consumer, self._verbose = Consumer(loader, recorder, timeout), verbose
        self.length = length_of(loader)
        self._one_epoch = n_batches is None
        self._wanted = self.length if n_batches is None else n_batches
        self._warmup = n_warmup if self._wanted is None else min(n_warmup, self._wanted)
        self._inner = list(inner_loaders(loader))
        self._sizer = Sizer(loader)
        self._progress = _Progress()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._progress.clear()
        self._consumer.__exit__(kind, error, traceback)
        if error is None:
            for note in self.notes:
                warnings.warn(note, RuntimeWarning, stacklevel=3)

    @property
    def batch(self) -> Any:
        return self._consumer.batch

    @property
    def timed(self) -> list[Wait]:
        """List the waits that count, which are those of neither the warm-up nor a restart."""
        return [wait for wait in self.waits[self._warmup :] if not wait.restart]

    def __iter__(self) -> Iterator[Wait]:
        if self._wanted == 0:
            self.notes.append("n_batches is 0, so nothing was timed.")
            return
        timed = restarts = 0
        while self._wanted is None or timed < self._wanted:
            wait = self._next_batch()
            if wait is None:
                self._ran_out()
                break
            wait.items, wait.bytes = self._sizer.of(self.batch)
            self.waits.append(wait)
            restarts = restarts + 1 if wait.restart else 0
            label = "restart" if wait.restart else "warm-up"
            if wait.number >= self._warmup and not wait.restart:
                timed += 1
                label = f"batch {timed}"
            if self._verbose:
                print(f"{label}: {wait.seconds * 1e3:.3f} ms", flush=True)
            else:
                self._progress.show(timed, self._wanted)
            yield wait
            if restarts > 1 and restarts >= (self._wanted or 0):
                self.notes.append(
                    "The loader has one batch an epoch, so each wait is in restart_times. "
                    "Time it with more data or a smaller batch."
                )
                break
        self._check_prefetch()

    def time_a_start(self) -> float | None:
        """Return the seconds from `iter(loader)` to the first batch of one more epoch."""
        self._consumer.leave_epoch()
        wait = self._next_batch()
        return wait.seconds if wait else None

    def _next_batch(self) -> Wait | None:
        """Wait for a batch, in a new epoch if this one is over. Return None if none comes."""
        wait = self._next_or_end()
        asked = wait.start - wait.starting
        if wait.ends_epoch:  # this may also be an epoch that an earlier loop left unfinished
            if self._wanted is None and wait.position:  # now we know how long an epoch is
                self._wanted, self._warmup = wait.position, min(self._warmup, wait.position)
            wait = self._next_or_end()
            if wait.ends_epoch:
                return None
            wait.restart = bool(self.waits)
        wait.number = len(self.waits)
        if self.waits:
            wait.start = asked
        else:
            self.first_batch_time = (wait.end - asked) / 1e9
        return wait

    def _next_or_end(self) -> Wait:
        """Wait once. An error that follows the last batch is taken as the end of the epoch."""
        try:
            return self._consumer.next()
        except Exception as error:
            is_past_the_end = self._consumer.position == self.length
            if not is_past_the_end or isinstance(error, Stuck) or dead_worker(error):
                raise
            note = (
                f"The loader raised {type(error).__name__} after its last batch, "
                "which was taken as the end of the epoch."
            )
        if note not in self.notes:
            self.notes.append(note)
        self._consumer.leave_epoch()
        self._consumer.wait.ends_epoch = True
        return self._consumer.wait

    def _ran_out(self) -> None:
        """Note that no more batches come, and time at least half of those that did."""
        count = len(self.waits)
        self._warmup = min(self._warmup, count // 2)
        if not count:
            self.notes.append("The loader is empty, so nothing was timed.")
        elif not self._one_epoch:
            self.notes.append(
                f"The loader ran out after {count} batches and cannot be restarted, "
                f"so {len(self.timed)} were timed, not {self._wanted}."
            )

    def _check_prefetch(self) -> None:
        """Note if the run was so short that most batches were ready beforehand."""
        ahead = sum(
            setting(one, "num_workers") * setting(one, "prefetch_factor", 2) for one in self._inner
        )
        if 0 < len(self.timed) < _DRAINED * ahead:
            self.notes.append(
                f"Only {len(self.timed)} batches were timed and up to {ahead} are prefetched, so "
                f"the run mostly drained the prefetch queue. Time at least {_ADVISED * ahead}."
            )


def check_arguments(
    loader: Any, n_batches: int | None, n_warmup: int, timeout: float | None
) -> None:
    """Raise a LoaderError unless these are something to loop over, counts and seconds."""
    if not any(hasattr(type(loader), name) for name in ("__iter__", "__getitem__")):
        hint = "Call it first." if callable(loader) else "Give something that yields batches."
        raise LoaderError(f"cannot loop over a {type(loader).__name__}. {hint}")
    for name, count in ("n_batches", 0 if n_batches is None else n_batches), ("n_warmup", n_warmup):
        if not isinstance(count, Integral) or count < 0:
            raise LoaderError(f"{name} must be a whole number, 0 or more, not {count!r}.")
    if timeout is not None and not 0 < timeout < _LONGEST_TIMEOUT:
        raise LoaderError(f"timeout must be a positive number of seconds, not {timeout!r}.")


class _Progress:
    """Shows a line on the terminal, between batches: a thread would disturb the times."""

    def __init__(self) -> None:
        is_a_terminal = sys.stderr and sys.stderr.isatty()
        self._due = clock.monotonic() + _PROGRESS_AFTER if is_a_terminal else None
        self._shown = False

    def show(self, done: int, total: int | None) -> None:
        if self._due is not None and clock.monotonic() > self._due:
            self._due, self._shown = clock.monotonic() + _PROGRESS_EVERY, True
            print(f"\rtimed {done} of {total or '?'} batches", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
