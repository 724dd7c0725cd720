"""A project's line of commits, as the results record it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from loaderbench import git
from loaderbench.history.entries import Commit, joined
from loaderbench.project import Project
from loaderbench.project.library import ChosenLibrary

_PULL_REQUEST = re.compile(r"^Merge pull request #([0-9]{1,9})\b|\(#([0-9]{1,9})\)\s*$")


def commits_of(project: Project, recorded: Sequence[Commit] = ()) -> list[Commit]:
    """Return the first-parent history of HEAD, oldest first, joined with the recorded one."""
    changed = set(git.log(project.clone, "%H", *project.code_paths))
    seen = []
    for line in git.log(project.clone, "%H %at %s"):
        commit, date, subject = line.split(" ", 2)
        number = _PULL_REQUEST.search(subject)
        pull_request = int(number[1] or number[2]) if number else None
        seen.append(Commit(commit, int(date), pull_request, commit not in changed))
    header = git.git(project.clone, "cat-file", "commit", seen[0].hash).partition("\n\n")[0]
    cut_at = re.search(r"^parent (\w+)", header, re.MULTILINE)
    return joined(recorded, seen, cut_at[1] if cut_at else "")


def remembered(project: Project, copy: Path) -> Project:
    """Return the project with a clone that also holds the commits of earlier runs.

    A new shallow clone lacks last night's commit. So each night's is fetched into the bare
    repository `copy`, which then stands in for it. Any other project is returned as it is.
    """
    if not (isinstance(project, ChosenLibrary) and git.is_shallow(project.clone)):
        return project
    copy.mkdir(parents=True, exist_ok=True)
    for left in list(copy.rglob("*.lock")):  # by a kill
        left.unlink()
    head = git.git(project.clone, "rev-parse", "HEAD")
    git.git(copy, "init", "--quiet", "--bare")
    fetch = "fetch", "--quiet", "--no-tags", "--no-auto-gc", "--update-shallow"
    git.git(copy, *fetch, str(project.clone), f"HEAD:refs/heads/seen-{head}", check=False)
    if not git.find(copy, head):  # a partial clone cannot be fetched from
        return project
    git.git(copy, "symbolic-ref", "HEAD", f"refs/heads/seen-{head}")
    return replace(project, path=copy)
