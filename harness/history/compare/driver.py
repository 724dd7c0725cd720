"""Comparing two revisions: their checkouts, the measuring process and the budget."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.errors import UserError
from harness.folders import cache_root
from harness.history.checkouts import exported
from harness.history.choice import Choice
from harness.history.compare import outputs
from harness.history.compare.results import CaseResult, Comparison
from harness.history.compare.server import Ask, server
from harness.history.compare.trials import Trial, next_trial
from harness.history.git import resolve
from harness.history.names import check_patterns, is_control
from harness.timing import paired
from harness.timing.profiles import Change, changes
from harness.workloads.process import patience

THRESHOLD = 0.02
SECONDS_A_CASE = 6
LEAST_BUDGET = 30
TIMEOUT = 60  # seconds for one step of one side, as in asv

Progress = Callable[[str], object]


def compare(
    choice: Choice,
    base: str,
    head: str | None,
    patterns: Sequence[str] = (),
    *,
    budget: float | None = None,
    threshold: float = THRESHOLD,
    controls: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    """Compare two revisions, or `base` and the working tree, on the cases that match a pattern.

    `budget` is seconds of measuring, by default 6 a case. `progress` is given lines of status.
    """
    check(patterns, budget, threshold)
    base, head = resolve(choice.clone, base), None if head is None else resolve(choice.clone, head)
    with bench(choice, progress) as opened:
        return opened.compare(base, head, opened.cases(patterns, controls), budget, threshold)


def check(
    patterns: Sequence[str], budget: float | None = None, threshold: float = THRESHOLD
) -> None:
    check_patterns(patterns)
    if budget is not None and not 0 < budget < math.inf:
        raise UserError(f"the budget is {budget:g}. Give a number of seconds above 0.")
    if not 0 < threshold < math.inf:
        raise UserError("the threshold must be a number above 0. The default is 2 %.")


@contextmanager
def bench(choice: Choice, progress: Progress | None = None) -> Iterator["Bench"]:
    """One measuring process for any number of comparisons: starting it takes seconds."""
    tell = progress or (lambda _: None)
    tell("Starting the measuring process")
    with server(choice) as ask:
        yield Bench(choice, ask, tell)


@dataclass(frozen=True)
class Bench:
    choice: Choice
    ask: Ask
    progress: Progress

    def cases(self, patterns: Sequence[str], controls: bool = False) -> list[str]:
        found = self.ask("cases", list(patterns))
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
        added: tuple[float, float] | None = None,
    ) -> Comparison:
        """For calibration, `added` slows head by a share: in one process, and with workers."""
        error = paired.error_rate(len(names))
        trials = [Trial(name, error, threshold) for name in names]
        budget = budget or max(LEAST_BUDGET, SECONDS_A_CASE * len(names))
        with exported(self.choice, base) as old, exported(self.choice, head) as new:
            checkouts, spent = [str(old), str(new)], 0.0
            while trial := next_trial(trials, budget - spent):
                settled = sum(not trial.open for trial in trials)
                state = f"{settled} of {len(trials)} settled in {spent:.0f} of {budget:.0f} s"
                self.progress(f"{base[:8]}..{(head or '')[:8]}: {state}. {trial.name}")
                self._measure(trial, checkouts, added)
                spent = sum(sum(trial.costs) for trial in trials)
            cases = [trial.result() for trial in trials]
            if explain:
                cases = [self._explained(case, checkouts) for case in cases]
            self.ask("reap")
        return Comparison(base, head, threshold, 1 - error, spent, tuple(cases))

    def _measure(
        self, trial: Trial, checkouts: list[str], added: tuple[float, float] | None
    ) -> None:
        began, recordings = time.perf_counter(), _recordings()
        with tempfile.TemporaryDirectory(prefix="loaderbench-") as folder:
            files = [] if trial.blocks else [f"{folder}/{side}.npz" for side in ("base", "head")]
            block = self.ask("block", trial.name, checkouts, patience(TIMEOUT), files, added)
            if files and all(Path(file).exists() for file in files):
                with np.load(files[0]) as old, np.load(files[1]) as new:
                    trial.difference = outputs.difference(old, new)
        # Generating a recording, on first use, is not what the budget is for.
        trial.add(block, (time.perf_counter() - began) * (_recordings() == recordings))

    def _explained(self, case: CaseResult, checkouts: list[str]) -> CaseResult:
        if case.verdict != "slower":
            return case
        self.progress(f"Profiling {case.name}")
        found = self.ask("explain", case.name, checkouts, patience(TIMEOUT))
        stages, functions = (_grown(*found.get(key, ({}, {}))) for key in ("stages", "functions"))
        return replace(case, stage=stages[0] if stages else None, functions=functions)


def _recordings() -> int:
    folder = cache_root() / "data"
    return folder.stat().st_mtime_ns if folder.exists() else 0


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[Change, ...]:
    """Up to five, and none that grew by less than a tenth of the first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [change for change in every if change.after > change.before][:5]
    growth = [change.after - change.before for change in grown]
    return tuple(grown[: sum(amount >= growth[0] / 10 for amount in growth)])
