"""The measured library beside the reference library: is it right, and how far from the floor?"""

import numpy as np

from harness.library import REFERENCE, Library, measured
from harness.workloads import dataloaders, interpolators
from harness.workloads.cases import LEAST_SAMPLES, MOST_SAMPLES, SAMPLING_SECONDS
from loaderbench import clock
from loaderbench.batches import arrays
from loaderbench.errors import Skip
from loaderbench.operation import Operation
from loaderbench.output import differences

LATE_START = 10.0  # seconds. A start at 0 would hide a forgotten `start_time`
TURN_SECONDS = 0.005  # short, so that a drift of the machine's speed meets both sides


def _operation(name: str, library: Library, start: float = 0.0) -> Operation:
    """Set up the operation with a name such as "sequence linear" on one library."""
    kind, _, variant = name.partition(" ")
    match kind:
        case "sequence" | "phase_shifted":
            mode = interpolators.MODES[variant]
            return interpolators.query(kind, library, start=start, interpolation_mode=mode)
        case "screen":
            return interpolators.screen(variant or "none", False, library)
        case "experiment":
            return interpolators.experiment(False, library)
        case "item":
            return dataloaders.item(False, library)
        case "batch":
            return dataloaders.steady("multisession", 0, library=library)
    return interpolators.query(kind, library)


def difference(output: object, expected: object) -> float:
    """Return the largest absolute difference, or 0 within rounding.

    Axes of length 1 do not count. Other keys, shapes or places of NaN raise ValueError.
    """
    ours, theirs = arrays(output), arrays(expected)
    if ours.keys() != theirs.keys():
        raise ValueError(f"the output has {sorted(ours)}, and the reference {sorted(theirs)}")
    largest = 0.0
    for place, right in theirs.items():
        left, right = ours[place].squeeze().astype(float), right.squeeze().astype(float)
        if left.shape != right.shape:
            raise ValueError(f"{place} has the shape {left.shape}, not {right.shape}")
        if (np.isfinite(left) != np.isfinite(right)).any():
            raise ValueError(f"{place} has NaN or infinity in other places than the reference")
        # The recordings are float32, so any result may carry its rounding.
        if differences.difference({place: right.astype("f4")}, {place: left.astype("f4")}):
            largest = max(largest, np.abs(left - right)[np.isfinite(right)].max(initial=0))
    return float(largest)


def _error(ours: Operation, reference: Operation) -> float:
    assert ours.output
    assert reference.output
    return difference(ours.output(), reference.output())


def checked(name: str) -> Operation:
    """Set up an operation of the measured library, on sequences that start late."""
    return _operation(name, measured(), start=LATE_START)


def error(name: str) -> float:
    """Return the largest difference of an operation's output from the reference library's."""
    return _error(checked(name), _operation(name, REFERENCE, start=LATE_START))


def headroom(name: str) -> list[float]:
    """Return samples of the library's time over the reference's, from alternating turns."""
    sides = [_operation(name, library) for library in (measured(), REFERENCE)]
    try:
        same = _error(*sides) == 0
    except ValueError:
        same = False
    if not same:
        raise Skip("the output differs from the reference's, so the times cannot be compared")
    calls = [side.warm_up(TURN_SECONDS) for side in sides]
    ratios, deadline = [], clock.monotonic() + SAMPLING_SECONDS
    for turn in range(MOST_SAMPLES):
        if turn >= LEAST_SAMPLES and turn % 2 == 0 and clock.monotonic() > deadline:
            break
        order = (1, 0) if turn % 2 else (0, 1)
        seconds = {side: sides[side].time(calls[side]) for side in order}
        ratios.append(seconds[0] / seconds[1])
    return ratios
