"""Giving two sides the packages that they declare differently.

Each side's own files go to an installer. The sides then get the releases in which its two answers
differ, and what those need. For all else, both keep what is installed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from loaderbench.gate.sides import Package
from loaderbench.gate.sides.declarations import ChangedDeclaration, Unreadable
from loaderbench.gate.sides.installer import CannotInstall, Installer, Release
from loaderbench.gate.sides.selections import DeclaringSide, DependencySelection, holding, name_of

OWN_TESTS = "The project's own tests, with the new packages, would cover that"
LET_IT_INSTALL = "Mending that cause, so that the file installs here, would cover it"
LOCK_IT = (
    "A lock file of uv, Poetry or PDM would cover it, as would one --index-url that serves all "
    "packages, with its credentials in ~/.netrc"
)
NEW_LOCK = "Committing a new lock would cover it"
MOST_NAMED = 5  # packages in one sentence, so that it stays readable
BASE, HEAD = SIDES = 0, 1  # their places in each pair

Releases = Mapping[str, Release]
SelectionPair = tuple[DependencySelection, DependencySelection]


class Unmet(NamedTuple):
    """A change to a declaration that the sides do not reflect."""

    file: str
    cause: str
    remedy: str
    failed: bool = False  # An installer refused the file.
    names: tuple[str, ...] = ()  # of the packages that it is about
    upgrade: str = ""  # a package. It is met after all if the sides get unlike releases of that


@dataclass
class Provision:
    """The packages that the base and the head have been given, and what is left unmet."""

    sides: tuple[DeclaringSide, DeclaringSide]
    installed: Mapping[str, str]
    private: str | None  # the file that names a private index
    addressed: frozenset[str]  # the packages that come from an address, and so from no index
    packages: tuple[dict[str, Package], dict[str, Package]] = field(
        default_factory=lambda: ({}, {})
    )
    unmet: list[Unmet] = field(default_factory=list)
    _settled: dict[str, str] = field(default_factory=dict)  # by package, the file that had the say
    _given: set[tuple[int, str, str]] = field(default_factory=set)  # side, name and identity
    _seen: set[tuple[int, Requirement]] = field(default_factory=set)  # with the number of its side
    _locked: dict[str, dict[str, Release]] = field(default_factory=dict)  # by the head's lock file

    def follow(self, changes: Sequence[ChangedDeclaration]) -> None:
        """Install what each change asks for into `packages`, or say in `unmet` why not."""
        for change in changes:
            what = "its packages were not installed"
            try:
                if lock := _lock_for(change, changes):
                    self._hold_to_its_lock(change, lock)
                    continue
                for label, pair in self._selections(change).items():
                    what = f"the packages of its {label} were not installed" if label else what
                    self._follow(change, pair)
            except (Unreadable, CannotInstall) as error:
                self._report(change, what, error)

    def _selections(self, change: ChangedDeclaration) -> dict[str, SelectionPair]:
        """Pair the two sides' selections by their labels. One that a side lacks is empty."""
        old = self.sides[BASE].selections(change.base)
        new = self.sides[HEAD].selections(change.head)
        empty = DependencySelection()
        return {label: (old.get(label, empty), new.get(label, empty)) for label in new | old}

    def _hold_to_its_lock(self, change: ChangedDeclaration, lock: str) -> None:
        """Raise Unreadable if the head's lock does not meet what its pyproject.toml newly asks."""
        # A lock that could not be read is reported already, and Poetry refuses a stale one itself.
        if lock not in self._locked or Path(lock).name == "poetry.lock":
            return
        for old, new in self._selections(change).values():
            for requirement in new.requirements - old.requirements:
                release = self._locked[lock].get(requirement.name)
                if not release or not (release.is_direct or _allows(requirement, release.version)):
                    raise Unreadable(f"{lock} does not hold {requirement}", NEW_LOCK)

    def _report(self, change: ChangedDeclaration, what: str, error: Exception) -> None:
        """Note an error as unmet, and say if it may come from our keeping pip from an index."""
        if isinstance(error, Unreadable):
            self.unmet.append(Unmet(change.file, f"{what}, as {error}", error.remedy))
            return
        cause, remedy = f"{what} ({error})", LET_IT_INSTALL
        asked = {name_of(requirement) for _, requirement in self._seen}
        if self.private:
            cause += f". PyPI was not asked, as {self.private} may name another source"
            remedy = LOCK_IT
        elif kept := sorted(self._kept_from_indexes(change) & asked):
            cause += f". No index may supply {', '.join(kept)}, which came from an address"
            remedy = "Naming that address in this file, as NAME @ URL, would cover it"
        self.unmet.append(Unmet(change.file, cause, remedy, failed=True))

    def _follow(self, change: ChangedDeclaration, pair: SelectionPair) -> None:
        """Give each side what its own selection needs, and note what installing cannot show."""
        file, (old, new) = change.file, pair
        if _installs_differently(old, new):
            cause = "it changes how packages are installed, but installed ones were kept"
            self.unmet.append(Unmet(file, cause, OWN_TESTS))
        asked = [one.requirements | one.constraints for one in pair]
        changed = {(side, one) for side in SIDES for one in asked[side] - asked[1 - side]}
        changed -= self._seen  # as when two files include a third
        self._seen |= changed
        names = {name_of(requirement) for _, requirement in changed}
        declared = [_with_extras(one.requirements) for one in pair]
        if (
            old.is_locked
            or new.is_locked
            or (old.unnamed, old.other_lines) != (new.unnamed, new.other_lines)
            or not all(self._is_met(side, requirement) for side, requirement in changed)
        ):
            releases = self._resolve(change, pair)
            self._give(file, pair, releases, names)
            for side, selection in enumerate(pair):
                for name, release in releases[side].items():
                    if selection.is_locked or release.is_direct:
                        declared[side].add(name)
        dropped = declared[BASE] - declared[HEAD] - new.always
        if kept := [one for one in dropped if one.partition("[")[0] in self.installed]:
            self._say_once(file, "it drops {}, but the head had that all the same", kept, OWN_TESTS)
        for name in sorted(names - dropped):
            self._note_a_lifted_bound(file, pair, name)

    def _note_a_lifted_bound(self, file: str, pair: SelectionPair, name: str) -> None:
        """Note it as unmet if the head allows newer releases than the base, and was given none."""
        old, new = (selection.versions_allowed(name) for selection in pair)
        version = self._version(HEAD, name)
        if version and version == self._version(BASE, name) and _allows_newer(old, new, version):
            cause = f"it allows newer releases of {name}, but both sides had {version}"
            self.unmet.append(Unmet(file, cause, f"--upgrade {name} would cover it", upgrade=name))

    def _say_once(self, file: str, cause: str, names: Iterable[str], remedy: str) -> None:
        """Note as unmet those packages that no note names yet. They replace {} in `cause`."""
        said = {name for one in self.unmet for name in one.names}
        if new := sorted(set(names) - said):
            more = f" and {len(new) - MOST_NAMED} more" if new[MOST_NAMED:] else ""
            listed = ", ".join(new[:MOST_NAMED]) + more
            self.unmet.append(Unmet(file, cause.replace("{}", listed), remedy, names=tuple(new)))

    def _version(self, side: int, name: str) -> str | None:
        """Return the version of a package that a side would import now, if it has one."""
        package = self.packages[side].get(name)
        return package.version if package else self.installed.get(name)

    def _is_met(self, side: int, requirement: Requirement) -> bool:
        """Tell whether the side's version alone shows that no installer is needed."""
        version = self._version(side, name_of(requirement))
        if version is None or requirement.extras or requirement.url:
            return False
        return _allows(requirement, version)

    def _kept_from_indexes(self, change: ChangedDeclaration) -> frozenset[str]:
        """Return the packages that come from an address which this file, on both sides, omits."""
        own = (one.addressed for one in (change.base, change.head) if one)
        return self.addressed.difference(*own)

    def _installer(self, side: int, change: ChangedDeclaration) -> Installer:
        """Return the installer that resolves this file, on top of what the side has been given.

        Its constraints keep each package that comes from an address as it is, installed or not.
        """
        installer = self.sides[side].installer_in(change.file)
        versions = {name: self._version(side, name) for name in self._kept_from_indexes(change)}
        constraints = (f"{name}==={has}" if has else f"{name}<0" for name, has in versions.items())
        installer = replace(installer, constraints=tuple(sorted(constraints)))
        return installer.on_top_of([*self.packages[side].values()])

    def _resolve(
        self, change: ChangedDeclaration, pair: SelectionPair
    ) -> tuple[Releases, Releases]:
        """Ask the installer which releases the base and the head would get."""

        def resolve(side: int) -> Releases:
            selection, installer = pair[side], self._installer(side, change)
            found = selection.resolve(installer)
            if addresses := selection.addresses - pair[1 - side].addresses:
                lines = [*selection.options, *sorted(addresses)]
                found |= installer.locate(lines, selection.indexes)
            return self.sides[side].others(found)

        new = resolve(HEAD)
        if pair[HEAD].is_locked:
            self._locked.setdefault(change.file, {}).update(new)
        try:
            return resolve(BASE), new
        except CannotInstall as error:
            if pair[BASE].is_locked:
                raise CannotInstall(f"on the base: {error}") from None
            # The head still gets its own, as this may be what the change mends.
            self._report(change, "the base's packages were not installed", error)
            return {}, new

    def _give(
        self, file: str, pair: SelectionPair, releases: tuple[Releases, Releases], named: set[str]
    ) -> None:
        """Install the releases that differ or that changed lines name, and those that they need."""
        old, new = ({name: one.identity for name, one in side.items()} for side in releases)
        differing = {name for name in old | new if old.get(name) != new.get(name)}
        lacking = [self._lacking(side, pair[side], releases) for side in SIDES]
        wanted = (differing | named) & {*lacking[BASE], *lacking[HEAD]}
        for name in sorted(wanted & self._settled.keys()):
            cause = f"it asks for another release of {{}} than {self._settled[name]}"
            self._say_once(file, cause, [name], OWN_TESTS)
        wanted -= self._settled.keys()

        is_required = any(one.is_required for one in pair)
        optional = set[str]()  # and not installed, so that the user evidently does without
        if not is_required:
            optional = wanted - self.installed.keys() - pair[BASE].always - pair[HEAD].always
        given = self._install(file, lacking, wanted - optional, with_extras=is_required)
        cause = "it changes what is optional and not installed here: {}"
        absent = optional - given[BASE].keys() - given[HEAD].keys()
        self._say_once(file, cause, absent, "Installing that would cover it")
        for side in SIDES:
            self.packages[side].update(given[side])
            self._given |= {(side, name, lacking[side][name].identity) for name in given[side]}
            self._settled |= dict.fromkeys(given[side], file)

    def _lacking(
        self, side: int, selection: DependencySelection, releases: tuple[Releases, Releases]
    ) -> Releases:
        """Return the side's releases for which the installed copy cannot stand."""

        def is_installed(release: Release) -> bool:
            other = releases[1 - side].get(release.name)
            same_version = other and other.version == release.version
            if release.is_direct or (other and same_version and other.identity != release.identity):
                return False  # The version does not say which code is installed.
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
        """Install each side's release of the wanted packages, and of those that they need.

        `lacking` holds each side's releases that are not installed. `with_extras` follows the
        packages' extras too, which among many optional packages would lead to nearly all.
        """
        given: list[dict[str, Package]] = [{}, {}]
        queue, seen = sorted(wanted), {*wanted, *self._settled}
        for name in queue:  # which grows on the way
            for side in SIDES:
                release = lacking[side].get(name)
                if release and release.folder and name in wanted:
                    raise Unreadable(f"{name} is a folder, and no release", OWN_TESTS)
                if not release or release.folder:
                    continue
                package = given[side][name] = self.sides[side].installer_in(file).install(release)
                texts = package.requires
                needs = map(Requirement, texts) if with_extras else holding(texts)
                needed = set(map(name_of, needs)) - seen
                queue += sorted(needed)
                seen |= needed
        return given


