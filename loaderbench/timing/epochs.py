"""Looping over a loader's epochs: whole, or sampled across where one is too long, or its start."""

import math
import random
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import (
    burst_of,
    inner_loaders,
    is_one_shot,
    overwrite,
    repeats_sessions,
    sampler_of_batches,
    setting,
)
from loaderbench.timing.timeouts import Stuck, dead_worker, within
from loaderbench.timing.timer import Sizer, cuda_devices, end_stuck_workers, finish_cuda, length_of

Step = Callable[[Any], object] | None
Wanted = Callable[[int], bool]  # by a batch's position in its epoch
STRETCHES = 8  # of neighbouring batches, in a sample that is timed
_END = object()


@dataclass(frozen=True)
class Seen:
    """How much of an epoch was read."""

    how: Literal["whole", "sampled", "first"]
    batches: int
    of: int | None  # None where the length is not known

    @property
    def share(self) -> float | None:
        return self.batches / self.of if self.of else None

    def __str__(self) -> str:
        if self.how == "whole":
            return f"all {self.batches:,} batches"
        if not self.share:
            return f"the first {self.batches:,} batches"
        part = f"{self.batches:,} of {self.of:,} batches ({min(99, 100 * self.share):.2g} %)"
        return f"the first {part}" if self.how == "first" else f"{part}, sampled from start to end,"


class EpochTurn(NamedTuple):
    """The time of one epoch."""

    epoch: float | None  # with its start and its end. None if only the start of a stream was timed
    batch: float  # seconds. Its share of the epoch, or else the pace once the start is over
    items: float | None  # in a batch
    seen: Seen


