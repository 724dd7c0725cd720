"""Where the time of each batch goes, from the dataset to the end of the step."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import psutil

from loaderbench.family import tree_faults, tree_reads
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import inner_loaders, is_node, is_torch_loader, loaders_in
from loaderbench.loaders.state import DeclaredState
from loaderbench.memory import tree_pss
from loaderbench.timing import guard, probes
from loaderbench.timing.attribution import BatchCost
from loaderbench.timing.benchmark import one_at_a_time
from loaderbench.timing.observer import Observer
from loaderbench.timing.report import Diagnosis, EpochStart, Report, Usage
from loaderbench.timing.timer import BatchTimer, InTurn

_REBUILT = (
    "The loader's workers were already running, so a rebuilt copy was measured. "
    "The memory includes the original's idle workers."
)
_CONSUMER_ONLY = (
    "No DataLoader was found inside this loader, so this is the consumer's side, with any stages "
    "of your own in this process."
)
_NODE_PROCESSES = (
    "A ParallelMapper with method='process' cannot be seen into, so its time is unexplained. "
    "With method='thread' it can."
)
_NO_END = "No epoch ended and their length is unknown, so the stall leaves out their start."


def diagnose(
    loader: Iterable[Any],
    step: Callable[[Any], object] | None = None,
    n_batches: int | None = 50,
    n_warmup: int = 5,
    *,
    timeout: float | None = None,
) -> Report:
    """Time each stage of loading, inside the workers too, and say which costs most.

    `step` is called with every batch, those of the warm-up included, so it updates the model.
    The other arguments are those of `benchmark`. So is the state that is put back afterwards.
    """
    if step is not None and not callable(step):
        raise LoaderError(f"step must be a function of a batch, not {step!r}.")
    loader = InTurn.if_several(loader)
    timer, diagnosis = BatchTimer(loader, n_batches, n_warmup, timeout), Diagnosis()
    costs: list[BatchCost] = []
    with one_at_a_time, ExitStack() as undo:
        before, observer = guard.attempt(guard.LOAD, _counters) or [], Observer()
        undo.enter_context(observer.observing())
        if "torch.utils.data" in sys.modules:
            from loaderbench.timing.iterators import patched

            undo.enter_context(patched())
        state = undo.enter_context(DeclaredState(loader))
        undo.enter_context(_probes(loader, observer))
        run_step = probes.timed_step(step, undo) if step is not None else None
        with timer:
            for wait in timer:
                if run_step:
                    run_step(timer.batch)
                costs.append(diagnosis.cost_of(wait, observer.tracer.take()))
            # While the workers are still there.
            usage, machine = _usage(before, len(costs)), observer.load.machine()
            for wait in timer.timed:
                diagnosis.add(wait, costs[wait.number])
            epochs = None if isinstance(loader, Iterator) else _epochs(timer, diagnosis, observer)

    diagnosis.first = timer.first_batch_time
    for wait in timer.waits:
        if wait.restart:
            diagnosis.restarts.add(wait.seconds)
    notes = ([_REBUILT] if state.had_workers else []) + sorted(observer.notes)
    if timer.timed and not (observer.passes or notes or "fetch" in diagnosis.totals.stages()):
        notes.append(_CONSUMER_ONLY)
    loaders = [one.settings for one in observer.passes]
    return diagnosis.report(
        loaders, machine, epochs, notes, timer.notes, usage=usage, rebuilt=state.had_workers
    )


def _probes(loader: Any, observer: Observer) -> ExitStack:
    """Timers for what loads with no DataLoader. Those inside one are set by its iterator."""
    inside, objects = list(inner_loaders(loader)), list(loaders_in(loader))
    found = [probes.Probes(one.dataset) for one in inside if not is_torch_loader(one)]
    if not inside and not any(map(is_torch_loader, objects)):
        found.append(probes.Probes(loader))  # it may be a dataset itself
    for node in objects:
        if is_node(node) and hasattr(node, "method"):
            if node.method == "process" and node.num_workers:
                observer.notes.add(_NODE_PROCESSES)
            else:
                found.append(probes.Probes(getattr(node.map_fn, "__self__", None)))
                found[-1].add(node, "map_fn", "fetch")
    stack = ExitStack()
    for each in found:
        stack.enter_context(each)
    return stack


def _epochs(timer: BatchTimer, diagnosis: Diagnosis, observer: Observer) -> EpochStart | None:
    if not timer.timed:
        return None
    if restarts := [wait for wait in timer.waits if wait.restart]:
        return EpochStart(
            fmean(wait.seconds for wait in restarts), restarts[-1].number / len(restarts)
        )
    stages = diagnosis.totals.stages()
    loop = stages["wait"].mean + (stages["step"].mean if "step" in stages else 0)
    if timer.first_batch_time < 0.02 * loop * (timer.length or len(timer.waits)):
        return None
    if not timer.length:
        if timer.first_batch_time > 0.25:
            observer.notes.add(_NO_END)
        return None
    # The first start may have done what no later one does, so time another.
    start = timer.time_a_start()
    return EpochStart(start, timer.length) if start else None


def _counters() -> list[int]:
    return [tree_faults(), *tree_reads()] if psutil.LINUX else []


def _usage(before: list[int], batches: int) -> Usage | None:
    if not before or not batches:
        return None
    faults, storage, read = (max(0, a - b) for a, b in zip(_counters(), before, strict=True))
    # Read calls miss memory maps, so a page for each batch is the least that counts as reading.
    from_cache = storage < max(read / 10, 4096 * batches)
    return Usage(tree_pss(), faults, storage, from_cache, batches)
