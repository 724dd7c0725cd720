"""The consumer's loop: warm-up, restarts and the time that it waits for each batch."""

import sys
import time
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from loaderbench.batches import is_tensor, leaves, size_of
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import inner_loaders, setting
from loaderbench.stages import now, stage
from loaderbench.timing.timeouts import Stuck, dead_worker, within


@dataclass(slots=True)
class Wait:
    """The wait for one batch, with its start and end in ns."""

    number: int  # in the run
    position: int  # in this pass over the loader
    start: int
    end: int
    restart: bool
    items: int | None = None
    bytes: int | None = None

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


def uses_cuda() -> bool:
    return (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized()


def cuda_devices(batch: Any) -> set[Any]:
    found = leaves(batch, repeats=0) if uses_cuda() else ()
    return {leaf.device for _, leaf in found if is_tensor(leaf) and leaf.is_cuda}


def finish_cuda(devices: Collection[Any]) -> None:
    """Wait for these devices, or else the current one.

    Only for their current streams: a loader may be copying ahead on another.
    """
    for device in devices or ([None] if uses_cuda() else []):
        sys.modules["torch"].cuda.current_stream(device).synchronize()


class InTurn:
    """A dict or list of loaders, as one loader that takes a batch from each in turn."""

    def __init__(self, loaders: list[Any], names: list[Any]) -> None:
        self.loaders, self.names = loaders, names

    @staticmethod
    def if_several(loader: Any) -> Any:
        if not isinstance(loader, dict | list | tuple):
            return loader
        parts = loader.values() if isinstance(loader, dict) else loader
        loaders = []
        for part in map(InTurn.if_several, parts):
            if next(inner_loaders(part), None) is None:
                return loader
            loaders.append(part)
        names = [*loader] if isinstance(loader, dict) else []
        return InTurn(loaders, names) if loaders else loader

    def __len__(self) -> int:
        return sum(map(len, self.loaders))

    def __iter__(self) -> Iterator[Any]:
        running = deque(map(iter, self.loaders))
        while running:
            batches = running.popleft()
            for batch in islice(batches, 1):
                running.append(batches)
                yield batch


class Sizer:
    """Counts the items and the bytes in a loader's batches."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._inner = loader, list(inner_loaders(loader))
        orders = [getattr(one, "_index_sampler", None) for one in self._inner]
        self._batch_size = max((setting(o, "batch_size") for o in self._inner + orders), default=0)
        collates = {getattr(getattr(o, "collate_fn", None), "__name__", "") for o in self._inner}
        self._stacked = collates == {"default_collate"}

    def of(self, batch: Any) -> tuple[int | None, int | None]:
        """Each is None where it is in doubt."""
        items, nbytes = size_of(batch, self._batch_size or None, self._stacked)
        keyed = isinstance(batch, tuple) and isinstance(next(iter(batch), None), str)
        several = len(self._inner) > 1 and not (keyed or isinstance(self._loader, InTurn))
        return None if several or isinstance(self._loader, zip) else items, nbytes  # maybe zipped


class BatchTimer(AbstractContextManager["BatchTimer"]):
    """Within `with`, a loop over it yields a Wait for every batch, and `batch` is that batch."""

    def __init__(
        self,
        loader: Iterable[Any],
        n_batches: int | None,
        n_warmup: int,
        timeout: float | None,
        verbose: bool = False,
        quiet: bool = False,
    ) -> None:
        """If `quiet`, it gives no warnings and shows no progress."""
        check_arguments(loader, n_batches, n_warmup, timeout)
        self.batch: Any = None
        self.waits: list[Wait] = []
        self.first_batch_time = float("nan")
        self.notes: list[str] = []
        self._loader, self._timeout, self._verbose = loader, timeout, verbose
        self.length = length_of(loader)
        self._one_epoch = n_batches is None
        self._wanted = self.length if n_batches is None else n_batches
        self._warmup = n_warmup if self._wanted is None else min(n_warmup, self._wanted)
        self._iterator: Iterator[Any] | None = None
        self._position = 0
        self._inner = list(inner_loaders(loader))
        self._sizer = Sizer(loader)
        self._devices: set[Any] = set()
        self._quiet, self._progress = quiet, _Progress()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._progress.clear()
        if isinstance(error, Stuck):
            end_stuck_workers(self._iterator)
        self._iterator = self.batch = None  # ends the workers, unless they are meant to persist
        if explained := dead_worker(error):
            raise explained from error
        if error is None and not self._quiet:
            for note in self.notes:
                warnings.warn(note, RuntimeWarning, stacklevel=3)

    @property
    def timed(self) -> list[Wait]:
        return [wait for wait in self.waits[self._warmup :] if not wait.restart]

    def __iter__(self) -> Iterator[Wait]:
        if self._wanted == 0:
            self.notes.append("n_batches is 0, so nothing was timed.")
            return
        timed = restarts = 0
        while self._wanted is None or timed < self._wanted:
            finish_cuda(self._devices)
            wait = within(self._timeout, self._wait)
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
            elif not self._quiet:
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
        """The seconds from `iter(loader)` to the first batch of one more epoch."""
        self._iterator = None
        wait = within(self._timeout, self._wait)
        return wait.seconds if wait else None

    def _finish_transfer(self) -> None:
        """Whatever the GPU still has to do is the loader's own work."""
        self._devices = cuda_devices(self.batch)
        with stage("transfer") if self._devices else nullcontext():
            finish_cuda(self._devices)

    def _wait(self) -> Wait | None:
        with stage("wait"):
            called = start = now()
            # Twice, as the first may find the end of a pass, or of an epoch left unfinished.
            for attempt in range(2):
                if self._iterator is None:
                    self._iterator, self._position = iter(self._loader), 0
                    start = start if self.waits else now()
                if self._advance(self._iterator):
                    self._finish_transfer()
                    restart = bool(attempt and self.waits)
                    wait = Wait(len(self.waits), self._position - 1, start, now(), restart)
                    if not self.waits:
                        self.first_batch_time = (wait.end - called) / 1e9
                    return wait
                self._iterator = None
                if self._wanted is None and self._position:  # now we know how long an epoch is
                    self._wanted, self._warmup = self._position, min(self._warmup, self._position)
        return None

    def _advance(self, iterator: Iterator[Any]) -> bool:
        try:
            batch = next(iterator)
        except StopIteration:
            return False
        except Exception as error:
            if self._position != self.length or dead_worker(error):
                raise
            note = (
                f"The loader raised {type(error).__name__} after its last batch, "
                "which was taken as the end of the epoch."
            )
            if note not in self.notes:
                self.notes.append(note)
            return False
        with stage("release"):  # a training loop, too, frees a batch when the next one comes
            self.batch = batch
        self._position += 1
        return True

    def _ran_out(self) -> None:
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
        ahead = sum(
            setting(one, "num_workers") * setting(one, "prefetch_factor", 2) for one in self._inner
        )
        if 0 < len(self.timed) < 2 * ahead:
            self.notes.append(
                f"Only {len(self.timed)} batches were timed and up to {ahead} are prefetched, so "
                f"the run mostly drained the prefetch queue. Time at least {5 * ahead}."
            )


def check_arguments(
    loader: Any, n_batches: int | None, n_warmup: int, timeout: float | None
) -> None:
    if not any(hasattr(type(loader), name) for name in ("__iter__", "__getitem__")):
        hint = "Call it first." if callable(loader) else "Give something that yields batches."
        raise LoaderError(f"cannot loop over a {type(loader).__name__}. {hint}")
    for name, count in ("n_batches", 0 if n_batches is None else n_batches), ("n_warmup", n_warmup):
        if not isinstance(count, Integral) or count < 0:
            raise LoaderError(f"{name} must be a whole number, 0 or more, not {count!r}.")
    if timeout is not None and not 0 < timeout < 1e9:
        raise LoaderError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def length_of(loader: Any) -> int | None:
    try:
        return len(loader) or None  # an empty loader shows itself, and a wrong 0 does no harm
    except Exception:
        return None


def end_stuck_workers(iterator: Any) -> None:
    """torch would give each of them five seconds more."""
    if not getattr(iterator, "_persistent_workers", True):
        for worker in getattr(iterator, "_workers", ()):
            worker.terminate()


class _Progress:
    """A line on the terminal, drawn between batches: a thread would disturb the measurement."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 1 if sys.stderr and sys.stderr.isatty() else None
        self._shown = False

    def show(self, done: int, total: int | None) -> None:
        if self._due is not None and time.monotonic() > self._due:
            self._due, self._shown = time.monotonic() + 0.25, True
            print(f"\rtimed {done} of {total or '?'} batches", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