def _lock_for(change: ChangedDeclaration, changes: Sequence[ChangedDeclaration]) -> str | None:
    """Return the lock file that has changed with this pyproject.toml, and so speaks for it."""
    file = Path(change.file)
    if file.name != "pyproject.toml":
        return None
    changed = {Path(other.file) for other in changes if other.head}
    # Only Poetry knows what its own tables mean.
    is_poetrys = any("tool.poetry" in str(one.content) for one in (change.base, change.head) if one)
    candidates = [file.with_name("poetry.lock")]
    if not is_poetrys:  # The last is a workspace's.
        candidates += [file.with_name("uv.lock"), file.with_name("pdm.lock"), Path("uv.lock")]
    lock = next((one.as_posix() for one in candidates if one in changed), None)
    if is_poetrys and not lock:
        raise Unreadable("no poetry.lock changed with it", NEW_LOCK)
    return lock


def _installs_differently(old: DependencySelection, new: DependencySelection) -> bool:
    """Tell whether a requirement that stays could give other code, as from another index."""
    both_name_packages = all(one.requirements or one.unnamed for one in (old, new))
    if both_name_packages and old.options != new.options:
        return True
    for requirement in old.line_options.keys() & new.line_options.keys():
        before, after = old.line_options[requirement], new.line_options[requirement]
        # One more hash only admits one more file of the release, as for another platform.
        if before - after or any(not option.startswith("hash") for option in after - before):
            return True
    return False


def _allows(requirement: Requirement, version: str) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def _allows_newer(old: SpecifierSet, new: SpecifierSet, present: str) -> bool:
    """Tell whether `new` allows a version above the present one that `old` rules out.

    It is enough to try the versions at each of `old`'s bounds and just above them.
    """
    try:
        lowest = Version(present)
        bounds = [Version(bound.version.removesuffix(".*")).release for bound in old]
    except InvalidVersion:  # Such versions have no order, so any change may be one.
        return old != new
    tried = []
    for bound in bounds:
        tried += [bound, (*bound, 0, 0, 1)]
        tried += [(*bound[:place], number + 1) for place, number in enumerate(bound)]
    versions = (Version(".".join(map(str, numbers))) for numbers in tried)
    return any(one > lowest and one in new and one not in old for one in versions)


def _with_extras(requirements: Iterable[Requirement]) -> set[str]:
    """Return the requirements' names, and also `name[extra]` for each of their extras."""
    return {
        f"{one.name}[{extra}]" if extra else one.name
        for one in requirements
        for extra in ("", *one.extras)
    }
