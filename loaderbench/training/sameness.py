"""Whether a loader gives the same data under other settings, its random parts aside."""

import time
from collections import Counter
from itertools import islice

from loaderbench.batches import leaf_digests, leaves
from loaderbench.loaders.generators import seed_globally
from loaderbench.timing.diagnose import diagnose
from loaderbench.training.tunable import Settings, Tunable

CHANGES_DATA = "it changes the data"
_RANDOM = "Part of the data is random, so only its shapes and the other parts were compared."
_TOO_LONG = "the stream is too long to check that no item is repeated or dropped. Raise --budget"
_ALIKE = "the stream's items differ only in random parts, so repeated ones would not be noticed"
_DROPS_MORE = "with drop_last, each worker would drop the end of its part of the stream"

Aspect = tuple[object, str]  # a leaf's place, and "values", "shapes" or "types"
Entry = dict[Aspect, str]  # of a batch, or of an item of a stream


class Sameness:
    def __init__(self, subject: Tunable, present: Settings, batches: int, seconds: float) -> None:
        """So many `batches` are compared, or all of a stream that ends within `seconds`."""
        self._subject, self._present = subject, present
        self._batches, self._seconds = batches, seconds
        self.notes: set[str] = set()
        self._expected = self._read(present, seed=0)
        again = self._expected and self._read(present, seed=1)
        if not again:
            self._expected = []
        self._aspects = _aspects(self._expected)
        self._steady = [
            aspect
            for aspect in self._aspects
            if self._summary(self._expected, [aspect]) == self._summary(again, [aspect])
        ]
        self._is_random = len(self._steady) < len(self._aspects)
        if self._is_random:
            self.notes.add(_RANDOM)

    def objection(self, settings: Settings) -> str | None:
        # No workers and one worker both read a stream from its start to its end.
        shares_anew = max(1, settings.num_workers) != max(1, self._present.num_workers)
        if not self._expected:
            return _TOO_LONG if shares_anew else None
        expected = self._summary(self._expected, self._steady)
        for _ in range(2):  # an item that changes the dataset shows only in the next epoch
            found = self._read(settings, seed=0)
            if not found:
                return _TOO_LONG
            if _aspects(found) != self._aspects or self._summary(found, self._steady) != expected:
                return CHANGES_DATA
        if not shares_anew:
            return None
        if self._subject.streams:
            if self._is_random and len(set(expected)) < len(self._expected):
                return _ALIKE
            if self._subject.drops_last and self._length(settings) < self._length(self._present):
                return _DROPS_MORE
        if self._is_random and settings.num_workers > 1 and not settings.threads:
            batches = 4 * settings.num_workers * self._subject.loaders
            if diagnose(self._subject.build(settings), None, batches, 0)._evidence.repeated_draws():
                return "its workers would draw the same random numbers"
        return None

    def _summary(
        self, entries: list[Entry], aspects: list[Aspect]
    ) -> list[tuple[str | None, ...]] | Counter[tuple[str | None, ...]]:
        """A stream's order depends on its workers, so there the entries are only counted."""
        rows = [tuple(map(entry.get, aspects)) for entry in entries]
        return Counter(rows) if self._subject.streams else rows

    def _length(self, settings: Settings) -> int:
        return sum(1 for _ in self._subject.build(settings))

    def _read(self, settings: Settings, seed: int) -> list[Entry]:
        """It is empty for a stream that does not end in time."""
        seed_globally(seed)
        streams, deadline = self._subject.streams, time.monotonic() + self._seconds
        entries = []
        loader = self._subject.build(settings, self._batches)
        for batch in islice(loader, None if streams else self._batches):
            if streams and time.monotonic() > deadline:
                return []
            entry: Entry = {}
            for (place, leaf), digest in zip(leaves(batch), leaf_digests(batch), strict=True):
                entry[place, "values"] = digest
                entry[place, "shapes"] = str(getattr(leaf, "shape", ""))
                entry[place, "types"] = str(getattr(leaf, "dtype", type(leaf)))
            entries.append(entry)
        return entries


def _aspects(entries: list[Entry]) -> set[Aspect]:
    return {aspect for entry in entries for aspect in entry}
