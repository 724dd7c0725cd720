"""The outputs that a comparison checks: all of a case's queries, and the same case on the edges.

Nothing here is timed, so a change here raises no revision.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import synthetic
from harness.workloads import configs
from harness.workloads.data import Data, scratch_view
from loaderbench.batches import digest, leaves
from loaderbench.errors import Skip
from loaderbench.operation import Checks, Operation

SIZE = synthetic.Size("edges", neurons=24, height=16, width=32, videos=2, frames=90, intervals=20)
START = 10.41  # seconds. 0 would hide a forgotten `start_time`. The end is just past the last row
RATE = 20.0  # Hz. Its sample times are not exact in binary, and row 100 has NaNs


class Edges(Data):
    """Small recordings that start late, and have blanks, NaNs and sessions of unlike length."""

    size = SIZE

    def config(self, **settings: Any) -> dict[str, Any]:
        config = configs.training(**{"stride": 5, **settings})
        config["dataset"]["modality_config"]["screen"]["include_blanks"] = True
        return config

    def sessions(self, count: int, config: object) -> list[Path]:
        specs = [
            synthetic.Session(replace(SIZE, videos=SIZE.videos + seed % 2), seed, start=START)
            for seed in range(count)
        ]
        return [scratch_view(synthetic.cached(synthetic.Sessions((s,))) / s.name) for s in specs]

    def device(self, kind: str, memmap: bool | None = None, start: float = 0) -> tuple[Path, int]:
        spec: Any = self.spec(kind, memmap)
        spec = replace(spec, start=spec.start + START)
        if isinstance(spec, synthetic.Sequence):
            spec = replace(spec, rate=RATE, nans=True)
        return synthetic.cached(spec), spec.nbytes

    def queries(self) -> list[np.ndarray]:
        return list(self.named_queries().values())

    def named_queries(self) -> dict[str, np.ndarray]:
        """Return the times of each query that meets an edge, by the name of that edge."""
        screen = replace(SIZE.screen(), start=SIZE.screen().start + START)
        onsets = np.concatenate([times for _, times in screen.trials()])
        end, chunk = START + SIZE.seconds, np.arange(configs.FRAMES) / 30 + 0.004
        samples = START + np.arange(round(SIZE.seconds * RATE) - 1) / RATE
        labels = np.load(self.device("time_interval")[0] / "train.npy").ravel()
        return {
            "a start time other than 0": screen.start + 0.5 + chunk,
            "a trial boundary": screen.start + screen.period - 1.5 + chunk,
            "a blank": onsets[SIZE.frames] + chunk[:10],
            "NaNs": START + 100 / RATE - 0.5 + chunk,
            "the start of the recording": START - 0.5 + chunk,
            "the end of the screen": onsets[-1] - 1 + chunk,
            "the end of the recording": end - 1 + chunk,
            "the exact end time": np.array([end]),
            "the stored times themselves": np.unique(np.concatenate([onsets, samples, labels])),
            "one time": screen.start + chunk[7:8],
            "times outside the recording": chunk,
            "an empty query": np.empty(0),
        }


def checked(build: Callable[[Data | None], Operation], data: Data | None) -> Operation:
    """Set a case up on this data, and return its operation with checks of its output."""
    operation = build(data)
    return replace(
        operation,
        first_checks=partial(of_queries, operation),
        last_checks=partial(beside_queries, operation, build),
    )


def of_queries(operation: Operation) -> Checks:
    """Return a check of each query that the timed calls ask."""
    if not (answer := operation.answer):
        return {}
    queries = operation.queries
    checks: Checks = {f"query {n}": partial(answer, q) for n, q in enumerate(queries, 1)}
    # The second call must not overwrite what the first returned.
    checks["two queries in a row"] = lambda: [answer(query) for query in queries[:2]]
    checks["whether a result is writable"] = lambda: is_writable(answer(queries[0]))
    return checks


def is_writable(result: object) -> bool:
    """Tell whether a caller may change all of a result's arrays in place. A tensor has no flag."""
    return all(leaf.flags.writeable for _, leaf in leaves(result) if isinstance(leaf, np.ndarray))


def beside_queries(operation: Operation, build: Callable[[Data], Operation]) -> Checks:
    """Return the checks that need a loader or a recording of their own.

    `build` sets the same case up on other data.
    """
    checks = {"its data": operation.output} if operation.output and not operation.answer else {}
    if not (operation.answer or operation.epoch):
        return checks
    try:
        edge = build(edges := Edges())
    except Skip:
        return checks
    except Exception:
        return checks | {"opening a small recording": lambda: build(edges).burst}
    checks["opening a small recording"] = lambda: edge.burst
    if edge.epoch:
        return checks | _of_epoch(edge.epoch)
    named = edges.named_queries()
    if edge.answer and len(edge.queries) == len(named):
        checks |= {
            name: partial(edge.answer, q) for name, q in zip(named, edge.queries, strict=True)
        }
    return checks


def _of_epoch(make: Callable[..., Any]) -> Checks:
    """Return checks of an epoch's batches, its end and its shuffling. `make` gives a loader."""

    @cache
    def begun() -> tuple[list[Any], Iterator[Any]]:
        """Take one unshuffled epoch, and return its batches and the iterator after them."""
        loader = make(shuffle=False)
        return list(itertools.islice(rest := iter(loader), len(loader))), rest

    def shuffles() -> bool:
        return digest(list(itertools.islice(make(shuffle=True), 2))) != digest(begun()[0][:2])

    return {
        "a whole epoch": lambda: begun()[0],
        "the end of an epoch": lambda: len(list(itertools.islice(begun()[1], 1))),
        "shuffling": shuffles,
    }
