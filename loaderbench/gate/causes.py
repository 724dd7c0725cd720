"""Sides with packages of their own: which each gets, and which of them made a case worse."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from harness.errors import UserError
from loaderbench.gate.change import Change, Checkout
from loaderbench.gate.engine import Gate
from loaderbench.gate.layout import Upgraded, Wanted, revision_of, upgraded
from loaderbench.gate.sides import revisions, upgrades
from loaderbench.gate.sides.upgrades import CannotInstall
from loaderbench.gate.verdicts import Comparison
from loaderbench.git import resolve


def with_packages(
    gate: Gate, base: str, head: str | None, named: Sequence[str], declared: bool
) -> tuple[Wanted, Wanted, list[str]]:
    """The two sides, and remarks on them. `named` are the upgrades for head."""
    old, new = gate.layout.declared(base, head) if declared else ([], [])
    exact = [gate.layout.installer.newest(upgrades.parsed(text)) for text in named]
    remarks = []
    try:
        gate.layout.installer.packages_for(old)
    except CannotInstall as error:  # which may be what the change mends
        remarks.append(f"The base keeps the installed packages, as {error}")
        old = []
    new = _replaced(new, exact)
    try:
        packages = gate.layout.installer.packages_for(new)
    except CannotInstall as error:
        more = " To keep the installed packages on both sides, pass --keep-packages."
        raise UserError(f"{error}{more if len(new) > len(exact) else ''}") from None
    for name in map(_name, exact):
        if not any(package.name == name for package in packages):
            remarks.append(
                f"{name} {gate.layout.installed.get(name)} is the installed release already."
            )
    return upgraded(base, old), upgraded(head, new), remarks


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
    """For the commits between these: each gets what it declares of the packages that change."""
    if not any(gate.layout.declared(first, last)):
        return str

    @cache
    def side_of(commit: str) -> Wanted:
        still, already = (
            gate.layout.declared(commit, last)[0],
            gate.layout.declared(first, commit)[1],
        )
        return upgraded(commit, _replaced(still, already))

    return side_of


def _name(requirement: str) -> str:
    return upgrades.parsed(requirement).name


def _replaced(requirements: Sequence[str], by: Sequence[str]) -> list[str]:
    names = set(map(_name, by))
    return [*(one for one in requirements if _name(one) not in names), *by]


def of(gate: Gate, base: Wanted, head: Wanted, result: Comparison) -> str:
    """A sentence on which difference gives the first objection. Groups of packages are halved."""
    case = next((case for case in result.cases if result.objections(case)), None)
    if not (case and result.packages):
        return ""
    kind, revision = result.objections(case)[0], revision_of(base)
    own = base.requirements if isinstance(base, Upgraded) else ()

    def shows(other: Wanted) -> bool:
        with suppress(UserError):  # these releases may not go together
            again = gate.compare(
                base, other, [case.name], None, result.threshold, timing=kind == "time", final=False
            )
            return kind in again.cases[0].worse
        return False

    def with_only(names: Sequence[str]) -> Wanted:
        exact = [f"{name}=={version}" for name in names if (version := result.packages[name][1])]
        return Upgraded(revision, (*(one for one in own if _name(one) not in names), *exact))

    suspects = list(result.packages)
    with gate.sides(base, head) as sides:
        change = Change(*map(Checkout, sides))
    if (change.files or change.parts) and not shows(with_only(suspects)):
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
    """The labels from the installed release to the one that `text` names, and each one's side."""
    requirement = upgrades.parsed(text)
    name, last = requirement.name, gate.layout.installer.newest(requirement).partition("==")[2]
    if name not in gate.layout.installed:
        raise UserError(f"{name} is not installed, so there is no release to start from.")
    versions = upgrades.releases_between(
        gate.layout.installer.releases(name), gate.layout.installed[name], last
    )
    if not versions[1:]:
        raise UserError(f"{name} {last} is the installed release already. Name another.")
    labels = [f"{name} {version}" for version in versions]

    def side_of(label: str) -> Wanted:
        return upgraded(revision, [] if label == labels[0] else [label.replace(" ", "==")])

    return labels, side_of
