"""Comparing random output: whether head lies further from the base than the base from itself."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from loaderbench.output.differences import type_of
from loaderbench.output.outputs import Output

MOST_ROWS = 256  # outputs whose figures a summary keeps, evenly spaced, so its memory stays flat
MOST_VALUES = 2**16  # of one output that its figures are taken from, so that large ones stay cheap
MARGIN = 4  # times the largest distance between runs of the base, which a few runs underestimate
ROUNDING = 1e-4  # of a figure. It is added to the margin, for figures that never vary on the base
ENOUGH_ROWS = 16  # outputs beyond the margin make a change, as outliers do not. Of fewer, all must
FEWEST_ROWS = 4  # outputs. Fewer say nothing about the spread
MOST_RERUNS = 4  # of the base. A number that is drawn once in a run can fall close by chance
FIRST_VALUES = 8  # of an output are figures too, since its moments do not show a change of order
FIGURES = (
    *("type", "number of values", "number of NaNs", "mean", "standard deviation"),
    *("least value", "largest value", *(f"value at [{index}]" for index in range(FIRST_VALUES))),
)


@dataclass
class Summary:
    """A series of outputs in flat memory: a hash of all, and a few figures of some."""

    digest: str = ""
    private: str = ""  # a hash of what the outputs do not show
    rows: dict[int, tuple[float, ...]] = field(default_factory=dict)  # by the output's number
    stride: int = 1  # every so many outputs get a row

    def add(self, number: int, output: Output) -> None:
        """Take in the output with this number. When the rows grow too many, drop every other."""
        shown, _, private = output.digest.partition(" ")
        self.digest = _chained(self.digest, number, shown)
        self.private = _chained(self.private, number, private) if private else self.private
        if number % self.stride == 0:
            self.rows[number] = _figures(output)
        if len(self.rows) > MOST_ROWS:
            self.stride *= 2
            self.rows = {n: row for n, row in self.rows.items() if n % self.stride == 0}


def _chained(digest: str, number: int, more: str) -> str:
    """Extend the hash of a series by the hash of its next output."""
    return hashlib.sha1(f"{digest} {number} {more}".encode()).hexdigest()


def _figures(output: Output) -> tuple[float, ...]:
    """Describe an output by one number for each name in FIGURES."""
    arrays = list(output.arrays.values())
    kinds = sorted({(type_of(array), array.ndim) for array in arrays})
    size = sum(array.size for array in arrays)
    stride = size // MOST_VALUES | 1  # odd, so that it does not keep to one of 2 or 4 channels
    numbers = [array.ravel()[::stride] for array in arrays if array.dtype.kind in "biuf"]
    sample = np.concatenate([np.zeros(0), *numbers]).astype(float)
    finite = sample[np.isfinite(sample)]
    nans = len(sample) - len(finite)
    first = list(finite[:FIRST_VALUES])
    first += [0] * (FIRST_VALUES - len(first))
    with np.errstate(all="ignore"):
        moments = [f(finite) if len(finite) else 0 for f in (np.mean, np.std, np.min, np.max)]
    return tuple(map(float, [zlib.crc32(repr(kinds).encode()), size, nans, *moments, *first]))


def beyond_the_spread(base: Summary, head: Summary, reruns: Iterable[Summary]) -> str:
    """Describe how head differs by more than the base's reruns do, or return the empty string.

    A rerun is asked for only while there seems to be such a difference.
    """
    seen: list[Summary] = []
    how = ""
    for rerun in reruns:
        seen.append(rerun)
        how = _beyond(base, head, seen)
        if not how or len(seen) == MOST_RERUNS:
            break
    return how


def _beyond(base: Summary, head: Summary, reruns: Sequence[Summary]) -> str:
    """Describe the first figure in which head lies far outside these reruns, or return ""."""
    numbers = sorted(set(base.rows).intersection(head.rows, *(one.rows for one in reruns)))
    if len(numbers) < FEWEST_ROWS:
        return ""
    old, new, *again = (np.array([one.rows[n] for n in numbers]) for one in (base, head, *reruns))
    with np.errstate(all="ignore"):
        noise = np.abs(np.array(again) - old).max(axis=(0, 1))
        distance = np.abs(new - old)
        beyond = distance > MARGIN * noise + ROUNDING * np.abs(old)
    for figure, name in enumerate(FIGURES):
        if beyond[:, figure].sum() >= min(ENOUGH_ROWS, len(numbers)):
            if name == "type":
                return "its type or its number of axes has changed"
            row = int(beyond[:, figure].argmax())
            return (
                f"it is random, but its {name} went from {old[row, figure]:.4g} to "
                f"{new[row, figure]:.4g}, where runs of the base differ by {noise[figure]:.2g}"
            )
    return ""
