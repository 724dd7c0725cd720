"""The commits that a user means."""

from pathlib import Path

from loaderbench.errors import UserError
from loaderbench.git import first_parents, git, resolve
from loaderbench.units import plural


def named(clone: Path, base: str, head: str | None) -> tuple[str, str | None, tuple[str, ...]]:
    """Return the hashes of the base and the head, and a remark if the base has moved on.

    `base` may name both, as A..B or A...B. A head of None means the working tree.
    """
    dots = "..." if "..." in base else ".."
    if dots in base:
        if head is not None:
            raise UserError(f"{base} names both revisions. Leave {head} out.")
        base, _, last = base.partition(dots)
        head = last or None
    old, new = resolve(clone, base or "HEAD"), head and resolve(clone, head)
    common = git(clone, "merge-base", old, new or "HEAD", check=False)
    if dots == "...":
        if not common:
            raise UserError(
                f"{base or 'HEAD'} and {head or 'HEAD'} have no commit in common in {clone}. "
                "A shallow clone may need: git fetch --unshallow"
            )
        return common, new, ()
    if not common or common == old:
        return old, new, ()
    ahead = plural(int(git(clone, "rev-list", "--count", f"{common}..{old}")), "commit")
    remark = f"The head lacks {ahead} of the base, and undoing that is part of this change."
    if common != new:
        remark += f" For the head's own changes, compare {old[:8]}...{(new or '')[:8]}"
    return old, new, (remark,)


def between(clone: Path, good: str, bad: str) -> list[str]:
    """List the commits from `good` to `bad` along first parents, with both ends."""
    first, last = resolve(clone, good), resolve(clone, bad)
    if first == last:
        raise UserError(f"{good} and {bad} are the same commit. Name an older one first.")
    path = git(clone, "rev-list", "--ancestry-path", f"{first}..{last}").split()
    if not path:
        raise UserError(f"{good} is not an ancestor of {bad}. Name the older commit first.")
    line = first_parents(clone, f"{first}..{last}")
    return [first, *(commit for commit in reversed(line) if commit in path)]
