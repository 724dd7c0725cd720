"""Comparing two revisions: what the change reaches, then output, then work, and the clock last."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from harness.errors import UserError
from harness.process import case_timeout
from harness.timing import paired
from harness.workloads.data import Data
from loaderbench.cases import check_patterns, is_control, matches
from loaderbench.gate import reach
from loaderbench.gate.evidence import Examiner, not_measured
from loaderbench.gate.instruments.profiler import Change, changes
from loaderbench.gate.sequential import PairedTest, next_test
from loaderbench.gate.sides import dependencies
from loaderbench.gate.sides.checkouts import exported
from loaderbench.gate.verdicts import CaseResult, Comparison
from loaderbench.gate.worker import client, forks, interleave, server
from loaderbench.gate.worker.messages import Evidence, Pair, Task, UsersLoader
from loaderbench.gate.worker.observe import recordings
from loaderbench.progress import Progress, silent
from loaderbench.project import Project

THRESHOLD = 0.02
SECONDS_A_CASE = 6
LEAST_BUDGET, MOST_BUDGET = 60, 120  # by default
TIMEOUT = 60  # seconds for one step of one process, as in asv
USERS_TIMEOUT = 600  # a user's loader may open much data
HINT = 1.5  # times the base's rough time, beyond which a case is timed early
ROUGHLY_SLOWER, RUNS_A_CHANGE = 0.05, 0.02  # weigh as much as counts that moved by these shares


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
    project: Project, progress: Progress = silent, data: Data | UsersLoader | None = None
) -> Iterator["Comparer"]:
    """One runner for any number of comparisons: its imports take seconds."""
    if sys.platform != "linux":
        raise UserError("paired comparisons need Linux. Use `asv continuous` here.")
    progress("Starting the measuring process")
    with client.started(project) as runner:
        if isinstance(data, UsersLoader):
            revisions = {f"{data.file.as_posix()}:{data.name}": 1}
        else:
            revisions = runner.call(server.revisions, untimed=True)
        yield Comparer(project, runner, revisions, progress, data)


@dataclass(frozen=True)
class Comparer:
    project: Project
    runner: client.Runner
    revisions: dict[str, int]  # of every case
    progress: Progress
    data: Data | UsersLoader | None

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
        classes = dict.fromkeys(
            name.partition("(")[0].rpartition(".")[0] for name in self.cases([])
        )
        raise UserError(f"no case matches {shown}. Try one of: {', '.join(classes)}")

    def compare(
        self,
        base: str,
        head: str | None,
        names: Sequence[str],
        budget: float | None = None,
        threshold: float = THRESHOLD,
        *,
        explain: bool = True,
        timing: bool = True,
        everything: bool = False,
        added: Pair[float] | None = None,
    ) -> Comparison:
        """With no `head`, the working tree. `budget` is seconds of timing.

        `everything` times the cases that the change does not reach too. For calibration, `added`
        slows head by a share: in one process, and with workers.
        """
        with exported(self.project, base) as old, exported(self.project, head) as new:
            sides = (reach.Checkout(top.resolve(), self.project.package) for top in (old, new))
            change = reach.Change(*sides)
            checkouts = [str(change.base.folder), str(change.head.folder)]
            cases, evidence, gaps = self._examine(change, names, checkouts)
            gaps += dependencies.hidden(old, new)
            timed = [
                case
                for case in cases.values()
                if (".time_" in case.name or isinstance(self.data, UsersLoader))
                and (
                    case.checked
                    or (case.verdict == "same" and (everything or is_control(case.name)))
                )
            ]
            error, spent = paired.error_rate(len(timed) or 1), 0.0
            tests = [PairedTest(case.name, error, threshold) for case in timed]
            _steer(tests, cases, evidence, change)
            if timing and tests:
                usual = min(max(LEAST_BUDGET, SECONDS_A_CASE * len(tests)), MOST_BUDGET)
                spent = self._time(tests, checkouts, budget or usual, added)
            for test in tests:
                case = test.result(cases[test.name])
                if not timing:
                    case = replace(case, reason=cases[test.name].reason or "it was not timed")
                cases[test.name] = self._explained(case, checkouts) if explain else case
            self.runner.call(forks.reap)
        found = tuple(replace(cases[name], revision=self.revisions[name]) for name in names)
        return Comparison(base, head, threshold, 1 - error, spent, found, tuple(gaps))

    def time(self, base: str, head: str, name: str, budget: float, threshold: float) -> CaseResult:
        """The clock alone, for a case whose exact evidence is known."""
        test = PairedTest(name, paired.error_rate(1), threshold)
        with exported(self.project, base) as old, exported(self.project, head) as new:
            self._time([test], [str(old.resolve()), str(new.resolve())], budget, None)
            self.runner.call(forks.reap)
        return replace(test.result(), revision=self.revisions[name])

    def _task(self, name: str) -> Task:
        users = isinstance(self.data, UsersLoader)
        return Task(name, self.data, USERS_TIMEOUT if users else case_timeout(TIMEOUT))

    def _examine(
        self, change: reach.Change, names: Sequence[str], checkouts: Sequence[str]
    ) -> tuple[dict[str, CaseResult], dict[str, Pair[Evidence]], list[str]]:
        """Each case's result with no clock, the evidence on those reached, and what is left."""
        cases = {name: CaseResult(name, "same", reached=False) for name in names}
        if not change:
            return cases, {}, []
        examiner = Examiner(self.project, self.runner, self._task, self.progress)
        base = examiner.evidence(change.base, names, "the base")
        reached = {name for name in names if change.reached(base[name].trace)}
        # What stopped a case on the base may be something that no trace shows, as it is absent.
        wanted = [name for name in names if name in reached or base[name].failure]
        worked = [name for name in wanted if not base[name].failure]
        head = examiner.evidence(change.head, wanted, "head", worked)
        for name in wanted:
            old, new = base[name].failure, head[name].failure
            if name in reached or not new or not old or old.outcome != new.outcome:
                cases[name] = examiner.judge(name, (base[name], head[name]), checkouts)
            else:
                cases[name] = replace(not_measured(name, old, new), reached=False)
        ran = [name for name in wanted if cases[name].settled]
        gaps = list(change.not_covered(*([side[n].trace for n in ran] for side in (base, head))))
        for case in cases.values():
            if (
                case.reached
                and not case.settled
                and base[case.name].failure != head[case.name].failure
            ):
                gaps.append(f"{case.name}: {case.verdict}, {case.reason}")
            if case.not_comparable:
                what = f"{case.name}: its output for {case.not_comparable[0]}"
                gaps.append(f"{what} is not comparable, as it varies from run to run")
        return cases, {name: (base[name], head[name]) for name in ran}, gaps

    def _time(
        self,
        tests: Sequence[PairedTest],
        checkouts: list[str],
        budget: float,
        added: Pair[float] | None,
    ) -> float:
        self.runner.call(forks.preload)
        spent = 0.0
        while test := next_test(tests, budget - spent):
            state = f"{sum(not test.open for test in tests)} of {len(tests)} cases"
            self.progress(f"Timing: {state} in {spent:.0f} of {budget:.0f} s. {test.name}")
            began, before = time.perf_counter(), recordings()
            block = self.runner.call(interleave.block, self._task(test.name), checkouts, added)
            # Generating a recording, on first use, is not what the budget is for.
            test.add(block, time.perf_counter() - began if recordings() == before else 0)
            spent += test.costs[-1]
        return spent

    def _explained(self, case: CaseResult, checkouts: list[str]) -> CaseResult:
        if case.verdict != "slower":
            return case
        self.progress(f"Profiling {case.name}")
        functions, stages = self.runner.call(server.explain, self._task(case.name), checkouts)
        return replace(case, stage=next(iter(_grown(*stages)), None), functions=_grown(*functions))


