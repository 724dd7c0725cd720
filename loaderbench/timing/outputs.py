"""Comparing two loaders' batches over two epochs, as streams.

Each is read once and summarised. Only if the summaries differ are the two read side by side.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from loaderbench import clock
from loaderbench.output import spread, values
from loaderbench.output.outputs import PRIVATE, VARIES, Difference, Output, between
from loaderbench.output.spread import Summary
from loaderbench.timing.consumer import InTurn
from loaderbench.timing.epochs import Epochs, Seen, Wanted

EPOCHS = 2  # that are compared, since the second shows what a loader carries over
GRACE = 0.25  # of an epoch's seconds, before a batch is left out to keep to them
PATIENCE = 4  # times the first reader's seconds, for a later one, which may be the slower side
_EXTRA_PATIENCE = 10  # seconds more, for workers that are slow to start
MOST_PARTS = 256  # parts of a batch that are compared apart, which bounds the memory
EPOCH, OTHERS, HIDDEN = "the epoch as a whole", "the other parts", "the objects in a batch"
TOO_SLOW = "one side is too slow to be read within the budget"


@dataclass(frozen=True)
class Extent:
    """Says which batches of each epoch were read from the base, and must be from all others."""

    seen: Seen
    positions: tuple[int, ...] = ()  # of a sample


@dataclass
class EpochOutputs:
    """A summary of a loader's batches, for each part of a batch."""

    extent: Extent | None = None
    parts: dict[str, Summary] = field(default_factory=dict)
    seconds: float = 0
    is_cut: bool = False  # before the end of its extent
    is_partial: bool = False  # a batch holds more than can be read


class Piece(NamedTuple):
    """A batch, or the end of an epoch."""

    where: str
    parts: dict[str, Output]


Pairs = Generator[tuple[Piece | None, Piece | None], None, None]  # base and head, None at the end


class Stream:
    """Reads a loader's batches over two epochs, split into parts that can be compared.

    The first reader finds the `extent` that fits into its seconds. Later ones are given it.
    """

    def __init__(
        self, epochs: Epochs, seconds: float, extent: Extent | None, folders: Collection[str] = ()
    ) -> None:
        self.extent = extent
        self._epochs, self._seconds, self._folders = epochs, seconds, folders
        self._parts: set[str] = set()

    def read(self) -> EpochOutputs:
        """Summarize all pieces, unless that takes much longer than the first reader took."""
        reading, began = EpochOutputs(), clock.now()
        limit = PATIENCE * self._seconds + _EXTRA_PATIENCE if self.extent else math.inf
        with closing(self.pieces()) as pieces:
            for number, piece in enumerate(pieces):
                for name, output in piece.parts.items():
                    reading.parts.setdefault(name, Summary()).add(number, output)
                    reading.is_partial |= output.private == values.UNKNOWN
                if clock.now() - began > limit:
                    reading.is_cut = True
                    break
        reading.extent, reading.seconds = self.extent, clock.now() - began
        return reading

    def pieces(self) -> Generator[Piece, None, None]:
        """Yield each batch, and after each epoch the facts about it as a whole."""
        for epoch in range(1, EPOCHS + 1):
            batches, first, at_first = 0, None, {}
            for position, batch in self._again(self.extent) if self.extent else self._first():
                parts = self._split(batch)
                if not batches:
                    first, at_first = batch, _shown(parts)
                batches += 1
                yield Piece(f"batch {position:,} of epoch {epoch}", parts)
            facts = self._about_the_epoch(batches)
            facts["the first batch is overwritten"] = _shown(self._split(first)) != at_first
            whole = Output({name: np.array(fact) for name, fact in facts.items()})
            yield Piece(f"the end of epoch {epoch}", {EPOCH: whole})

    def _about_the_epoch(self, batches: int) -> dict[str, object]:
        """Return what must be equal besides the batches, such as their number."""
        assert self.extent
        loader, length = self._epochs.loader, self._epochs.length
        facts: dict[str, object] = {"the number of batches": batches}
        if self.extent.seen.how == "whole":  # a loader need not have a length
            facts["len(loader), less the number of batches"] = length - batches if length else 0
        else:
            facts["len(loader)"] = length or 0
        if isinstance(loader, InTurn):
            facts["the loaders' keys"] = str(loader.names)
        return facts

    def _first(self) -> Iterator[tuple[int, object]]:
        """Yield the batches of an epoch that fit into the time, and store that as `extent`."""
        length, seconds, began = self._epochs.length, self._seconds / EPOCHS, math.inf

        def is_on_time(position: int) -> bool:
            assert length
            due = seconds * (GRACE + (1 - GRACE) * position / length)
            return clock.now() - began <= due or position == length - 1

        wanted: Wanted | None = is_on_time if self._epochs.can_be_sampled else None
        positions: list[int] = []
        with closing(self._epochs.batches(wanted)) as batches:
            for position, batch in batches:
                began = min(began, clock.now())  # the workers' start does not count
                positions.append(position)
                yield position, batch
                is_late = clock.now() - began > seconds and len(positions) != length
                if is_late and not wanted:
                    self.extent = Extent(Seen("first", len(positions), length))
                    return
        if positions[-1] == len(positions) - 1:
            self.extent = Extent(Seen("whole", len(positions), len(positions)))
        else:
            self.extent = Extent(Seen("sampled", len(positions), length), tuple(positions))

    def _again(self, extent: Extent) -> Iterator[tuple[int, object]]:
        """Yield the batches of an epoch that `extent` names, each after its position."""
        wanted = set(extent.positions).__contains__ if extent.positions else None
        # An epoch that is much longer than the base's has shown that it differs.
        most = extent.seen.batches * (1 if extent.seen.how == "first" else 2)
        with closing(self._epochs.batches(wanted)) as batches:
            yield from islice(batches, most)

    def _split(self, batch: object) -> dict[str, Output]:
        """Split a batch by its first key and the names after it.

        One part may be random and another not, so each is compared by itself.
        """
        whole = Output.of(batch, self._folders, "batch")
        parts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for place, array in whole.arrays.items():
            part = re.sub(r"(?<=\])\[\d+\]", "", place)
            if len(self._parts) < MOST_PARTS:
                self._parts.add(part)
            parts[part if part in self._parts else OTHERS][place] = array
        found = {part: Output(arrays) for part, arrays in parts.items()}
        if whole.private:
            found[HIDDEN] = Output({HIDDEN: np.array(0)}, whole.private)
        return found


