"""Comparing two revisions: their checkouts, the runner and the budget."""

import math
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.errors import UserError
from harness.folders import cache_root
from harness.process import case_timeout
from harness.timing import paired
from harness.workloads.data import Data
from loaderbench.cases import check_patterns, is_control, matches
from loaderbench.compare import outputs
from loaderbench.compare.results import CaseResult, Comparison
from loaderbench.compare.sequential import PairedTest, next_test
from loaderbench.progress import Progress, silent
from loaderbench.project import Project
from loaderbench.project.checkouts import exported
from loaderbench.runner import client, forks, interleave, server
from loaderbench.runner.messages import Pair, Task
from loaderbench.runner.profiler import Change, changes

THRESHOLD = 0.02
SECONDS_A_CASE = 6
LEAST_BUDGET = 30
TIMEOUT = 60  # seconds for one step of one process, as in asv


def check(
    patterns: Sequence[str], budget: float | None = None, threshold: float = THRESHOLD
) -> None:
    check_patterns(patterns)
    if budget is not None and not 0 < budget < math.inf:
        raise UserError(f"the budget is {budget:g}. Give a number of seconds above 0.")
    if not 0 < threshold < math.inf:
        raise UserError("the threshold must be a number above 0. The default is 2 %.")


@contextmanager
def comparer(
    project: Project, progress: Progress = silent, data: Data | None = None
) -> Iterator["Comparer"]:
    """One runner for any number of comparisons: starting it takes seconds."""
    if sys.platform != "linux":
        raise UserError("comparing in turns works only on Linux. Use `asv continuous` here.")
    progress("Starting the measuring process")
    with client.started(project) as runner:
        yield Comparer(project, runner, runner.call(server.revisions), progress, data)


@dataclass(frozen=True)
class Comparer:
    project: Project
    runner: client.Runner
    revisions: dict[str, int]  # of every timed case
    progress: Progress
    data: Data | None

    def cases(self, patterns: Sequence[str], controls: bool = False) -> list[str]:
        found = [name for name in self.revisions if matches(name, patterns)]
        if names := [name for name in found if controls or not is_control(name)]:
            return names
        shown = " or ".join(map(repr, patterns))
        if found:
            raise UserError(
                f"{shown} matches only controls, which never call the library. "
                "To compare them all the same, add --controls."
            )
        classes = dict.fromkeys(name.partition(".time_")[0] for name in self.cases([]))
        raise UserError(f"no timed case matches {shown}. Try one of: {', '.join(classes)}")

    def compare(
        self,
        base: str,
        head: str | None,
        names: Sequence[str],
        budget: float | None = None,
        threshold: float = THRESHOLD,
        *,
        explain: bool = True,
        added: Pair[float] | None = None,
    ) -> Comparison:
        """With no `head`, the working tree. `budget` is seconds of measuring, by default 6 a case.

        For calibration, `added` slows head by a share: in one process, and with workers.
        """
        error = paired.error_rate(len(names))
        tests = [PairedTest(name, error, threshold) for name in names]
        budget = budget or max(LEAST_BUDGET, SECONDS_A_CASE * len(names))
        with exported(self.project, base) as old, exported(self.project, head) as new:
            checkouts, spent = [str(old), str(new)], 0.0
            while test := next_test(tests, budget - spent):
                settled = sum(not test.open for test in tests)
                state = f"{settled} of {len(tests)} settled in {spent:.0f} of {budget:.0f} s"
                self.progress(f"{base[:8]}..{(head or '')[:8]}: {state}. {test.name}")
                self._measure(test, checkouts, added)
                spent = sum(sum(test.costs) for test in tests)
            cases = [replace(t.result(), revision=self.revisions[t.name]) for t in tests]
            if explain:
                cases = [self._explained(case, checkouts) for case in cases]
            self.runner.call(forks.reap)
        return Comparison(base, head, threshold, 1 - error, spent, tuple(cases))

    def _task(self, name: str) -> Task:
        return Task(name, self.data, case_timeout(TIMEOUT))

    def _measure(self, test: PairedTest, checkouts: list[str], added: Pair[float] | None) -> None:
        began, recordings = time.perf_counter(), _recordings()
        with tempfile.TemporaryDirectory(prefix="loaderbench-") as folder:
            files = [] if test.blocks else [f"{folder}/{side}.npz" for side in ("base", "head")]
            block = self.runner.call(
                interleave.block, self._task(test.name), checkouts, files, added
            )
            if files and all(Path(file).exists() for file in files):
                with np.load(files[0]) as old, np.load(files[1]) as new:
                    test.difference = outputs.difference(old, new)
        # Generating a recording, on first use, is not what the budget is for.
        test.add(block, time.perf_counter() - began if _recordings() == recordings else 0)

    def _explained(self, case: CaseResult, checkouts: list[str]) -> CaseResult:
        if case.verdict != "slower":
            return case
        self.progress(f"Profiling {case.name}")
        functions, stages = self.runner.call(server.explain, self._task(case.name), checkouts)
        return replace(case, stage=next(iter(_grown(*stages)), None), functions=_grown(*functions))


def _recordings() -> int:
    folder = cache_root() / "data"
    return folder.stat().st_mtime_ns if folder.exists() else 0


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[Change, ...]:
    """Up to five, and none that grew by less than a tenth of the first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [change for change in every if change.after > change.before][:5]
    growth = [change.after - change.before for change in grown]
    return tuple(grown[: sum(amount >= growth[0] / 10 for amount in growth)])