def _steer(
    tests: Sequence[PairedTest],
    cases: Mapping[str, CaseResult],
    evidence: Mapping[str, Pair[Evidence]],
    change: reach.Change,
) -> None:
    """Favour a case whose counts moved, and the cheapest one that runs each changed part."""
    known = [(test, *evidence[test.name]) for test in tests if test.name in evidence]
    for test, base, head in known:
        assert base.usage and head.usage
        slowest = max(base.usage.seconds, head.usage.seconds)
        test.expected = head.setup + 4 * slowest + interleave.block_seconds(head.setup, slowest)
        moves = [
            abs(new - old) / max(old, new) for old, new in cases[test.name].work_moved().values()
        ]
        slower = head.usage.seconds > HINT * base.usage.seconds
        test.suspicion = max([*moves, ROUGHLY_SLOWER if slower else 0])
    seen: set[reach.Place] = set()
    for test, base, _ in sorted(known, key=lambda each: each[0].expected):
        parts = change.reached(base.trace)
        if not parts <= seen:
            test.suspicion = max(test.suspicion, RUNS_A_CHANGE)
        seen |= parts


def _grown(before: Mapping[str, float], after: Mapping[str, float]) -> tuple[Change, ...]:
    """Up to five, and none that grew by less than a tenth of the first."""
    every = changes(before, after, limit=len(before) + len(after))
    grown = [change for change in every if change.after > change.before][:5]
    growth = [change.after - change.before for change in grown]
    return tuple(grown[: sum(amount >= growth[0] / 10 for amount in growth)])
