"""The measured library beside the reference library: is it right, and how far from the floor?"""

import time

import numpy as np

from harness.library import REFERENCE, Library, measured
from harness.workloads import dataloaders, interpolators
from harness.workloads.cases import LEAST_SAMPLES, MOST_SAMPLES, SAMPLING_SECONDS
from loaderbench.batches import arrays
from loaderbench.errors import Skip
from loaderbench.operation import Operation
from loaderbench.output import differences


def _operation(name: str, library: Library, start: float = 0.0) -> Operation:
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
    """The largest absolute difference, or 0 within rounding. Axes of length 1 do not count."""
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
    assert ours.output and reference.output
    return difference(ours.output(), reference.output())


def checked(name: str) -> Operation:
    """On sequences that start at 10 s: a start at 0 hides a forgotten `start_time`."""
    return _operation(name, measured(), start=10.0)


def error(name: str) -> float:
    return _error(checked(name), _operation(name, REFERENCE, start=10.0))


def headroom(name: str) -> list[float]:
    """The library's time over the reference's, from turns in alternating order."""
    sides = [_operation(name, library) for library in (measured(), REFERENCE)]
    try:
        same = _error(*sides) == 0
    except ValueError:
        same = False
    if not same:
        raise Skip("the output differs from the reference's, so the times cannot be compared")
    calls = [side.warm_up(0.005) for side in sides]
    ratios, deadline = [], time.monotonic() + SAMPLING_SECONDS
    for turn in range(MOST_SAMPLES):
        if turn >= LEAST_SAMPLES and turn % 2 == 0 and time.monotonic() > deadline:
            break
        seconds = {side: sides[side].time(calls[side]) for side in (turn % 2, 1 - turn % 2)}
        ratios.append(seconds[0] / seconds[1])
    return ratios
