"""Running many tests in one session of pytest, with the probes and the calls of each kept apart.

Each test's ending goes into a journal at once, so that a crash or a hang costs only that test.
"""

import builtins
import linecache
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench import clock
from loaderbench.cases import Case
from loaderbench.errors import frames_of, without_paths
from loaderbench.gate import observer
from loaderbench.gate.calls.ledger import SiteSummary
from loaderbench.gate.instruments import calls, exact, memory, reach
from loaderbench.gate.instruments.instrument import Evidence
from loaderbench.gate.suites.pytest_suite import PytestSuite, session
from loaderbench.gate.worker.case import OpenCase
from loaderbench.gate.worker.messages import Failure, Task
from loaderbench.loaders.generators import seed_globally

if TYPE_CHECKING:
    from loaderbench.gate.suites.pytest_session import Ran

SLICE = 20  # seconds, after which a session ends with its file, so that a deadline finds results


@dataclass(frozen=True)
class TestEnding:
    """What one run of a test showed on one side."""

    failure: Failure | None = None  # or its skip
    is_set_up: bool = True  # it was collected, and its fixtures were made
    is_absent: bool = False
    fired: list[int] = field(default_factory=list)  # the probes, while it ran
    calls: dict[str, SiteSummary] = field(default_factory=dict)

    @property
    def is_skipped(self) -> bool:
        """Whether the suite itself has skipped it, or does not have it."""
        return self.is_absent or bool(self.failure and self.failure.cause == "suite")

    @property
    def fails(self) -> bool:
        return bool(self.failure) and not self.is_skipped


def task_for(task: Task, tests: Sequence[Case], times_calls: bool = False) -> Task:
    """Turn a task into one whose fork collects these tests."""
    assert isinstance(task.suite, PytestSuite)
    collected = frozenset((test.module, test.benchmark) for test in tests)
    suite = replace(task.suite, collected=collected, times_calls=times_calls)
    return replace(task, suite=suite, case=tests[0])


def seed_for(case: OpenCase, test: Case) -> None:
    """Give a test its own random numbers, which are the same on both sides."""
    seed = zlib.crc32(test.name.encode(errors="replace"), case.task.entropy)
    case.reseed(seed)
    seed_globally(seed)


def each_of(
    case: OpenCase, tests: Sequence[Case], is_recorded: Callable[[Case], bool]
) -> Iterator[tuple[Case, TestEnding]]:
    """Run these tests in their order, and yield each with its ending."""
    for test, following in zip_longest(tests, tests[1:]):
        seed_for(case, test)
        if case.recorder and is_recorded(test):
            case.recorder.start()
        ran = case.step(session().run, test, following)
        made, failure = calls.summaries(case), _failure_of(case, ran)
        yield test, TestEnding(failure, ran.is_set_up, ran.status == "absent", _taken(), made)


def run(case: OpenCase, tests: Sequence[Case], journal: Path, mode: str = "") -> Evidence:
    """Run tests, and write each one's ending into the journal. The trace has the imports' probes.

    In the mode "find", none is run if importing them is enough to reach them all. "confirm" also
    ends at the first test that is reached.
    """
    with journal.open("wb", buffering=0) as file:
        exact.begin(case)
        began, of_imports = clock.monotonic(), reach.fired(case)
        reaching = set(observer.plan.get("reaching", [observer.BLIND]))
        _taken()
        if not (mode and reaching.intersection(of_imports)):
            file.write(pickle.dumps(None))  # from here on, a crash is that of one test
            endings = each_of(case, tests, case.task.suite.records_calls)
            for (test, ending), following in zip_longest(endings, tests[1:]):
                file.write(pickle.dumps(ending))
                is_late = clock.monotonic() > began + SLICE
                if is_late and following and following.module != test.module:
                    break
                if mode == "confirm" and reaching.intersection(ending.fired):
                    break
    case.prove_imports()
    case.end_steps()
    trace = replace(reach.finish(case), fired=of_imports)
    return Evidence(trace, peak=memory.peak(case) - case.inherited_bytes)


def read(journal: Path, tests: Sequence[Case], failure: Failure | None) -> dict[str, TestEnding]:
    """Return the endings in a journal by name. `failure` is what has stopped its fork, if any."""
    written = []
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), journal.open("rb") as file:
        while True:
            written.append(pickle.load(file))
    journal.unlink(missing_ok=True)
    if failure and (not written or len(written) > len(tests)):
        return {test.name: TestEnding(failure, is_set_up=False) for test in tests}
    endings = [*written[1:], *([TestEnding(failure, fired=[observer.BLIND])] if failure else [])]
    return {test.name: ending for test, ending in zip(tests, endings, strict=False)}


def _taken() -> list[int]:
    """Return the probes that have fired, and set them back for the next test."""
    hits = getattr(builtins, observer.PROBES)
    states, hits[:] = hits[:], bytes(len(hits))
    return [probe for probe, state in enumerate(states) if state]


def _failure_of(case: OpenCase, ran: "Ran") -> Failure | None:
    """Word a test's failure or skip. A plain assertion says nothing, so its line is quoted."""
    if ran.status == "passed":
        return None
    if ran.status != "failed":
        return Failure("skipped", ran.reason, cause="suite" if ran.status == "skipped" else "")
    if not ran.error:
        return Failure("failed", without_paths(ran.reason))
    error, top = ran.error, f"{case.side.folder}/"
    frames = [frame for frame in frames_of(error) if frame.file.startswith(top)]
    if type(error) is AssertionError and not error.args and frames:
        error.args = (linecache.getline(frames[-1].file, frames[-1].line).strip(),)
    return replace(case.failure_of(error), cause="", for_user="")
