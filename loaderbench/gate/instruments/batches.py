"""The instrument for the output of a user's loader, which is its batches over two epochs."""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace

from loaderbench import clock
from loaderbench.gate import observer
from loaderbench.gate.instruments.instrument import Instrument
from loaderbench.gate.instruments.output import with_differences
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.forks import forked, together
from loaderbench.gate.worker.messages import Pair, Task
from loaderbench.gate.worker.processes import Stopped, reap
from loaderbench.output.outputs import Difference
from loaderbench.timing import outputs
from loaderbench.timing.outputs import EpochOutputs, Piece, Stream

_pieces: Generator[Piece, None, None]  # in a fork that is read side by side with another


@dataclass(frozen=True)
class Batches:
    """What reading a user's loader showed on one side."""

    epochs: EpochOutputs
    probes: list[int]  # that fired while it was set up and read


class BatchesInstrument(Instrument[Batches]):
    """Reads two epochs of a user's loader, whose batches are its output."""

    reading_type = Batches

    def measure(self, case: OpenCase) -> Batches | None:
        epochs = read(case)
        return Batches(epochs, observer.fired()) if epochs else None

    def judge(
        self, verdict: Verdict, readings: Pair[Batches], tasks: Pair[Task], worker: Worker
    ) -> Verdict:
        base, head = readings
        if not base.epochs.extent:  # it gave no batch
            return verdict
        plain = replace(tasks[0], probes=None), replace(tasks[1], probes=None)
        found = worker.call(differences, plain, base.epochs, head.epochs)
        verdict = replace(
            verdict, output_seen=base.epochs.extent.seen, covered=(*base.probes, *head.probes)
        )
        return with_differences(verdict, found, has_output=True)


def read(case: OpenCase) -> EpochOutputs | None:
    """Read two epochs of a user's loader, as far as the task allows. Other cases give None."""
    if not case.operation.epochs:
        return None
    case.reseed()
    with case.operation.epochs() as epochs:
        reading = Stream(epochs, case.task.seconds, case.task.extent, case.own_folders).read()
    case.prove_imports()
    return reading


def begin(case: OpenCase) -> None:
    """Set the loader up in this fork, so that `next_piece` can read it bit by bit."""
    global _pieces
    case.start_seeded()
    assert case.operation.epochs
    case.reseed()
    epochs = case.operation.epochs().__enter__()  # for as long as this fork lives
    _pieces = Stream(epochs, math.inf, case.task.extent, case.own_folders).pieces()


def next_piece(_: OpenCase) -> Piece | None:
    return next(_pieces, None)


def differences(tasks: Pair[Task], base: EpochOutputs, head: EpochOutputs) -> list[Difference]:
    """Read the loader again on both sides, and return how their batches differ.

    The tasks must have the base's extent.
    """
    reap()
    reasons: list[str] = []

    def rerun(seed: int) -> EpochOutputs:
        """Read the base once more with another seed, to learn how much it varies by itself."""
        with forked([replace(tasks[0], entropy=seed)]) as [fork]:
            try:
                fork.call(OpenCase.start_seeded)
                return fork.call(read) or EpochOutputs()
            finally:
                reasons.extend([fork.failure.reason] if fork.failure else [])

    def side_by_side() -> outputs.Pairs:
        """Yield the same piece of output from both sides, one after another."""
        deadline = clock.monotonic() + 2 * (base.seconds + head.seconds)
        with forked(tasks) as forks:
            try:
                together(forks, begin)
                while not (head.is_cut and clock.monotonic() > deadline):
                    old, new = together(forks, next_piece)
                    yield old, new
            finally:
                reasons.extend(fork.failure.reason for fork in forks if fork.failure)

    try:
        return outputs.differences(base, head, rerun, side_by_side)
    except Stopped:
        how = f"they differ, and could not be read again: {'; '.join(reasons)}"
        return [Difference("the batches", how, comparable=False)]
