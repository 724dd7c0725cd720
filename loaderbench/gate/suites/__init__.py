"""A suite lists cases, and opens one. Both happen in a fork of the worker, on one side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from loaderbench.cases import Case, Variables
from loaderbench.errors import Skip
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.imports import Imports
from loaderbench.operation import Operation


class CannotRun(Exception):
    """The gate cannot run a case that asv would. That is no fault of the revision, and no skip."""


@dataclass(frozen=True)
class Listing:
    cases: tuple[Case, ...] = ()
    broken: dict[str, str] = field(default_factory=dict)  # why each such file cannot be imported
    passed_over: tuple[str, ...] = ()  # the files in which no case can match the patterns


@dataclass(frozen=True)
class Place:
    """Where a fork runs."""

    side: Side
    scratch: Path
    imports: Imports
    is_brief: bool = False  # only a first look is taken


class Suite(Protocol):
    """It is sent to the worker, so it can be pickled, and imports little."""

    @property
    def runner(self) -> tuple[str, ...]:
        """Modules that every fork needs, even one that only lists the cases."""

    @property
    def preloaded(self) -> tuple[str, ...]:
        """Packages that the worker imports once for all forks, where they are installed."""

    @property
    def combinations(self) -> tuple[Variables, ...]:
        """The sets of environment variables under each of which its cases run. At least one."""

    @property
    def oracle(self) -> dict[str, str]:
        """Environment variables under which the cases give the right output, if there are any."""

    @property
    def small(self) -> dict[str, str]:
        """Environment variables under which the cases use their smallest data, if there are any."""

    @property
    def computed_in(self) -> str:
        """A narrower type of float whose rounding its outputs may carry, or the empty string."""

    def timeout(self, case: Case | None) -> float:
        """Seconds for one step of a case, or for listing the cases."""

    def as_skip(self, error: BaseException) -> Skip | None:
        """The skip that the suite would make of an error under asv, if any."""

    def generation(self) -> int:
        """A number that changes when a case generates data that later ones will find ready."""

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        """At least the cases that match."""

    def load(self, case: Case, place: Place) -> None:
        """Import what this case shares with the others of its module."""

    def open(self, case: Case, place: Place) -> Operation:
        """Set the case up."""
