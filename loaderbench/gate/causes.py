"""Sides with packages of their own: which each gets, and which of them made a case worse."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from loaderbench.errors import UserError
from loaderbench.gate.change import Change, Checkout
from loaderbench.gate.engine import Gate
from loaderbench.gate.sides import Package, indexes, revisions, selections, upgrades
from loaderbench.gate.sides.installer import CannotInstall
from loaderbench.gate.sides.layout import Wanted, packages_of, revision_of, upgraded
from loaderbench.gate.verdicts import Comparison
from loaderbench.git import resolve


def with_packages(
    gate: Gate, base: str, head: str | None, named: Sequence[str], declared: bool
) -> tuple[Wanted, Wanted, list[str]]:
    """Return the base and the head with their packages, and remarks on them.

    If `declared` is true, each gets what it declares. The head also gets the upgrades that are
    `named`.
    """
    layout = gate.layout
    if named:
        _require_a_known_index(gate, head, [upgrades.parsed(text).name for text in named])
    provision = layout.provide(base, head) if declared else None
    old, new = provision.packages if provision else ({}, {})
    remarks = []
    if named:
        exact = [upgrades.newest(layout.installer, upgrades.parsed(text)) for text in named]
        gate.progress(f"Installing {', '.join(exact)}")
        added = upgrades.packages_for(layout.installer.on_top_of([*new.values()]), exact)
        new = new | {package.name: package for package in added}
        for name in (upgrades.parsed(text).name for text in exact):
            if name not in new:
                version = layout.installed.get(name)
                remarks.append(f"{name} {version} is the installed release already.")
    return upgraded(base, old), upgraded(head, new), remarks


def _require_a_known_index(gate: Gate, revision: str | None, names: Sequence[str]) -> None:
    """Refuse to look these names up if they may be private, unless PIP_INDEX_URL says where."""
    if os.getenv("PIP_INDEX_URL"):
        return
    with gate.sides(revision) as [side]:
        private = indexes.private_in(side)
        addressed = gate.layout.addressed(side).intersection(names)
    if private:
        cause = f"{private} may name a source of packages other than PyPI"
    elif addressed:
        cause = f"{min(addressed)} comes from an address, and not from an index"
    else:
        return
    raise UserError(
        f"{cause}, so --upgrade could fetch a stranger's package of the same name. Set "
        "PIP_INDEX_URL to the index that has it, such as https://pypi.org/simple."
    )


def line_to_search(
    gate: Gate, good: str | None, bad: str | None, upgrade: str | None, keep_packages: bool
) -> tuple[list[str], Callable[[str], Wanted]]:
    """Return the commits or releases that `bisect` searches, and a function to each one's side."""
    clone = gate.repository.clone
    if upgrade is not None:
        return over_releases(gate, resolve(clone, good or "HEAD"), upgrade)
    line = revisions.between(clone, good or "", bad or "")
    return line, str if keep_packages else as_declared(gate, line[0], line[-1])


def as_declared(gate: Gate, first: str, last: str) -> Callable[[str], Wanted]:
    """Return a function that turns a commit from `first` to `last` into a side.

    Each commit gets what it declares of the packages that change within that range.
    """

    @cache
    def provided(base: str, head: str) -> tuple[dict[str, Package], dict[str, Package]]:
        provision = gate.layout.provide(base, head) if base != head else None
        for unmet in provision.unmet if provision else ():
            if unmet.failed:
                raise CannotInstall(
                    f"{unmet.file}: {unmet.cause}. To keep the installed packages on all "
                    "commits, pass --keep-packages."
                )
        return provision.packages if provision else ({}, {})

    def side_of(commit: str) -> Wanted:
        changing_later = provided(commit, last)[0]
        changed_so_far = provided(first, commit)[1]
        return upgraded(commit, changing_later | changed_so_far)

    return side_of if any(provided(first, last)) else str


def of(gate: Gate, base: Wanted, head: Wanted, result: Comparison) -> str:
    """Say in a sentence which package causes the first objection, or that the code has a part.

    The packages that differ are halved until no half shows it. The sentence is empty if there is no
    objection or if no package differs.
    """
    case = next((case for case in result.cases if result.objections(case)), None)
    if not (case and result.packages):
        return ""
    kind, revision = result.objections(case)[0], revision_of(base)
    old, new = packages_of(base), packages_of(head)

    def shows(other: Wanted) -> bool:
        """Tell whether the case gets worse in the same way from the base to this other side."""
        with suppress(UserError):  # these releases may not go together
            again = gate.compare(
                base, other, [case.name], None, result.threshold, timing=kind == "time", final=False
            )
            return kind in again.cases[0].worse
        return False

    def with_only(names: Sequence[str]) -> Wanted:
        """Give the base the head's releases of these, and of what they cannot run without."""
        taken = list(names)
        for package in filter(None, map(new.get, taken)):
            for need in selections.holding(package.requires):
                if need.name in result.packages and need.name not in taken:
                    has = result.packages[need.name][0]
                    if not (has and need.specifier.contains(has, prereleases=True)):
                        taken.append(need.name)
        kept = {name: package for name, package in old.items() if name not in taken}
        return upgraded(revision, kept | {name: new[name] for name in taken if name in new})

    suspects = list(result.packages)
    with gate.sides(base, head) as sides:
        change = Change(*map(Checkout, sides))
    if change.files and not shows(with_only(suspects)):
        return "The packages alone do not cause it, so the change to the code has a part in it"
    while suspects[1:]:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        if not (half := next((half for half in halves if shows(with_only(half))), None)):
            break
        suspects = half
    releases = [f"{name} {result.packages[name][1] or 'missing'}" for name in suspects]
    return f"The cause is {' and '.join(releases)}{' together' if suspects[1:] else ''}"


def over_releases(
    gate: Gate, revision: str, text: str
) -> tuple[list[str], Callable[[str], Wanted]]:
    """Return a label for each release from the installed one to the one that `text` names.

    The function that comes with them turns a label into a side.
    """
    requirement = upgrades.parsed(text)
    _require_a_known_index(gate, revision, [requirement.name])
    installer, name = gate.layout.installer, requirement.name
    last = upgrades.newest(installer, requirement).partition("==")[2]
    if name not in gate.layout.installed:
        raise UserError(f"{name} is not installed, so there is no release to start from.")
    versions = upgrades.releases_between(
        upgrades.releases(installer, name), gate.layout.installed[name], last
    )
    if not versions[1:]:
        raise UserError(f"{name} {last} is the installed release already. Name another.")
    labels = [f"{name} {version}" for version in versions]

    @cache
    def side_of(label: str) -> Wanted:
        exact = [] if label == labels[0] else [label.replace(" ", "==")]
        gate.progress(f"Installing {label}")
        return upgraded(
            revision, {one.name: one for one in upgrades.packages_for(installer, exact)}
        )

    return labels, side_of
