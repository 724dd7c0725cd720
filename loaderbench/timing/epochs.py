"""Looping over a loader's epochs: whole, or sampled across where one is too long, or its start."""

import math
import random
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

from loaderbench import clock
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
from loaderbench.timing.consumer import Consumer, Sizer, length_of
from loaderbench.timing.recorder import Detail, Recorder, Wait

Step = Callable[[Any], object] | None
Wanted = Callable[[int], bool]  # by a batch's position in its epoch
STRETCHES = 8  # runs of neighbouring batches in a sample, so that each eighth of an epoch has one
_SIZED_BATCHES = 3  # whose items are counted, so that the median passes over one odd batch
_FEWEST_TIMED = 4  # batches after the warm-up, before an epoch may be cut short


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
    """The measured or extrapolated time of one epoch."""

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
    """Reads or times a loader's epochs, within `with`.

    `make` gives a new loader, for one that cannot start again.
    """

    def __init__(
        self, loader: Any, make: Callable[[], Any] | None = None, timeout: float | None = None
    ) -> None:
        self.loader, self._make, self._timeout = loader, make, timeout
        self.length = length_of(loader)
        self._thinned: _Thinned | None = None
        self._begun = 0  # epochs
        self._recorder = Recorder(Detail.WAITS)
        self._undo = ExitStack()

    def __enter__(self) -> "Epochs":
        """Put a sampler that can leave batches out into the loader, if it is a plain one."""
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
        """Return the loader, ready for one more epoch."""
        if self._begun and self._make and is_one_shot(self.loader):
            self.loader = self._make()
        self._begun += 1
        return self.loader

    def batches(self, wanted: Wanted | None = None) -> Generator[tuple[int, Any], None, None]:
        """Yield the wanted batches of one epoch, each after its position.

        If the epoch cannot be sampled, the other batches are loaded too.
        """
        with self._epoch(wanted) as (consumer, waits):
            for wait in waits:
                if self._thinned and wanted:
                    yield self._thinned.positions[wait.position], consumer.batch
                elif not wanted or wanted(wait.position):
                    yield wait.position, consumer.batch

    @contextmanager
    def _epoch(self, wanted: Wanted | None) -> Iterator[tuple[Consumer, Iterator[Wait]]]:
        """Begin an epoch. Give its consumer, and an iterator over the waits for its batches."""
        loader = self.next_loader()
        if self._thinned:
            self._thinned.wanted = wanted
        try:
            with Consumer(loader, self._recorder, self._timeout) as consumer:
                yield consumer, self._waits(consumer)
        finally:
            if self._thinned:
                self._thinned.wanted = None

    def _waits(self, consumer: Consumer) -> Iterator[Wait]:
        # A loader that cycles over sessions raises when it is asked for more than its length.
        last = self.length if repeats_sessions(self.loader) else None
        while consumer.position != last and not (wait := consumer.next()).ends_epoch:
            yield wait
        if not consumer.position and self._begun > 1:
            raise LoaderError("the loader gives no second epoch. Name a function that makes it.")
        if not consumer.position:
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
        fewest_timed = max(_FEWEST_TIMED, 2 * burst)
        weighed_at = min(warmup, self.length or warmup)
        number, is_cut = 0, False
        began = warm = last = clock.now_ns()  # of the epoch, the timed part and the latest batch
        with self._epoch(sample.__contains__ if sample else None) as (consumer, waits):
            for number, wait in enumerate(waits, 1):
                last = wait.end
                if step:
                    step(consumer.batch)
                    consumer.finish_step()
                    last = clock.now_ns()
                if number <= _SIZED_BATCHES:
                    sizes.append(sizer.of(consumer.batch)[0])
                if weigh and number == weighed_at:
                    weigh()
                    paused = clock.now_ns() - last
                    began, last = began + paused, last + paused
                timed = number - warmup
                if timed <= 0:
                    warm = last
                elif last - warm >= seconds * 1e9 and timed >= fewest_timed:
                    is_cut = not timed % burst and number != self.length
                    if is_cut:
                        break
            _kept = consumer.batch  # since freeing the last batch is no part of the epoch
        elapsed = ((last if is_cut else clock.now_ns()) - began) / 1e9
        items = median(filter(None, sizes)) if any(sizes) else None
        if not (is_cut or sample):
            return EpochTurn(elapsed, elapsed / number, items, Seen("whole", number, number))
        pace = (last - warm) / 1e9 / max(1, number - warmup)
        seen = Seen("first" if is_cut else "sampled", number, self.length)
        if not self.length or self.length < number:
            return EpochTurn(None, pace, items, seen)
        epoch = elapsed + pace * (self.length - number)
        return EpochTurn(epoch, epoch / self.length, items, seen)


def share_that_fits(expected: float, seconds: float) -> float:
    """Return the share of epochs of `expected` seconds that can be timed in `seconds`.

    A sample takes only half of that time, so that there can be more samples.
    """
    return 1 if expected <= seconds else seconds / expected / 2


def _sample(length: int, share: float, warmup: int, burst: int, seed: int) -> set[int] | None:
    """Choose the positions of the warm-up's batches, and of a stretch from each part of the rest.

    Return None where that would be about all. Neighbours stay together, since a dataset may keep
    the file that it read last. A stretch is a multiple of `burst`, the batches that come at once.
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
