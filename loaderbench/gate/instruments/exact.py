"""Exact evidence comes from one untimed run of a case, under each instrument in this list."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from loaderbench import clock
from loaderbench.gate import observer
from loaderbench.gate.instruments import inputs, memory, output, reach
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.instrument import Evidence, Instrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.worker.case import OpenCase

# They measure in this order, and finish in the opposite one. Those whose number of calls depends
# on the clock come last, so that the others find the case in the same state on both sides.
INSTRUMENTS: list[type[Instrument[Any]]] = [
    OutputInstrument,
    BatchesInstrument,
    CountsInstrument,
    SamplingInstrument,
    ResourcesInstrument,
]


def begin(case: OpenCase) -> None:
    """Do the case's imports, noting what they use. Its parent may have done so already."""
    if case.is_loaded:
        return
    case.inherited_bytes = memory.held()
    case.observe()
    if case.task.is_kept:
        inputs.start(case)
    case.step(case.load)


def find(case: OpenCase) -> Evidence:
    """Run a case only to learn whether the change reaches it, and stop as soon as it does."""

    def steps() -> Iterator[None]:
        begin(case)
        yield
        if case.recorder:
            case.recorder.stop()
        case.step(case.start_seeded)  # a teardown may count on a call having followed
        began = clock.now()
        yield from (case.step(output.run, case, name) for name in case.first_checks)
        if not case.recorder or clock.now() - began < reach.REPEATING:
            case.step(reach.repeat, case)
            yield
        yield from (case.step(output.run, case, name) for name in case.last_checks)

    for _ in steps():
        if set(observer.fired()).intersection(observer.plan.get("reaching", [observer.BLIND])):
            break
    trace = reach.Trace(reach.fired(case))
    if hasattr(case, "operation"):
        case.step(case.close)
    case.end_steps()
    return Evidence(trace, peak=memory.peak(case) - case.inherited_bytes)


def observe(
    case: OpenCase, instruments: Sequence[type[Instrument[Any]]], repeats: bool = False
) -> Evidence:
    """Set the case up, and take a reading with each instrument. It `repeats` as `find` does."""
    began = clock.now()
    begin(case)
    case.step(case.start_seeded)
    setup = clock.now() - began
    readings = {kind: case.step(kind().measure, case) for kind in instruments}
    if repeats:
        case.step(reach.repeat, case)
    for kind in reversed(instruments):
        readings[kind] = case.step(kind().finish, case, readings[kind])
    trace, peak = reach.finish(case), memory.peak(case) - case.inherited_bytes
    case.step(case.close)
    case.end_steps()
    by_name = {kind.__name__: one for kind, one in readings.items() if one is not None}
    evidence = Evidence(trace, None, by_name, setup, inputs.read(case), peak)
    batches = evidence.of(BatchesInstrument)
    if batches and (extent := batches.epochs.extent) and extent.seen.how != "whole":
        # The batches that were not read may take other paths.
        return replace(evidence, trace=replace(trace, fired=[observer.BLIND, *trace.fired]))
    return evidence
