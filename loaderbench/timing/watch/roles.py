"""The roles of a run's functions and loaders: which hold the loop, pass batches on or validate."""

from collections.abc import Collection, Sequence

from loaderbench.timing.watch.activities import (
    Activities,
    Function,
    function_of,
    functions_in,
    is_source,
    runs_a_model,
)
from loaderbench.timing.watch.loaders import LoaderLog
from loaderbench.timing.watch.timeline import SampledStack

# A generator that takes more of the time between batches may be the training loop itself.
_WHOLE_LOOP = 0.95  # of the sampled time


def roles(
    logs: Sequence[LoaderLog],
    seen: Sequence[SampledStack],
    sampled: dict[int, float],
    around_steps: set[Function],
    around_loaders: set[Function],
    sources: Collection[str],
    uses_gpu: bool,
) -> Activities:
    """Work out which functions hold the loop or pass batches on, and which loaders validate.

    `sampled` has the time of each of `seen`. The two sets have the functions that were on the stack
    at a step, and at a request for a batch.
    """
    training = {log.number for log in logs if log.trained > log.batches / 2}
    untrained = {
        log.number
        for log in logs
        if around_steps and log.number not in training and (training or not log.trained)
    }
    # Where no loader is trained on, batches that meet no model may feed a step that Python cannot
    # see, such as one in a CUDA graph.
    evaluated = {one.loader for one in seen if runs_a_model(one.stack)}
    validating = untrained if training else untrained & evaluated
    around_models = functions_in(one.stack for one in seen if runs_a_model(one.stack))
    passing: dict[Function, int] = {}
    for log in logs:
        for function, is_iterator in log.callers:
            if function in around_steps:
                continue
            if log.number in training:
                passes = is_iterator or function not in around_models
            else:
                passes = is_iterator and function not in around_models
                passes &= bool(around_steps) or _share(function, seen, sampled) < _WHOLE_LOOP
            if passes:
                passing.setdefault(function, log.number)
    loop = around_steps or around_loaders - passing.keys() or _around_sources(seen, sources)
    return Activities(loop, passing, untrained, validating, sources, uses_gpu)


def _share(function: Function, seen: Sequence[SampledStack], sampled: dict[int, float]) -> float:
    """Return the share of the sampled time in which a function was on the stack."""
    if function[1].endswith(("__iter__", "__next__")):  # which no training loop is written in
        return 0
    inside = (ns for n, ns in sampled.items() if function in map(function_of, seen[n].stack))
    return sum(inside) / (sum(sampled.values()) or 1)


def _around_sources(seen: Sequence[SampledStack], sources: Collection[str]) -> set[Function]:
    """Return the functions from which a declared source was seen to be called."""
    found = set()
    for one in seen:
        depths = [n for n, frame in enumerate(one.stack) if is_source(frame, sources)]
        found |= functions_in([one.stack[: depths[0]]]) if depths else set()
    return found
