"""What an instrument is, and the evidence that all instruments give on one case."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from loaderbench.gate.instruments.inputs import Input
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.verdicts import Verdict
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Failure, Pair, Task

Reading = TypeVar("Reading")
# Output is compared in every case that a change reaches, and resources where it runs changed code.
# Work is slow to count, and is counted only where it may explain a change of time.
Stage = Literal["output", "resources", "work"]


class Instrument(ABC, Generic[Reading]):
    """One kind of measurement that needs no quiet machine.

    It takes a reading of a case on each side, and then judges the two. It has no state of its own.
    """

    reading_type: type[Reading]  # that can be stored as JSON, such as a frozen dataclass
    stage: Stage = "output"

    @abstractmethod
    def measure(self, case: OpenCase) -> Reading | None:
        """Take a reading in the case's fork, or return None if the instrument does not apply."""

    def finish(self, case: OpenCase, reading: Reading | None) -> Reading | None:
        """Complete the reading, once all later instruments have measured and finished."""
        return reading

    def judge(
        self, verdict: Verdict, readings: Pair[Reading], tasks: Pair[Task], worker: Worker
    ) -> Verdict:
        """Add to the verdict what the readings of base and head show.

        This runs in the command. To check a suspicion, it can have the worker run the tasks again.
        """
        return verdict


@dataclass(frozen=True)
class Evidence:
    """All that one untimed run of a case showed on one side."""

    trace: Trace
    failure: Failure | None = None
    readings: dict[str, Any] = field(default_factory=dict)  # by the instrument's class name
    setup: float = 0  # seconds, roughly
    inputs: list[Input] = field(default_factory=list)
    peak: int = 0  # bytes beyond those that the process began with, roughly

    def of(self, instrument: type[Instrument[Reading]]) -> Reading | None:
        """Return this instrument's reading, or None if it took none."""
        return self.readings.get(instrument.__name__)
