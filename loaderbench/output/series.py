"""Whether a series of outputs repeats a known one exactly, in its order or in any order."""

from collections import Counter
from collections.abc import Collection, Sequence

from loaderbench.batches import digest
from loaderbench.output.differences import type_of
from loaderbench.output.outputs import Output

Aspect = tuple[str, str]  # a place in an output, and "values", "shape" or "type"
Fingerprint = dict[Aspect, str]
_Row = tuple[str | None, ...]  # one output's entries for some aspects


def fingerprint(output: Output) -> Fingerprint:
    """Reduce an output to a short text for each of its aspects, so that many fit in memory."""
    found = {("private state", "values"): output.private}
    for place, array in output.arrays.items():
        found[place, "values"] = digest(array)
        found[place, "shape"] = str(array.shape)
        found[place, "type"] = type_of(array)
    return found


class ExpectedSeries:
    """What a series must repeat: each aspect on which two runs with different seeds agree.

    So an array of random values must still keep its shape and its type. Rounding is not allowed
    for. Unless the series is `ordered`, its outputs may come in any order, but each as often.
    """

    def __init__(
        self, first: Sequence[Fingerprint], second: Sequence[Fingerprint], ordered: bool
    ) -> None:
        self._ordered = ordered
        self._aspects = _aspects_of(first)
        self._steady = [
            aspect
            for aspect in self._aspects
            if self._rows(first, [aspect]) == self._rows(second, [aspect])
        ]
        self._expected = self._rows(first, self._steady)
        self.is_partly_random = len(self._steady) < len(self._aspects)
        # Whether two of the outputs are the same, but for their random parts.
        self.has_duplicates = len(set(self._expected)) < len(first)

    def matches(self, series: Sequence[Fingerprint]) -> bool:
        """Say whether `series` has the same parts, and repeats all that is not random."""
        has_same_parts = _aspects_of(series) == self._aspects
        return has_same_parts and self._rows(series, self._steady) == self._expected

    def _rows(
        self, series: Sequence[Fingerprint], aspects: Collection[Aspect]
    ) -> list[_Row] | Counter[_Row]:
        """Return these aspects of each output: as a list if order matters, and else counted."""
        rows = [tuple(output.get(aspect) for aspect in aspects) for output in series]
        return rows if self._ordered else Counter(rows)


def _aspects_of(series: Sequence[Fingerprint]) -> set[Aspect]:
    return {aspect for output in series for aspect in output}
