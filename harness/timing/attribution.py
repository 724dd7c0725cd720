"""From the spans of each batch to the time of each stage, and what it cost the consumer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from harness.stages import MAX_STAGES, SpanLog, StagePath
from harness.timing.result import Result
from harness.timing.timer import Wait

ORDER = (
    *("prefetch", "fetch", "read", "decode", "transform", "batchify", "handover", "pin"),
    *("transfer", "release", "wait", "unexplained", "step", "forward", "backward"),
)
# From this share of the loop on, waiting for data is worth acting on.
STARVED = 0.1
_CONSUMER = "wait", "step"
_PARTS_OF_FETCH = "read", "decode", "transform"
_OUTSIDE_PREFETCH = "prefetch", "handover", "pin", "transfer", "release"


@dataclass(frozen=True)
class Stage(Result):
    """Seconds a batch, added up over workers and threads, with the stages inside it."""

    mean: float
    std: float
    p50: float
    p95: float
    own: float  # the mean, less the stages inside it
    cost: float  # how much of the consumer's loop `own` is to blame for
    parent: str | None
    samples: list[float]  # one for each timed batch


@dataclass(frozen=True, slots=True)
class BatchCost:
    """One batch, in ns."""

    own: dict[StagePath, int]
    wait: int
    blocked: int  # of the wait, while another thread or process worked on this batch
    unexplained: int


def attribute(log: SpanLog, wait: Wait) -> BatchCost:
    own = dict(log.totals)
    for path, total in log.totals.items():
        if path[:-1] in own:
            own[path[:-1]] -= total
    own.pop(("wait",), None)
    waited = wait.end - wait.start
    left = max(0, waited - sum(time for path, time in own.items() if path[0] == "wait"))
    blocked = 0
    if elsewhere := [span for span in log.spans if span[0][0] not in _CONSUMER]:
        start, end = min(span[1] for span in elsewhere), max(span[2] for span in elsewhere)
        blocked = min(left, max(0, min(end, wait.end) - max(start, wait.start)))
    return BatchCost(own, waited, blocked, left - blocked)


def summarize(costs: list[BatchCost]) -> dict[str, Stage]:
    """Each stage that was seen, after the one that holds it."""
    samples: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(costs))
    parents: dict[str, str | None] = {}
    own: dict[str, float] = defaultdict(float)
    cost: dict[str, float] = defaultdict(float)
    here, elsewhere = _blame(costs)
    for index, batch in enumerate(costs):
        for path, time in batch.own.items():
            names = _shown_as(path)
            if len(parents) >= MAX_STAGES:  # further names count for the stage around them
                names = tuple(name for name in names if name in parents or name in ORDER)
            time = max(0, time)
            for depth, name in enumerate(names):
                parents.setdefault(name, names[depth - 1] if depth else None)
                samples[name][index] += time / 1e9
            own[names[-1]] += time
            cost[names[-1]] += time * (here if path[0] in _CONSUMER else elsewhere)
        samples["wait"][index] = batch.wait / 1e9
        samples["unexplained"][index] = batch.unexplained / 1e9
        own["unexplained"] += batch.unexplained
        cost["unexplained"] += batch.unexplained * here
        parents.update(wait=None, unexplained="wait")

    def stage(name: str) -> Stage:
        times, scale = np.array(samples[name]), 1e9 * len(costs)
        p50, p95 = np.percentile(times, [50, 95]).tolist()
        spread = float(times.mean()), float(times.std()), p50, p95
        return Stage(*spread, own[name] / scale, cost[name] / scale, parents[name], samples[name])

    return {name: stage(name) for name in _in_order(parents, None)}


def _blame(costs: list[BatchCost]) -> tuple[float, float]:
    """What a second of work costs the loop: in the consumer's thread, and anywhere else."""
    times = [(path[0], time) for batch in costs for path, time in batch.own.items()]
    step = sum(time for top, time in times if top == "step")
    elsewhere = max(1, sum(time for top, time in times if top not in _CONSUMER))
    wait, blocked = sum(batch.wait for batch in costs), sum(batch.blocked for batch in costs)
    if blocked > STARVED * (wait + step):
        return 0, wait / elsewhere  # the workers set the pace: a faster consumer would only wait
    return 1, blocked / elsewhere


@lru_cache(maxsize=4 * MAX_STAGES)
def _shown_as(path: StagePath) -> StagePath:
    """The same names whichever thread did the work, each once."""
    if path[0] == "wait":
        path = path[1:]
    if path[0] not in ("step", *_OUTSIDE_PREFETCH):
        path = ("prefetch", *path)
    # Reading, decoding and transforming divide the time, so the innermost of them has it.
    outer = [name for name in path if name in _PARTS_OF_FETCH]
    return tuple(name for name in dict.fromkeys(path) if name not in outer or name == outer[-1])


def _in_order(parents: dict[str, str | None], parent: str | None) -> Iterable[str]:
    children = [name for name in parents if parents[name] == parent]
    for name in sorted(children, key=lambda name: (*ORDER, name).index(name)):
        yield name
        yield from _in_order(parents, name)
