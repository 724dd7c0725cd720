"""The conditions under which `--tune` accepts that other settings give the same data.

This module chooses what is read. `loaderbench.output` reads the batches and compares them.
"""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from loaderbench import clock
from loaderbench.loaders import generators
from loaderbench.output.outputs import Output
from loaderbench.output.series import ExpectedSeries, Fingerprint, fingerprint
from loaderbench.output.values import UNKNOWN
from loaderbench.timing.diagnose import diagnose
from loaderbench.training.forks import in_a_fork
from loaderbench.training.tunable import Settings, Tunable

CHANGES_DATA = "it changes the data"
_RANDOM = "Part of the data is random, so only its shapes and the other parts were compared."
TOO_LONG = "the stream is too long to check that no item is repeated or dropped. Raise --budget"
_ALIKE = "the stream's items differ only in random parts, so repeated ones would not be noticed"
_DROPS_MORE = "with drop_last, each worker would drop the end of its part of the stream"
_UNREADABLE = "a batch holds more than can be compared"
_SAME_DRAWS = "its workers would draw the same random numbers"

_EPOCHS = 2  # that are read. An item that changes the dataset shows only in the next epoch
_BATCHES_A_WORKER = 4  # that are loaded to see its generators, so that every worker gets a turn


class _Reading(NamedTuple):
    """The batches of each epoch of one new loader."""

    epochs: list[list[Fingerprint]]
    is_unreadable: bool


class DataCheck:
    """Learns what a loader gives under its `present` settings, and holds other settings to that.

    So many `batches` are compared. A stream's order depends on its workers, so all of its items are
    compared in any order, provided that it ends within `seconds`.
    """

    def __init__(self, subject: Tunable, present: Settings, batches: int, seconds: float) -> None:
        self._subject, self._present = subject, present
        self._batches, self._seconds = batches, seconds
        self._expected: list[ExpectedSeries] = []  # for each epoch; none if a stream is too long
        if (first := self._read(present, seed=0)) and (second := self._read(present, seed=1)):
            pairs = zip(first.epochs, second.epochs, strict=True)
            self._expected = [ExpectedSeries(*pair, ordered=not subject.streams) for pair in pairs]
        self._first = first
        self.batches = len(first.epochs[0]) if first else 0  # that are compared in each epoch

    @property
    def notes(self) -> list[str]:
        """What the user should know about the limits of this check."""
        return [_RANDOM] if any(one.is_partly_random for one in self._expected) else []

    def objection(self, settings: Settings) -> str | None:
        """Say why `settings` may give other data, or return None if they give the same."""
        # No workers and one worker both read a stream from its start to its end.
        has_other_workers = max(1, settings.num_workers) != max(1, self._present.num_workers)
        if not self._expected:
            return TOO_LONG if has_other_workers else None
        if not (found := self._read(settings, seed=0)):
            return TOO_LONG
        if not all(map(ExpectedSeries.matches, self._expected, found.epochs)):
            return CHANGES_DATA
        if found.is_unreadable:
            return _UNREADABLE
        if settings.cached and self.notes and self._cache_changes_random_parts(settings, found):
            return CHANGES_DATA
        return (
            self._objection_to_workers(settings, self._expected[0]) if has_other_workers else None
        )

    def _cache_changes_random_parts(self, settings: Settings, found: _Reading) -> bool:
        """Say whether one seed gives other batches without the cache, and the same ones twice."""
        uncached = replace(settings, cached=None)
        without = self._first if uncached == self._present else self._read(uncached, seed=0)
        return without != found and without == self._read(uncached, seed=0)

    def _objection_to_workers(self, settings: Settings, expected: ExpectedSeries) -> str | None:
        """Look for the faults of another number of workers that equal items would not show."""
        subject = self._subject
        if subject.streams and expected.is_partly_random and expected.has_duplicates:
            return _ALIKE
        may_drop_items = subject.streams and subject.drops_last
        if may_drop_items and self._count_batches(settings) < self._count_batches(self._present):
            return _DROPS_MORE
        if expected.is_partly_random and settings.num_workers > 1 and not settings.threads:
            batches = _BATCHES_A_WORKER * settings.num_workers * subject.loaders
            if in_a_fork(
                lambda: diagnose(
                    subject.build(settings), None, batches, 0
                )._evidence.repeated_draws()
            ):
                return _SAME_DRAWS
        return None

    def _count_batches(self, settings: Settings) -> int:
        return in_a_fork(lambda: sum(1 for _ in self._subject.build(settings)))

    def _read(self, settings: Settings, seed: int) -> _Reading | None:
        """Read a new loader over an untouched dataset. Return None if a stream is too long."""
        self._subject.prepare(settings)
        return in_a_fork(lambda: self._read_here(settings, seed))

    def _read_here(self, settings: Settings, seed: int) -> _Reading | None:
        generators.seed_globally(seed)
        loader, streams = self._subject.build(settings, self._batches), self._subject.streams
        for generator in generators.Generators(loader).each if seed else ():
            generators.seed(generator, seed)  # or the dataset's own would not show as random
        epochs, is_unreadable = list[list[Fingerprint]](), False
        for _ in range(_EPOCHS):
            deadline = clock.monotonic() + self._seconds
            epochs.append([])
            for batch in islice(loader, None if streams else self._batches):
                if streams and clock.monotonic() > deadline:
                    return None
                output = Output.of(batch)
                is_unreadable |= output.private == UNKNOWN
                epochs[-1].append(fingerprint(output))
        return _Reading(epochs, is_unreadable)
