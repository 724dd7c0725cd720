"""The result of comparing two loaders, and its text."""

from dataclasses import dataclass, field

from loaderbench.timing.epochs import Seen
from loaderbench.timing.render import wrapped
from loaderbench.timing.result import Result
from loaderbench.units import duration, plural, size

_MOST_NAMED = 5  # parts of a batch that are listed, so that the sentence stays short


@dataclass(frozen=True, repr=False)
class LoaderComparison(Result):
    """How loader b differs from loader a. Lists hold a's figure, and then b's."""

    ratio: float  # how many times as long b takes as a
    low: float | None  # its 95 % interval; None with fewer than three pairs of turns
    high: float | None
    verdict: str  # of b: slower, faster, same or inconclusive
    output_changed: bool
    output_difference: str
    not_comparable: list[str]  # parts of a batch that differ between two runs of one side
    seconds: list[float]
    unit: str  # what those are for: "batch", or "item" if the batches differ in size
    memory: list[int] | None  # bytes that each adds to the process tree (PSS), on Linux
    stage: str | None  # whose cost differs most, unless the two take the same time
    stage_seconds: list[float] | None
    pairs: int
    threshold: float
    notes: list[str]
    share_compared: float | None  # of the batches in each of two epochs. None if it is not known
    share_timed: float | None  # of an epoch, in each turn
    _compared: Seen | None
    _timed: Seen
    names: list[str] = field(default_factory=lambda: ["a", "b"])

    def __repr__(self) -> str:
        return comparison_text(self)


def comparison_text(found: LoaderComparison) -> str:
    """Say which loader is faster and in which stage, and whether the batches differ."""
    (a, b), unit = found.names, {"batch": "a batch", "item": "an item"}[found.unit]
    said = {"same": f"as fast as {a}, within {found.threshold:.0%}"}
    said |= {word: f"{word} than {a}" for word in ("slower", "faster")}
    interval = f" (95 % interval {found.low:.2f} to {found.high:.2f})" if found.low else ""
    lines = [
        f"{b} is {said.get(found.verdict, f'not yet told apart from {a}')}: it takes "
        f"{found.ratio:.2f} times as long{interval}.",
        f"Time: {' → '.join(map(duration, found.seconds))} {unit}, in "
        f"{plural(found.pairs, 'pair')} of turns over {found._timed} of an epoch."
        + (" Raise the budget for a verdict." if found.verdict == "inconclusive" else ""),
    ]
    if found.stage and found.stage_seconds:
        costs = " → ".join(map(duration, found.stage_seconds))
        lines.append(f"The stage that differs most is {found.stage}: it costs {costs} {unit}.")
    if found.memory:
        lines.append(f"Memory: {' → '.join(map(size, found.memory))}.")
    if found.output_changed:
        lines.append(f"The batches differ: {found.output_difference}.")
    elif found.not_comparable:
        parts = ", ".join(found.not_comparable[:_MOST_NAMED])
        lines.append(f"The output is not verified, as this is not comparable: {parts}.")
        lines.append(f"All else is the same in {found._compared} of two epochs.")
    elif found._compared:
        lines.append(f"The output is the same in {found._compared} of two epochs.")
    return wrapped([*lines, *(f"Note: {note}" for note in found.notes)])
