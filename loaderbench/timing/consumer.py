"""Our one loop over a loader, for every tool that asks for the batches itself."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any

from loaderbench import clock
from loaderbench.batches import size_of
from loaderbench.loaders.introspection import inner_loaders, setting
from loaderbench.stages import stage
from loaderbench.timing.cuda import cuda_devices, finish_cuda, uses_cuda
from loaderbench.timing.recorder import Recorder, Wait
from loaderbench.timing.timeouts import Stuck, dead_worker, raise_for_a_dying_worker, within


class Consumer(AbstractContextManager["Consumer"]):
    """Takes a loader's batches as a training loop does, and has a recorder time each wait.

    Leaving its `with` ends the workers, and explains the error if one of them died.
    """

    def __init__(self, loader: Any, recorder: Recorder, timeout: float | None) -> None:
        self.batch: Any = None  # the latest
        self.wait = Wait(0)  # the latest, also if it raised
        self.position = 0  # how many batches the latest epoch has given
        self._loader, self._recorder, self._timeout = loader, recorder, timeout
        self._iterator: Iterator[Any] | None = None
        self._devices: set[Any] = set()  # on which the latest batch lies

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Stuck):
            _end_stuck_workers(self._iterator)
        self.batch = None
        self.leave_epoch()
        if explained := dead_worker(error):
            raise explained from error

    def next(self) -> Wait:
        """Wait for a batch or for the end of the epoch. After an end, the next epoch begins."""
        self.finish_step()
        wait = self.wait = Wait(self.position if self._iterator is not None else 0)
        try:
            if self._timeout is None:
                self._recorder.time(wait, self._take)
            else:
                within(self._timeout, partial(self._recorder.time, wait, self._take))
        except StopIteration:
            pass
        except (OSError, EOFError) as error:
            raise_for_a_dying_worker(error)
            raise
        wait.start += wait.starting
        return wait

    def finish_step(self) -> None:
        """Wait for what a step has left on the GPU, so that it does not count as loading."""
        if uses_cuda():
            finish_cuda(self._devices)

    def leave_epoch(self) -> None:
        """Drop the iterator, which ends its workers unless they are meant to persist."""
        self._iterator = None

    def _take(self) -> None:
        """Do all that counts as waiting: start an epoch if needed, and take a batch."""
        if self._iterator is None:
            self.position = 0
            self._iterator = iter(self._loader)
            self.wait.starting = clock.now_ns() - self.wait.start
        try:
            batch = next(self._iterator)
        except StopIteration:
            self.leave_epoch()
            raise
        if self._recorder.traces:
            with stage("release"):  # a training loop, too, frees a batch when the next one comes
                self.batch = batch
        else:
            self.batch = batch
        self.position += 1
        if uses_cuda():
            self._finish_transfer()

    def _finish_transfer(self) -> None:
        """Wait for what the GPU still has to do, which is the loader's own work."""
        self._devices = cuda_devices(self.batch)
        if self._devices:
            with stage("transfer"):
                finish_cuda(self._devices)
        else:
            finish_cuda(self._devices)


def _end_stuck_workers(iterator: Any) -> None:
    """Terminate an iterator's workers now. torch would give each of them five seconds more."""
    if not getattr(iterator, "_persistent_workers", True):
        for worker in getattr(iterator, "_workers", ()):
            worker.terminate()


def length_of(loader: Any) -> int | None:
    """Return a loader's length, or None if it has none or says 0."""
    try:
        return len(loader) or None  # an empty loader shows itself, and a wrong 0 does no harm
    except Exception:
        return None


class InTurn:
    """Makes a dict or list of loaders into one, which takes a batch from each in turn."""

    def __init__(self, loaders: list[Any], names: list[Any]) -> None:
        self.loaders, self.names = loaders, names

    @staticmethod
    def if_several(loader: Any) -> Any:
        """Return an InTurn for a dict, list or tuple of loaders, and anything else as it is."""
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
        samplers = [getattr(one, "_index_sampler", None) for one in self._inner]
        sizes = [setting(one, "batch_size") for one in self._inner + samplers]
        self._batch_size = max(sizes, default=0) or None
        collates = [getattr(one, "collate_fn", None) for one in self._inner]
        self._is_stacked = {getattr(one, "__name__", "") for one in collates} == {"default_collate"}

    def of(self, batch: Any) -> tuple[int | None, int | None]:
        """Return the items and the bytes of a batch. Each is None where it is in doubt."""
        items, nbytes = size_of(batch, self._batch_size, self._is_stacked)
        return None if self._may_be_zipped(batch) else items, nbytes

    def _may_be_zipped(self, batch: Any) -> bool:
        """Return whether a batch may be made of one batch from each of several loaders."""
        if isinstance(self._loader, zip):
            return True
        if len(self._inner) < 2 or isinstance(self._loader, InTurn):
            return False
        names_its_session = isinstance(batch, tuple) and isinstance(next(iter(batch), None), str)
        return not names_its_session
