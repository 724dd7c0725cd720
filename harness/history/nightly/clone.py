"""What a run needs of the user's clone, whose history may be cut off or rewritten."""

from dataclasses import replace
from pathlib import Path

from harness.errors import UserError
from harness.history.choice import Choice
from harness.history.git import find, git


def commits_in(clone: Path, revisions: str) -> list[str]:
    """The first-parent commits of a range, newest first."""
    log = "rev-list", "--first-parent", "--end-of-options"
    try:
        commits = git(clone, *log, revisions, "--").split()
    except UserError:
        raise UserError(
            f"{revisions!r} is no range of commits in {clone}. Write A..B, A^! for one commit, or "
            "A for all up to it. A shallow clone may need: git fetch --unshallow"
        ) from None
    if not set(commits) <= set(git(clone, *log, "HEAD", "--").split()):
        raise UserError(
            f"{revisions} has commits that are not in the first-parent history of HEAD in {clone}. "
            "Check out their branch, or use `loaderbench compare`."
        )
    return commits


def remembered(choice: Choice, copy: Path) -> Choice:
    """For a shallow clone, a repository of ours that also holds the commits of earlier runs."""
    if git(choice.clone, "rev-parse", "--is-shallow-repository") != "true":
        return choice
    copy.mkdir(parents=True, exist_ok=True)
    for left in list(copy.rglob("*.lock")):  # by a kill
        left.unlink()
    head = git(choice.clone, "rev-parse", "HEAD")
    git(copy, "init", "--quiet", "--bare")
    fetch = "fetch", "--quiet", "--no-tags", "--no-auto-gc", "--update-shallow"
    git(copy, *fetch, str(choice.clone), f"HEAD:refs/heads/seen-{head}", check=False)
    if not find(copy, head):  # a partial clone cannot be fetched from
        return choice
    git(copy, "symbolic-ref", "HEAD", f"refs/heads/seen-{head}")
    return replace(choice, path=copy)
