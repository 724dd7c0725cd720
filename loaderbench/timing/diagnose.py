"""Where the time of each batch goes, from the dataset to the end of the step."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import starmap
from statistics import fmean
from typing import Any

import psutil

from loaderbench.family import tree_faults, tree_reads
from loaderbench.loaders import LoaderError
from loaderbench.loaders.introspection import inner_loaders, is_node, is_torch_loader, loaders_in
from loaderbench.loaders.state import DeclaredState
from loaderbench.memory import tree_pss
from loaderbench.stages import SpanLog
from loaderbench.timing import guard, probes
from loaderbench.timing.attribution import BatchCost
from loaderbench.timing.benchmark import one_at_a_time
from loaderbench.timing.consumer import InTurn
from loaderbench.timing.diagnosis import Diagnosis, EpochStart
from loaderbench.timing.recorder import Detail, Recorder, Wait
from loaderbench.timing.report import Report, Usage
from loaderbench.timing.step import StepTimer
from loaderbench.timing.timer import BatchTimer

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
_TOGETHER = 64  # batches that are added up at once. A run of the default length ends before that
_SLIGHT_START = 0.02  # of an epoch. A start that takes less is not worth timing a second time
_NOTABLE_START = 0.25  # seconds of a start, from which a user is told that it was left out
_FROM_STORAGE = 0.1  # of the bytes that were read. With less from storage, the cache served them
_PAGE = 4096  # bytes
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
    recorder, diagnosis = Recorder(Detail.STAGES), Diagnosis()
    timer = BatchTimer(loader, recorder, n_batches, n_warmup, timeout)
    step_timer = None if step is None else StepTimer(step)
    with one_at_a_time, ExitStack() as undo:
        before = guard.attempt(guard.LOAD, _counters) or []
        undo.enter_context(recorder.recording())
        if "torch.utils.data" in sys.modules:
            from loaderbench.timing import patches

            undo.enter_context(patches.for_recording(recorder.detail))
            if step_timer:
                patches.wrap_passes(step_timer.time_pass, undo)
        state = undo.enter_context(DeclaredState(loader))
        undo.enter_context(_probes(loader, recorder))
        with timer:
            costs = _run(timer, step_timer, recorder, diagnosis)
            # While the workers are still there.
            usage, machine = _usage(before, len(costs)), recorder.load.machine()
            for wait in timer.timed:
                diagnosis.add(wait, costs[wait.number])
            epochs = None if isinstance(loader, Iterator) else _epochs(timer, diagnosis, recorder)

    diagnosis.first = timer.first_batch_time
    for wait in timer.waits:
        if wait.restart:
            diagnosis.restarts.add(wait.seconds)
    notes = ([_REBUILT] if state.had_workers else []) + sorted(recorder.notes)
    if timer.timed and not (recorder.passes or notes or "fetch" in diagnosis.totals.stages()):
        notes.append(_CONSUMER_ONLY)
    loaders = [one.settings for one in recorder.passes]
    return diagnosis.report(
        loaders, machine, epochs, notes, timer.notes, usage=usage, rebuilt=state.had_workers
    )


def _run(
    timer: BatchTimer, step_timer: StepTimer | None, recorder: Recorder, diagnosis: Diagnosis
) -> list[BatchCost]:
    """Take every batch and run its step. Return the cost of each, those of the warm-up too."""
    costs: list[BatchCost] = []
    done: list[tuple[Wait, SpanLog]] = []
    for wait in timer:
        if step_timer:
            step_timer.run(timer.batch)
        done.append((wait, recorder.tracer.take()))
        if len(done) == _TOGETHER:
            costs += starmap(diagnosis.cost_of, done)
            done.clear()
    return [*costs, *starmap(diagnosis.cost_of, done)]


def _probes(loader: Any, recorder: Recorder) -> ExitStack:
    """Put timers into what loads with no DataLoader, until the returned stack is closed.

    Those inside a DataLoader are put there by its iterator.
    """
    inside, objects = list(inner_loaders(loader)), list(loaders_in(loader))
    found = [probes.Probes(one.dataset) for one in inside if not is_torch_loader(one)]
    if not inside and not any(map(is_torch_loader, objects)):
        found.append(probes.Probes(loader))  # it may be a dataset itself
    for node in objects:
        if is_node(node) and hasattr(node, "method"):
            if node.method == "process" and node.num_workers:
                recorder.notes.add(_NODE_PROCESSES)
            else:
                found.append(probes.Probes(getattr(node.map_fn, "__self__", None)))
                found[-1].add(node, "map_fn", "fetch")
    stack = ExitStack()
    for each in found:
        stack.enter_context(each)
    return stack


def _epochs(timer: BatchTimer, diagnosis: Diagnosis, recorder: Recorder) -> EpochStart | None:
    """Find out how much the start of an epoch weighs. Return None if it is slight or unknown."""
    if not timer.timed:
        return None
    if restarts := [wait for wait in timer.waits if wait.restart]:
        return EpochStart(
            fmean(wait.seconds for wait in restarts), restarts[-1].number / len(restarts)
        )
    stages = diagnosis.totals.stages()
    loop = stages["wait"].mean + (stages["step"].mean if "step" in stages else 0)
    if timer.first_batch_time < _SLIGHT_START * loop * (timer.length or len(timer.waits)):
        return None
    if not timer.length:
        if timer.first_batch_time > _NOTABLE_START:
            recorder.notes.add(_NO_END)
        return None
    # The first start may have done what no later one does, so time another.
    start = timer.time_a_start()
    return EpochStart(start, timer.length) if start else None


def _counters() -> list[int]:
    """Return the page faults, the bytes from storage and the bytes read, of all our processes."""
    return [tree_faults(), *tree_reads()] if psutil.LINUX else []


def _usage(before: list[int], batches: int) -> Usage | None:
    """Return what the processes have used since the `_counters` were `before`."""
    if not before or not batches:
        return None
    counts = zip(before, _counters(), strict=True)
    faults, storage, read = (max(0, later - earlier) for earlier, later in counts)
    # Read calls miss memory maps, so a page for each batch is the least that counts as reading.
    from_cache = storage < max(_FROM_STORAGE * read, _PAGE * batches)
    return Usage(tree_pss(), faults, storage, from_cache, batches)
