"""`confirm`: finding which changes in a stored history are real."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from loaderbench import git
from loaderbench.cases import matches
from loaderbench.errors import UserError
from loaderbench.gate import engine
from loaderbench.history import coverage, steps
from loaderbench.history.commits import commits_of
from loaderbench.history.entries import Commit, Origin
from loaderbench.history.scheduler import Scheduler
from loaderbench.history.store import RESULT_FILES, Store
from loaderbench.progress import Progress
from loaderbench.project import Project
from loaderbench.units import plural


def settle(
    project: Project,
    results: Path,
    revisions: str,
    patterns: Sequence[str],
    budget: float | None,
    timing: bool,
    say: Progress,
) -> str:
    """Compare the commits of a stored history, store the verdicts, and return a summary.

    Output, counts and memory are always compared. With `timing`, the open steps are then timed, for
    at most `budget` seconds in all.
    """
    engine.check(patterns, budget)
    store, commits = Store(results, project.extras), git.commits_in(project.clone, revisions)
    scheduler = Scheduler(project, store, set(commits), patterns, say)
    if not store.names(RESULT_FILES):
        raise UserError(f"there are no results in {results}. Measure some with `asv run` first.")
    with store.opened_for(Origin(*project.origin)) as remarks:
        for remark in remarks:
            say(remark)
        line = commits_of(project, recorded := store.read(Commit))
        if {commit.hash for commit in recorded} - {commit.hash for commit in line}:
            raise UserError(f"the clone is on another branch than {results}. Check that one out.")
        store.write(Commit, line)
        stored = [c for c in scheduler.history.merged if not (c.is_control or c.is_count)]
        scenarios = project.scenarios if scheduler.history.measured_places else []
        if not any(matches(case.name, patterns) for case in (*stored, *scenarios)):
            raise UserError(
                f"{results} has no result of the library on this branch"
                + (" that --bench matches. See: loaderbench compare --list" if patterns else ".")
            )
        scheduler.settle(timing, budget or math.inf)
    text = steps.tally(Counter(step.kind for step in steps.among(steps.changes(scheduler.history))))
    if left := len(scheduler.unexamined()):
        text += f" Some cases could not be checked here, on {plural(left, 'pair')} of commits."
    doubts = {
        one.case.name: one.why
        for one in coverage.unchecked(scheduler.history)
        if one.why != coverage.NOT_YET and matches(one.case.name, patterns)
    }
    return "\n".join([text, *(f"Not checked: {name}: {why}." for name, why in doubts.items())])