class _Thinned:
    """Stands in for a DataLoader's sampler of batches, and passes on those that are wanted."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.wanted: Wanted | None = None
        self.positions: list[int] = []  # that were passed on in this epoch

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self.sampler)  # now, as torch draws its seeds after this
        return indices if self.wanted is None else self._thinned(indices, self.wanted)

    def _thinned(self, indices: Iterator[Any], wanted: Wanted) -> Iterator[Any]:
        self.positions = []
        for position, batch in enumerate(indices):
            if wanted(position):
                self.positions.append(position)
                yield batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)


class Epochs(AbstractContextManager["Epochs"]):
    """Within `with`, the epochs of a loader. `make` gives a new one, if it cannot start again."""

    def __init__(
        self, loader: Any, make: Callable[[], Any] | None = None, timeout: float | None = None
    ) -> None:
        self.loader, self._make, self._timeout = loader, make, timeout
        self.length = length_of(loader)
        self._thinned: _Thinned | None = None
        self._begun = 0
        self._undo = ExitStack()

    def __enter__(self) -> "Epochs":
        if self.length and (name := sampler_of_batches(self.loader)):
            own = {name: getattr(self.loader, name), "_iterator": self.loader._iterator}
            self._undo.callback(overwrite, self.loader, **own)
            self._thinned = _Thinned(own[name])
            overwrite(self.loader, **{name: self._thinned, "_iterator": None})
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def can_be_sampled(self) -> bool:
        return self._thinned is not None

    @property
    def has_workers(self) -> bool:
        return any(setting(one, "num_workers") for one in inner_loaders(self.loader))

    def next_loader(self) -> Any:
        """The loader, ready for one more epoch."""
        if self._begun and self._make and is_one_shot(self.loader):
            self.loader = self._make()
        self._begun += 1
        return self.loader

    def batches(self, wanted: Wanted | None = None) -> Generator[tuple[int, Any], None, None]:
        """One epoch's, with their positions. If it cannot be sampled, the others are loaded too."""
        loader = self.next_loader()
        if self._thinned:
            self._thinned.wanted = wanted
        iterator, number = None, 0
        try:
            iterator = within(self._timeout, partial(iter, loader))
            # A cycler raises when it is asked for more than its length.
            for number in islice(count(), self.length if repeats_sessions(loader) else None):
                batch = within(self._timeout, partial(next, iterator, _END))
                if batch is _END:
                    break
                finish_cuda(cuda_devices(batch))
                if self._thinned and wanted:
                    yield self._thinned.positions[number], batch
                elif not wanted or wanted(number):
                    yield number, batch
            else:
                return
        except Stuck:
            end_stuck_workers(iterator)
            raise
        except Exception as error:
            if explained := dead_worker(error):
                raise explained from error
            raise
        finally:
            del iterator  # which ends the workers, unless they are meant to persist
            if self._thinned:
                self._thinned.wanted = None
        if not number and self._begun > 1:
            raise LoaderError("the loader gives no second epoch. Name a function that makes it.")
        if not number:
            raise LoaderError("the loader gives no batch. Check its data, and drop_last.")

    def time(
        self,
        step: Step = None,
        seconds: float = math.inf,
        share: float | None = None,
        seed: int = 0,
        weigh: Callable[[], object] | None = None,
    ) -> EpochTurn:
        """Time one epoch, or about this `share` of it. What is left out goes at the same pace.

        With no share, or if it cannot be sampled, it ends `seconds` after what the workers
        prefetched at the start is used up. `weigh` is called once, while they are running.
        """
        burst, inside = burst_of(self.loader), inner_loaders(self.loader)
        warmup = burst * max((setting(one, "prefetch_factor", 1) for one in inside), default=1)
        sample = None
        if share is not None and self.can_be_sampled and self.length:
            sample, seconds = _sample(self.length, share, warmup, burst, seed), math.inf
        sizer, sizes = Sizer(self.loader), list[int | None]()
        number, is_cut = 0, False
        began = warm = last = time.perf_counter()
        with closing(self.batches(sample.__contains__ if sample else None)) as batches:
            for number, (_, batch) in enumerate(batches, 1):
                if step:
                    step(batch)
                    finish_cuda(cuda_devices(batch))
                if number <= 3:
                    sizes.append(sizer.of(batch)[0])
                if weigh and number == min(warmup, self.length or warmup):
                    paused = time.perf_counter()
                    weigh()
                    began += time.perf_counter() - paused
                last, timed = time.perf_counter(), number - warmup
                warm = last if timed <= 0 else warm
                is_due = timed >= max(4, 2 * burst) and not timed % burst and last - warm >= seconds
                if is_due and number != self.length:
                    is_cut = True
                    break
        elapsed = (last if is_cut else time.perf_counter()) - began
        items = median(filter(None, sizes)) if any(sizes) else None
        if not (is_cut or sample):
            return EpochTurn(elapsed, elapsed / number, items, Seen("whole", number, number))
        pace = (last - warm) / max(1, number - warmup)
        seen = Seen("first" if is_cut else "sampled", number, self.length)
        if not self.length or self.length < number:
            return EpochTurn(None, pace, items, seen)
        epoch = elapsed + pace * (self.length - number)
        return EpochTurn(epoch, epoch / self.length, items, seen)


def share_that_fits(expected: float, seconds: float) -> float:
    """Of epochs that are `expected` to take so long. A sample is kept small, for more of them."""
    return 1 if expected <= seconds else seconds / expected / 2


def _sample(length: int, share: float, warmup: int, burst: int, seed: int) -> set[int] | None:
    """The warm-up, and a stretch from each part of the rest. None where that would be about all.

    Neighbours stay together, since a dataset may keep the file that it read last.
    """
    rest = length - warmup
    stretch = burst * max(1, round(share * rest / STRETCHES / burst))
    if share >= 1 or (stretch + 1) * STRETCHES > rest:
        return None
    positions, chance = set(range(warmup)), random.Random(seed)
    for start, end in pairwise(warmup + rest * part // STRETCHES for part in range(STRETCHES + 1)):
        offset = chance.randrange(end - start)
        positions.update(start + (offset + index) % (end - start) for index in range(stretch))
    return positions
