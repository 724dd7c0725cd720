"""Running a case's checks on any number of revisions, to learn at which each one is right."""

from collections.abc import Sequence
from dataclasses import replace

from loaderbench.gate.engine import Gate
from loaderbench.gate.instruments import audit
from loaderbench.gate.instruments.audit import CheckOutcome
from loaderbench.gate.sides import Side
from loaderbench.gate.worker.messages import Task


def outcomes(gate: Gate, name: str, sides: Sequence[Side]) -> list[dict[str, CheckOutcome]]:
    """Return, for each side, how each check of a case ends, on the suite's smallest data."""
    if name not in gate.listed:
        gate.cases([], controls=True)
    suite, case = gate.suite, gate.listed[name]
    tasks = [Task(suite, replace(side, environment=suite.small), case) for side in sides]
    oracle = Task(suite, replace(sides[-1], environment=suite.small | suite.oracle), case)
    return gate.worker.call(audit.of_each, tasks, oracle if suite.oracle else None)
