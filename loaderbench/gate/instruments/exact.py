"""Exact evidence comes from one untimed run of a case, under each instrument in this list."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loaderbench import clock
from loaderbench.gate.instruments import gathering, inputs, memory, reach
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


def observe(case: OpenCase, instruments: Sequence[type[Instrument[Any]]]) -> Evidence:
    """Set the case up under the tracer, and take a reading with each instrument."""
    case.inherited_bytes, began = memory.held(), clock.now()
    gathering.start_tracing(case)
    case.step(case.start_seeded)
    setup = clock.now() - began
    readings = {kind: case.step(kind().measure, case) for kind in instruments}
    for kind in reversed(instruments):
        readings[kind] = case.step(kind().finish, case, readings[kind])
    case.step(case.close)
    case.end_steps()
    trace = reach.finish(case)
    by_name = {kind.__name__: one for kind, one in readings.items() if one is not None}
    evidence = Evidence(trace, readings=by_name, setup=setup, inputs=inputs.read(case))
    batches = evidence.of(BatchesInstrument)
    if batches and batches.extent and batches.extent.seen.how != "whole":
        # The batches that were not read may take other paths.
        return replace(evidence, trace=replace(trace, blind=True))
    return evidence
