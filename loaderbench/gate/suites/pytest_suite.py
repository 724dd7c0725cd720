"""A project's tests as a suite. pytest collects and runs them, and each is a case."""

import gc
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.cases import Case, Extras
from loaderbench.errors import Skip, UserError
from loaderbench.gate import observer
from loaderbench.gate.calls.rewriting import Compiler
from loaderbench.gate.calls.stopwatch import CallStopwatch
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.suites import Listing, Place
from loaderbench.operation import Operation

if TYPE_CHECKING:
    from loaderbench.gate.suites.pytest_session import PytestSession

TIMEOUT = 120  # seconds for one test, after which it counts as hung
LISTING_TIMEOUT = 600  # seconds to collect all tests, which imports all that they use
# There are far more tests than benchmarks, so a loop over one growing object may spend less on
# reading it after each call. Its last state is always read. The unit is a snapshot's cost.
_ALLOWANCE = {"state": (200_000, 100)}
# These belong to the tests, whatever pytest collects. A package's `testing` is part of its library.
_OF_THE_TESTS = re.compile(r"(^|/)(tests/|conftest\.py$)|^(test|testing)/")
# pytest may be set to collect from the library's own modules too. Those have none of these words.
_NAMED_AS_A_TEST = re.compile(r"(test|bench|(\b|_)(spec|check)).*\.py$")

_session: "PytestSession | None" = None  # of this fork


@dataclass(frozen=True)
class PytestSuite:
    """The tests that `pytest` runs in a folder, as the `Suite` of a gate."""

    folder: Path = Path()  # from the top of the repository
    extras: Extras = Extras()
    protection: Protection = Protection()  # for sides that bring none of their own
    modules: frozenset[str] = frozenset()  # the files in which pytest has found tests
    collected: frozenset[tuple[str, str]] = frozenset()  # the file and id of a fork's other tests
    times_calls: bool = False

    runner = ("pytest",)
    preloaded = ()
    combinations = ((),)

    @property
    def computed_in(self) -> str:
        return self.extras.computed_in

    @property
    def oracle(self) -> dict[str, str]:
        return {}

    @property
    def small(self) -> dict[str, str]:
        return {}

    def records_calls(self, case: Case) -> bool:
        return case.type != "opaque test"

    def owns(self, path: str) -> bool:
        """Tell whether a file, by its path in the repository, is a test, its helper or its data."""
        is_a_module = path in self.modules and _NAMED_AS_A_TEST.search(path)
        return bool(is_a_module or _OF_THE_TESTS.search(path))

    def caller_name(self, side: Side, file: str) -> str:
        path = file.removeprefix(f"{side.folder}/")
        return path if path != file and self.owns(path) else ""

    def timeout(self, case: Case | None) -> float:
        return TIMEOUT if case and case.benchmark else LISTING_TIMEOUT

    def as_skip(self, error: BaseException) -> None:
        return None

    def generation(self) -> int:
        return 0

    def list(self, place: Place, patterns: Sequence[str]) -> Listing:
        return Listing(tuple(self._start(place, None).cases(self.extras)))

    def load(self, case: Case, place: Place) -> None:
        """Start this fork's session. The calls that collecting makes belong to no test."""
        top, stopwatch = str(place.side.folder), None
        if self.times_calls:
            observer.start(top, "", str(place.scratch / observer.FOLDER))
            name_of = partial(self.caller_name, place.side)
            compiler = Compiler(name_of, place.scratch.parent.parent, sees_lookups=False)
            stopwatch = CallStopwatch(top, compiler)
        if place.recorder:
            place.recorder.stop()
            ledger = place.recorder.ledger
            ledger.is_importing, ledger.allowance = False, ledger.allowance | _ALLOWANCE
        self._start(place, {(case.module, case.benchmark), *self.collected}).stopwatch = stopwatch
        if self.times_calls:  # or a test now and then pays for a search through all that pytest has
            gc.freeze()

    def open(self, case: Case, place: Place) -> Operation:
        """Return an operation that runs one test, for a profile."""
        if not _session:
            self.load(case, place)

        def run() -> None:
            if (ran := session().run(case, repeats=True)).status != "passed":
                raise Skip(f"the test does not pass each time that it is run: {ran.reason}")

        return Operation(run)

    def _start(self, place: Place, tests: set[tuple[str, str]] | None) -> "PytestSession":
        global _session
        try:
            from loaderbench.gate.suites.pytest_session import PytestSession
        except ModuleNotFoundError:
            raise UserError(
                "pytest is not installed here. Install it, with all that the tests need."
            ) from None
        self.protection.allowing(place.side.root, place.scratch.parent.parent).enforce()
        # An example that failed on one side would otherwise be tried again there, and only there.
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(place.scratch / "hypothesis")
        _session = PytestSession(place.side.folder, self.folder, place.scratch, tests)
        place.imports.prove()
        return _session


def session() -> "PytestSession":
    """Return the session that this fork has loaded."""
    assert _session
    return _session
