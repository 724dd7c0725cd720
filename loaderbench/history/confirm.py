"""Settling a stored history: exact evidence on every pair of commits, then timing what is open."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from harness.errors import UserError
from harness.units import plural
from loaderbench import git
from loaderbench.cases import Case, matches
from loaderbench.gate import driver
from loaderbench.gate.answer import details
from loaderbench.gate.verdicts import CaseResult
from loaderbench.history import machine, steps
from loaderbench.history import series as history
from loaderbench.history.entries import Commit, Confirmation, ExactEvidence
from loaderbench.history.store import RESULT_FILES, Store
from loaderbench.progress import Progress
from loaderbench.project import Project

BUDGETS = 45, 180  # seconds for a step at most, and for those that are still open then


def settle(
    project: Project,
    results: Path,
    revisions: str,
    patterns: Sequence[str],
    budget: float | None,
    timing: bool,
    say: Progress,
) -> str:
    """Returns what the history holds then."""
    driver.check(patterns, budget)
    store, commits = Store(results), git.commits_in(project.clone, revisions)
    confirmer = Confirmer(project, store, set(commits), patterns, say)
    if not store.names(RESULT_FILES):
        raise UserError(f"there are no results in {results}. Measure some with `asv run` first.")
    with store.opened_for(project.origin) as remarks:
        for remark in remarks:
            say(remark)
        line = project.commits(recorded := store.read(Commit))
        if {commit.hash for commit in recorded} - {commit.hash for commit in line}:
            raise UserError(f"the clone is on another branch than {results}. Check that one out.")
        store.write(Commit, line)
        if not any(matches(case.name, patterns) for case in steps.changes(confirmer.load())):
            raise UserError(
                f"{results} has no time of the library on this branch"
                + (" that --bench matches. See: loaderbench compare --list" if patterns else ".")
            )
        confirmer.run(timing, budget or math.inf)
    text = steps.tally(Counter(step.kind for step in steps.among(steps.changes(confirmer.load()))))
    if left := len(confirmer.unexamined()):
        text += f" Some cases could not be checked here, on {plural(left, 'pair')} of commits."
    return text


def confirmation(base: str, head: str, case: CaseResult, store: Store) -> Confirmation:
    ratio, low, high = (x and round(x, 4) for x in (case.ratio, case.low, case.high))
    if case.verdict == "same" and not case.reached:
        ratio = low = high = 1.0
    found = case.name, ratio, low, high, case.verdict, case.output_changed
    about = machine.describe(store)["machine"], int(time.time()), case.revision
    return Confirmation(base, head, *found, *about, case.worse)


def store_evidence(base: str, head: str, cases: Iterable[CaseResult], store: Store) -> None:
    """A case that could not be checked is left out, so that it is tried again."""
    about = base, head, machine.describe(store)["machine"], int(time.time())
    alike: dict[bytes, ExactEvidence] = {}
    for case in cases:
        if case.settled:
            counts = case.work_moved().items()
            moved = {key: (round(old, 1), round(new, 1)) for key, (old, new) in counts}
            worse = tuple(kind for kind in case.worse if kind != "time")
            found = moved if case.work else None, case.output_changed, worse, tuple(details(case))
            entry = ExactEvidence(*about, case.reached, *found, case.revision)
            earlier = alike.get(entry.line(), entry)
            alike[entry.line()] = replace(entry, cases=(*earlier.cases, case.name))
    store.add(ExactEvidence, alike.values())


@dataclass
class Confirmer:
    """Each result is stored as it comes, and the next run carries on."""

    project: Project
    store: Store
    commits: Collection[str]  # those whose changes are to be settled
    patterns: Sequence[str]
    say: Progress
    deadline: float = math.inf
    examined: int = 0  # pairs of commits
    timed: list[Confirmation] = field(default_factory=list)
    _running: ExitStack = field(default_factory=ExitStack)

    def run(self, timing: bool = True, budget: float = math.inf) -> None:
        """`budget` is for timing alone."""
        with self._running:
            for (base, head), names in self.unexamined().items():
                if time.monotonic() > self.deadline:
                    return
                self.say(f"Checking {base[:8]} and {head[:8]}: {len(names)} cases")
                if names := [name for name in names if name in self._comparer.revisions]:
                    result = self._comparer.compare(base, head, names, timing=False)
                    store_evidence(base, head, result.cases, self.store)
                    self.examined += 1
            self.deadline = min(self.deadline, time.monotonic() + budget)
            for seconds in BUDGETS if timing else ():
                for pair, step in self.untimed(seconds):
                    if time.monotonic() > self.deadline:
                        return
                    self._time(*pair, step, seconds)

    def load(self) -> history.History:
        commits = self.store.read(Commit)
        return history.load(self.store, commits, {commit.hash for commit in commits})

    def unexamined(self) -> dict[tuple[str, str], list[str]]:
        """The cases that lack exact evidence, by pair of commits, newest first."""
        stored, wanted = self.load(), defaultdict(list)
        code, known = stored.code, steps.evidence(stored)
        for case, series in stored.merged.items():
            values = {at: point.value for at, point in series.items() if point.outcome == "ok"}
            for base, head in pairwise(values) if matches(case.name, self.patterns) else ():
                span = code[base], code[head]
                needed = steps.is_judged(case) or _went_wrong(case, values[base], values[head])
                if needed and span[0] != span[1] and span not in known[case.name]:
                    wanted[base, code[head]].append(case.name)
        pairs = ((self._pair(stored, *span), wanted[span]) for span in sorted(wanted, reverse=True))
        return {pair: names for pair, names in pairs if pair}

    def untimed(self, seconds: float = BUDGETS[-1]) -> list[tuple[tuple[str, str], steps.Change]]:
        """The open steps that have not had so long, the most telling first."""
        stored = self.load()
        wanted = [
            (pair, step)
            for step in steps.among(steps.changes(stored))
            if step.status == "open"
            and matches(step.case.name, self.patterns)
            and (step.paired.budget if step.paired else 0) < seconds
            and (pair := self._pair(stored, step.base, step.head))
        ]
        return sorted(wanted, key=lambda each: -_promise(each[1]))

    @cached_property
    def _comparer(self) -> driver.Comparer:
        return self._running.enter_context(driver.comparer(self.project))

    def _pair(self, stored: history.History, base: int, head: int) -> tuple[str, str] | None:
        old, new = stored.commits[base].hash, stored.commits[head].hash
        return (old, new) if new in self.commits and old in self._present else None

    @cached_property
    def _present(self) -> set[str]:
        return set(git.git(self.project.clone, "rev-list", "--all", "HEAD").split())

    def _time(self, base: str, head: str, step: steps.Change, seconds: float) -> None:
        if step.case.name not in self._comparer.revisions:
            return
        self.say(f"Timing {base[:8]} and {head[:8]}: {step.case.name}")
        seconds = min(seconds, max(self.deadline - time.monotonic(), driver.SECONDS_A_CASE))
        case = self._comparer.time(base, head, step.case.name, seconds, steps.STEP - 1)
        found = replace(confirmation(base, head, case, self.store), budget=round(seconds, 1))
        if exact := step.evidence:
            worse = *exact.worse, *case.worse
            found = replace(found, output_changed=exact.output_changed, worse=worse)
        self.store.add(Confirmation, [found])
        self.timed.append(found)


def _went_wrong(case: Case, before: float, after: float) -> bool:
    """The evidence then tells how it shows."""
    return case.is_check and before == 0 < after


def _promise(step: steps.Change) -> float:
    """How far the counts moved, the stored times jumped and an earlier comparison leant."""
    counts = (abs(new - old) / max(old, new) for old, new in step.moved.values())
    clocks = step.shift or step.stored, step.paired and step.paired.ratio
    return max(counts, default=0) + sum(abs(math.log(ratio or 1)) for ratio in clocks)
