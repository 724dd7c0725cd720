"""Recordings and queries that are drawn at random, so that nobody has to foresee their kinds.

Each function takes a seeded generator, and so both sides of a comparison get the same.
"""

from dataclasses import replace
from random import Random

import numpy as np

from benchmarks.scenarios.recordings import Intervals, Screen, Sequence, Session, Spikes, Trial

START = 10.0  # seconds, around which every device begins
SECONDS = 12.0  # for which it lasts, about
_RATES = 4, 7.3, 8, 19.9, 30, 51.1, 200  # Hz
_FAST_RATE = 12_007  # Hz, which gives more rows than a library would read at once
_TYPES = "float32", "float32", "float32", "float64", "int16", "uint8"


def sequence(chance: Random, is_shifted: bool, dtype: str = "") -> Sequence:
    """Draw a sequence. Its NaNs come singly and in runs, and some of its signals share a shift."""
    rate = _FAST_RATE if chance.random() < 0.1 else chance.choice(_RATES)
    rows, dtype = int(SECONDS * rate), dtype or chance.choice(_TYPES)
    signals = chance.choice([1, 2, 4] if rate == _FAST_RATE else [1, 2, 5, 9, 24])
    gaps = [(chance.randrange(rows - 3), chance.randint(1, 3)) for _ in range(chance.randrange(4))]
    nans = [first + step for first, length in gaps for step in range(length)]
    planes = chance.choices(range(min(3, signals)), k=signals) if chance.random() < 0.5 else ()
    memmap = chance.random() < 0.5
    return Sequence(
        signals,
        rate,
        START + chance.uniform(-0.5, 0.5),
        rows,
        dtype,
        memmap,
        shifts=(chance.uniform(-0.2, 0), chance.uniform(0, 0.3)) if is_shifted else None,
        nans=tuple(nans) if dtype.startswith("float") else (),
        last_row=chance.randrange(2),
        seed=chance.randrange(1000),
        fortran=not memmap and chance.random() < 0.3,
        planes=tuple(planes),
    )


def screen(chance: Random) -> Screen:
    """Draw a screen. Its frames may be unevenly spaced, and its stimuli may be shown again."""
    trials: list[Trial] = []
    while sum(trial.seconds for trial in trials) < SECONDS:
        modality = chance.choice(["video", "video", "image", "blank", "invalid"])
        tier = chance.choice(["train", "train", "train", "test"])
        if modality in ("blank", "invalid"):
            trials.append(Trial(modality, chance.uniform(0.05, 0.6), modality, None))
        elif (earlier := [*_first_showings(trials, modality)]) and chance.random() < 0.3:
            trials.append(replace(trials[first := chance.choice(earlier)], repeats=first))
        else:
            trials.append(Trial(modality, chance.uniform(0.3, 2.5), tier, chance.random() < 0.9))
    is_named = chance.random() < 0.4
    return Screen(
        size=(chance.randint(4, 9), chance.randint(4, 12)),
        rate=chance.choice([8, 13.7, 30]),
        start=START + chance.uniform(-0.5, 0.5),
        dtype=chance.choice(["uint8", "uint8", "float32", "float64"]),
        named=is_named,
        says_named=is_named or None,
        trials=tuple(trials),
        seed=chance.randrange(1000),
        fortran=chance.random() < 0.2,
        jitter=chance.choice([0, 0.9]),
    )


def _first_showings(trials: list[Trial], modality: str) -> list[int]:
    return [at for at, one in enumerate(trials) if one.modality == modality and one.repeats is None]


def intervals(chance: Random) -> Intervals:
    """Draw labels whose rows come in any order, and may overlap, touch or hold one another."""

    def row() -> tuple[float, float]:
        start = START - 1 + chance.randrange(4 * int(SECONDS + 2)) / 4
        return start, start + chance.choice([0, 0.25, 0.5, 2, 6])

    labels = [
        tuple(row() for _ in range(chance.randint(1, 9))) for _ in range(chance.randint(1, 4))
    ]
    return Intervals(tuple(zip("dcba", labels, strict=False)), START, START + SECONDS)


def spikes(chance: Random) -> Spikes:
    """Draw neurons, of which any may be silent."""
    counts = [*chance.choices([0, 0, 1, 7, 300], k=chance.randint(1, 5)), 40]
    chance.shuffle(counts)
    return Spikes(tuple(counts), start=START, end=START + SECONDS, seed=chance.randrange(1000))


def session(chance: Random) -> Session:
    devices: dict[str, object] = {"screen": screen(chance)}
    devices["responses"] = sequence(chance, is_shifted=chance.random() < 0.7, dtype="float32")
    for name in "eye_tracker", "treadmill":
        devices[name] = sequence(chance, False, chance.choice(["float32", "float64"]))
    return Session(devices)


def queries(chance: Random, rate: float, near: list[float], is_sorted: bool) -> list[np.ndarray]:
    """Draw queries of a device that is stored at this `rate`. Some begin or end `near` a time."""
    found = []
    for _ in range(12):
        count = chance.choice([1, 2, 3, 6, 6, 16, 60])
        steps = np.arange(count) / (rate * chance.choice([1, 1, 0.31, 0.5, 2, 3.7]))
        if chance.random() < 0.25:
            steps = np.sort([chance.uniform(0, steps[-1] + 1 / rate) for _ in steps])
        times = START + chance.uniform(-1, SECONDS) + steps
        if near and chance.random() < 0.5:
            times = chance.choice(near) + chance.uniform(-1, 1) / rate + steps
            times -= chance.choice([0, steps[-1]])
        if not is_sorted and chance.random() < 0.25:
            times = np.array(chance.choices(times.tolist(), k=count))
        found.append(times)
    return found