def _shown(parts: dict[str, Output]) -> dict[str, str]:
    """Return the digest of each part that can be read."""
    return {name: output.digest for name, output in parts.items() if name != HIDDEN}


def differences(
    base: EpochOutputs,
    head: EpochOutputs,
    rerun: Callable[[int], EpochOutputs],
    side_by_side: Callable[[], Pairs],
) -> list[Difference]:
    """Return the change from base to head if there is one, or else the parts not comparable.

    `rerun` reads the base again, with that seed for the generators that have none. `side_by_side`
    reads both again, to find where they differ.
    """

    def part_of(reading: EpochOutputs, name: str) -> Summary:
        return reading.parts.get(name, Summary())

    names = {**base.parts, **head.parts}
    unlike = {name for name in names if part_of(base, name).digest != part_of(head, name).digest}
    found: list[Difference] = []
    if unlike:
        again = cache(rerun)
        varying = {n for n in unlike if part_of(base, n).digest != part_of(again(1), n).digest}
        with closing(side_by_side()) as pairs:
            changed = _first_differences(pairs, unlike, varying)
        for name, (where, how) in changed.items():
            if name not in varying:
                return [Difference(where, how)]
        for name in changed:
            reruns = (part_of(again(seed), name) for seed in count(1))
            if how := spread.beyond_the_spread(part_of(base, name), part_of(head, name), reruns):
                return [Difference(name, how)]
            found.append(Difference(name, VARIES, comparable=False))
    if head.is_cut:
        return [*found, Difference("the later batches", TOO_SLOW, comparable=False)]
    hidden = part_of(base, HIDDEN).private != part_of(head, HIDDEN).private
    if hidden or base.is_partial or head.is_partial:
        found.append(Difference(HIDDEN, PRIVATE, comparable=False))
    return found


def _first_differences(
    pairs: Pairs, unlike: set[str], varying: set[str]
) -> dict[str, tuple[str, str]]:
    """Return where and how each of the `unlike` parts first differs.

    It ends early at a part that is not `varying` from run to run, since that is a sure change.
    """
    found: dict[str, tuple[str, str]] = {}
    for old, new in pairs:
        if not (old and new):
            break
        if old.where != new.where:
            how = f"head has come to {new.where}"
            found |= dict.fromkeys(varying - found.keys(), (old.where, how))
            return found | {EPOCH: (old.where, how)}
        for name in {**old.parts, **new.parts}:
            outputs = old.parts.get(name, Output()), new.parts.get(name, Output())
            if name in unlike and name not in found and (how := between(*outputs)):
                found[name] = old.where, how
        if found.keys() - varying or found.keys() == unlike:
            break
    return found
