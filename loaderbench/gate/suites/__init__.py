"""A suite lists cases, and opens one. Both happen in a fork of the worker, on one side."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from loaderbench.cases import Case, Variables
from loaderbench.errors import Skip
from loaderbench.gate.calls.recorder import Recorder
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.imports import Imports
from loaderbench.operation import Operation


class CannotRun(Exception):
    """The gate cannot run a case that asv would. That is no fault of the revision, and no skip."""


@dataclass(frozen=True)
class Listing:
    """The cases that a suite has, and the files whose cases are not known."""

    cases: tuple[Case, ...] = ()
    broken: dict[str, str] = field(default_factory=dict)  # why each such file cannot be imported
    passed_over: tuple[str, ...] = ()  # the files in which no case can match the patterns
    heavy: tuple[str, ...] = ()  # other packages' modules that listing the cases has imported


@dataclass(frozen=True)
class Place:
    """Where a fork runs: on which side, and with which folder for its own files."""

    side: Side
    scratch: Path
    imports: Imports
    is_small: bool = False  # the case runs at the suite's smallest size
    run: str = ""  # tells apart the observed runs that must not share what they set up
    recorder: Recorder | None = None


class Suite(Protocol):
    """A source of cases. It is sent to the worker, so it can be pickled, and imports little."""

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

    def records_calls(self, case: Case) -> bool:
        """Tell whether a case's calls are its output. If not, its checks return all of that."""

    def caller_name(self, side: Side, file: str) -> str:
        """Return the short name of a file whose calls are recorded, and "" for any other."""

    def timeout(self, case: Case | None) -> float:
        """Return the seconds for one step of a case, or for listing the cases."""

    def as_skip(self, error: BaseException) -> Skip | None:
        """Return the skip that the suite would make of an error under asv, if any."""

    def generation(self) -> int:
        """Return a number that changes when a case generates data for later ones."""

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        """List the cases that match, and perhaps others too."""

    def load(self, case: Case, place: Place) -> None:
        """Import what this case shares with the others of its module."""

    def open(self, case: Case, place: Place) -> Operation:
        """Set the case up."""
