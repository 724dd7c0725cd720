"""The conditions under which `--tune` accepts that other settings give the same data.

This module chooses what is read. `loaderbench.output` reads the batches and compares them.
"""

from itertools import islice

from loaderbench import clock
from loaderbench.loaders.generators import seed_globally
from loaderbench.output.outputs import Output
from loaderbench.output.series import ExpectedSeries, Fingerprint, fingerprint
from loaderbench.output.values import UNKNOWN
from loaderbench.timing.diagnose import diagnose
from loaderbench.training.tunable import Settings, Tunable

CHANGES_DATA = "it changes the data"
_RANDOM = "Part of the data is random, so only its shapes and the other parts were compared."
_TOO_LONG = "the stream is too long to check that no item is repeated or dropped. Raise --budget"
_ALIKE = "the stream's items differ only in random parts, so repeated ones would not be noticed"
_DROPS_MORE = "with drop_last, each worker would drop the end of its part of the stream"
_UNREADABLE = "a batch holds more than can be compared"
_SAME_DRAWS = "its workers would draw the same random numbers"

_EPOCHS = 2  # that are read. An item that changes the dataset shows only in the next epoch
_BATCHES_A_WORKER = 4  # that are loaded to see its generators, so that every worker gets a turn


class DataCheck:
    """Learns what a loader gives under its `present` settings, and holds other settings to that.

    So many `batches` are compared. A stream's order depends on its workers, so all of its items are
    compared in any order, provided that it ends within `seconds`.
    """

    def __init__(self, subject: Tunable, present: Settings, batches: int, seconds: float) -> None:
        self._subject, self._present = subject, present
        self._batches, self._seconds = batches, seconds
        self._expected: ExpectedSeries | None = None  # stays None for a stream that is too long
        self._is_unreadable = False
        if (first := self._read(present, seed=0)) and (second := self._read(present, seed=1)):
            self._expected = ExpectedSeries(first, second, ordered=not subject.streams)

    @property
    def notes(self) -> list[str]:
        """What the user should know about the limits of this check."""
        return [_RANDOM] if self._expected and self._expected.is_partly_random else []

    def objection(self, settings: Settings) -> str | None:
        """Say why `settings` may give other data, or return None if they give the same."""
        # No workers and one worker both read a stream from its start to its end.
        has_other_workers = max(1, settings.num_workers) != max(1, self._present.num_workers)
        if self._expected is None:
            return _TOO_LONG if has_other_workers else None
        for _ in range(_EPOCHS):
            if not (found := self._read(settings, seed=0)):
                return _TOO_LONG
            if not self._expected.matches(found):
                return CHANGES_DATA
        if self._is_unreadable:
            return _UNREADABLE
        return self._objection_to_workers(settings, self._expected) if has_other_workers else None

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
            report = diagnose(subject.build(settings), None, batches, 0)
            if report._evidence.repeated_draws():
                return _SAME_DRAWS
        return None

    def _count_batches(self, settings: Settings) -> int:
        return sum(1 for _ in self._subject.build(settings))

    def _read(self, settings: Settings, seed: int) -> list[Fingerprint]:
        """Read a new loader's batches. Return none for a stream that does not end in time."""
        seed_globally(seed)
        streams, deadline = self._subject.streams, clock.monotonic() + self._seconds
        found = []
        loader = self._subject.build(settings, self._batches)
        for batch in islice(loader, None if streams else self._batches):
            if streams and clock.monotonic() > deadline:
                return []
            output = Output.of(batch)
            self._is_unreadable |= output.private == UNKNOWN
            found.append(fingerprint(output))
        return found
