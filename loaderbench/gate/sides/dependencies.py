"""Giving two sides the packages that they declare differently.

Each side's own files go to an installer. The sides then get the releases in which its two answers
differ, and what those need. For all else, both keep what is installed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from loaderbench.gate.sides import Package
from loaderbench.gate.sides.declarations import ChangedDeclaration, Unreadable
from loaderbench.gate.sides.installer import CannotInstall, Release
from loaderbench.gate.sides.selections import DeclaringSide, DependencySelection, holding, name_of

OWN_TESTS = "The project's own tests, with the new packages, would cover that"
LET_IT_INSTALL = "Mending that cause, so that the file installs here, would cover it"
LOCK_IT = (
    "A lock file of uv, Poetry or PDM would cover it, as would one --index-url that serves all "
    "packages, with its credentials in ~/.netrc"
)
MOST_NAMED = 5  # packages in one sentence
_LOCKS_OF_A_PROJECT = "uv.lock", "poetry.lock", "pdm.lock"

Releases = Mapping[str, Release]


class Unmet(NamedTuple):
    """A change to a declaration that the sides do not reflect."""

    file: str
    cause: str
    remedy: str
    failed: bool = False  # An installer refused the file.
    names: tuple[str, ...] = ()  # of the packages that it is about


@dataclass
class Provision:
    """The packages that the base and the head have been given, and what is left unmet."""

    sides: tuple[DeclaringSide, DeclaringSide]
    installed: Mapping[str, str]
    private: str | None  # the file that names a private index
    packages: tuple[dict[str, Package], dict[str, Package]] = field(
        default_factory=lambda: ({}, {})
    )
    unmet: list[Unmet] = field(default_factory=list)
    _settled: dict[str, str] = field(default_factory=dict)  # by package, the file that had the say
    _given: set[tuple[int, str, str]] = field(default_factory=set)  # side, name and identity
    _seen: set[tuple[int, Requirement]] = field(default_factory=set)  # with the number of its side

    def follow(self, changes: Sequence[ChangedDeclaration]) -> None:
        for change in changes:
            what = "its packages were not installed"
            try:
                if _is_locked(change, changes):
                    continue
                old = self.sides[0].selections(change.base)
                new = self.sides[1].selections(change.head)
                for label in new | old:
                    pair = (
                        old.get(label, DependencySelection()),
                        new.get(label, DependencySelection()),
                    )
                    what = f"the packages of its {label} were not installed" if label else what
                    self._follow(change.file, pair)
            except (Unreadable, CannotInstall) as error:
                self._report(change.file, what, error)

    def _report(self, file: str, what: str, error: Exception) -> None:
        if isinstance(error, Unreadable):
            self.unmet.append(Unmet(file, f"{what}, as {error}", error.remedy))
        elif self.private:
            cause = f"{what} ({error}). PyPI was not asked, as {self.private} names another source"
            self.unmet.append(Unmet(file, cause, LOCK_IT, failed=True))
        else:
            self.unmet.append(Unmet(file, f"{what} ({error})", LET_IT_INSTALL, failed=True))

    def _follow(self, file: str, pair: tuple[DependencySelection, DependencySelection]) -> None:
        old, new = pair
        asked = [one.requirements | one.constraints for one in pair]
        changed = {(side, one) for side in (0, 1) for one in asked[side] - asked[1 - side]}
        changed -= self._seen  # as when two files include a third
        self._seen |= changed
        if old.options != new.options and old.requirements and new.requirements:
            cause = "it changes how packages are installed, but installed ones were kept"
            self.unmet.append(Unmet(file, cause, OWN_TESTS))
        declared = [_with_extras(one.requirements) for one in pair]
        if (
            old.is_locked
            or new.is_locked
            or old.other_lines != new.other_lines
            or not all(self._is_met(side, requirement) for side, requirement in changed)
        ):
            releases = self._resolve(file, pair)
            self._give(file, pair, releases, {name_of(one) for _, one in changed})
            for side, selection in enumerate(pair):
                found = releases[side].items()
                declared[side] |= {n for n, one in found if selection.is_locked or one.is_direct}
        dropped = declared[0] - declared[1] - new.always
        if kept := [one for one in dropped if one.partition("[")[0] in self.installed]:
            self._say_once(file, "it drops {}, but the head had that all the same", kept, OWN_TESTS)

    def _say_once(self, file: str, cause: str, names: Iterable[str], remedy: str) -> None:
        said = {name for one in self.unmet for name in one.names}
        if new := sorted(set(names) - said):
            more = f" and {len(new) - MOST_NAMED} more" if new[MOST_NAMED:] else ""
            listed = ", ".join(new[:MOST_NAMED]) + more
            self.unmet.append(Unmet(file, cause.replace("{}", listed), remedy, names=tuple(new)))

    def _version(self, side: int, name: str) -> str | None:
        package = self.packages[side].get(name)
        return package.version if package else self.installed.get(name)

    def _is_met(self, side: int, requirement: Requirement) -> bool:
        """Whether the version alone shows that no installer is needed."""
        version = self._version(side, name_of(requirement))
        if version is None or requirement.extras or requirement.url:
            return False
        return requirement.specifier.contains(version, prereleases=True)

    def _resolve(
        self, file: str, pair: tuple[DependencySelection, DependencySelection]
    ) -> tuple[Releases, Releases]:
        def resolve(side: int) -> Releases:
            return self.sides[side].others(pair[side].resolve([*self.packages[side].values()]))

        new = resolve(1)
        try:
            return resolve(0), new
        except CannotInstall as error:
            if pair[0].is_locked:
                raise CannotInstall(f"on the base: {error}") from None
            # The head still gets its own, as this may be what the change mends.
            self._report(file, "the base's packages were not installed", error)
            return {}, new

    def _give(
        self,
        file: str,
        pair: tuple[DependencySelection, DependencySelection],
        releases: tuple[Releases, Releases],
        named: set[str],
    ) -> None:
        """Install the releases that differ or that changed lines name, and those that they need."""
        old, new = ({name: one.identity for name, one in side.items()} for side in releases)
        differing = {name for name in old | new if old.get(name) != new.get(name)}
        lacking = [self._lacking(side, pair[side], releases) for side in (0, 1)]
        wanted = (differing | named) & {*lacking[0], *lacking[1]}
        for name in sorted(wanted & self._settled.keys()):
            cause = f"it asks for another release of {{}} than {self._settled[name]}"
            self._say_once(file, cause, [name], OWN_TESTS)
        wanted -= self._settled.keys()
        is_required = any(one.is_required for one in pair)
        optional = wanted - self.installed.keys() - pair[0].always - pair[1].always
        optional = set() if is_required else optional
        given = self._install(file, lacking, wanted - optional, with_extras=is_required)
        cause = "it changes what is optional and not installed here: {}"
        absent = optional - given[0].keys() - given[1].keys()
        self._say_once(file, cause, absent, "Installing that would cover it")
        for side in 0, 1:
            self.packages[side].update(given[side])
            self._given |= {(side, name, lacking[side][name].identity) for name in given[side]}
        for name in {*given[0], *given[1]}:
            self._settled[name] = file

    def _lacking(
        self, side: int, selection: DependencySelection, releases: tuple[Releases, Releases]
    ) -> Releases:
        """Return the side's releases for which the installed copy cannot stand."""

        def is_installed(release: Release) -> bool:
            other = releases[1 - side].get(release.name)
            is_twin = (
                other and other.version == release.version and other.identity != release.identity
            )
            if release.is_direct or is_twin:  # Then the version does not say which is installed.
                return False
            return self._is_met(side, Requirement(f"{release.name}=={release.version or 0}"))

        return {
            name: release
            for name, release in releases[side].items()
            if (side, name, release.identity) not in self._given
            and not (selection.is_locked and is_installed(release))
        }

    def _install(
        self, file: str, lacking: Sequence[Releases], wanted: set[str], with_extras: bool
    ) -> list[dict[str, Package]]:
        """Among many optional packages, following each one's extras would lead to nearly all."""
        given: list[dict[str, Package]] = [{}, {}]
        queue, seen = sorted(wanted), {*wanted, *self._settled}
        for name in queue:
            for side in 0, 1:
                release = lacking[side].get(name)
                if release and release.folder and name in wanted:
                    raise Unreadable(f"{name} is a folder, and no release", OWN_TESTS)
                if release and not release.folder:
                    package = self.sides[side].installer_in(file).install(release)
                    given[side][name] = package
                    needs = (
                        map(Requirement, package.requires)
                        if with_extras
                        else holding(package.requires)
                    )
                    needed = set(map(name_of, needs)) - seen
                    queue += sorted(needed)
                    seen |= needed
        return given


def _is_locked(change: ChangedDeclaration, changes: Sequence[ChangedDeclaration]) -> bool:
    """Whether a lock file has changed with this file, and so speaks for it."""
    file = Path(change.file)
    if file.name != "pyproject.toml":
        return False
    locks = {
        Path("uv.lock"),
        *map(file.with_name, _LOCKS_OF_A_PROJECT),
    }  # The first is a workspace's.
    if any(Path(other.file) in locks and other.head for other in changes):
        return True
    if any("tool.poetry" in str(one.content) for one in (change.base, change.head) if one):
        raise Unreadable("no poetry.lock changed with it", "Committing a new lock would cover it")
    return False


def _with_extras(requirements: Iterable[Requirement]) -> set[str]:
    return {
        f"{one.name}[{extra}]" if extra else one.name
        for one in requirements
        for extra in ("", *one.extras)
    }
