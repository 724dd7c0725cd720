"""The sides that a gate has laid out, each with its revision and its packages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from loaderbench.gate.sides import Package, Repository, Side, build, declarations, indexes
from loaderbench.gate.sides.declarations import ChangedDeclaration
from loaderbench.gate.sides.dependencies import Provision, Unmet
from loaderbench.gate.sides.installer import Installer
from loaderbench.gate.sides.selections import DeclaringSide
from loaderbench.gate.sides.upgrades import versions_of
from loaderbench.git import git
from loaderbench.progress import Progress


class Upgraded(NamedTuple):
    """A revision with other packages than the installed ones."""

    revision: str | None
    packages: tuple[Package, ...]


Wanted = str | None | Upgraded  # None is the working tree


def revision_of(wanted: Wanted) -> str | None:
    return wanted.revision if isinstance(wanted, Upgraded) else wanted


def packages_of(wanted: Wanted) -> dict[str, Package]:
    """Return the packages that a side has in place of the installed ones, by name."""
    return {one.name: one for one in wanted.packages} if isinstance(wanted, Upgraded) else {}


def upgraded(revision: str | None, packages: Mapping[str, Package]) -> Wanted:
    """Return the side that has this revision and these packages."""
    in_order = tuple(packages[name] for name in sorted(packages))
    return Upgraded(revision, in_order) if packages else revision


@dataclass(frozen=True)
class Layout:
    """The sides that are open, and what it takes to give them their packages."""

    repository: Repository
    read_installed: Callable[[], dict[str, str]]
    progress: Progress
    _open: dict[Wanted, Side] = field(default_factory=dict)
    _unmet: dict[tuple[ChangedDeclaration, ...], list[Unmet]] = field(default_factory=dict)

    @cached_property
    def installed(self) -> dict[str, str]:
        return self.read_installed()

    @cached_property
    def installer(self) -> Installer:
        return Installer(*self.repository.interpreter(), self.repository.protection)

    @contextmanager
    def sides(self, *wanted: Wanted) -> Iterator[list[Side]]:
        """Lay these sides out. Within `with`, all who ask for one of them get the same folder.

        The working tree's new files are part of its change. To two commits they are data.
        """
        new_files = None not in map(revision_of, wanted)
        with ExitStack() as closing:
            for one in wanted:
                if one not in self._open:
                    self._open[one] = closing.enter_context(self.side(one, new_files))
                    closing.callback(self._open.pop, one)
            yield [self._open[one] for one in wanted]

    @contextmanager
    def side(self, wanted: Wanted, new_files: bool) -> Iterator[Side]:
        """Lay one side out anew, for as long as `with` lasts. See `Repository.side`."""
        revision = revision_of(wanted)
        self.progress(f"Preparing {revision[:8] if revision else 'the working tree'}")
        with self.repository.side(revision, new_files) as side:
            name = f"{revision or 'HEAD'}^{{commit}}"  # a new repository has no HEAD yet
            commit = git(self.repository.clone, "rev-parse", "--verify", name, check=False)
            commit += "" if revision else "-dirty"
            yield replace(side, commit=commit, upgrades=tuple(packages_of(wanted).values()))

    def provide(self, base: str, head: str | None) -> Provision | None:
        """Install what the revisions declare differently. None means that they declare the same."""
        with self.sides(base, head) as (old, new):
            if not (changes := declarations.between(old, new)):
                return None
            self.progress(f"Installing for {', '.join(change.file for change in changes)}")
            provision = self._follow(changes, (old, new), (base, head), self.installer)
        self._unmet[changes] = provision.unmet
        return provision

    def unmet(self, base: Side, head: Side) -> list[Unmet]:
        """Return the changes to declarations that these sides' packages do not reflect."""
        changes = declarations.between(base, head)
        if changes and changes not in self._unmet:
            return self._follow(changes, (base, head), (None, None), None).unmet
        return self._unmet.get(changes, [])

    def _follow(
        self,
        changes: tuple[ChangedDeclaration, ...],
        sides: tuple[Side, Side],
        revisions: tuple[str | None, str | None],
        installer: Installer | None,
    ) -> Provision:
        """Give the changed declarations to the installer. With none, only find what is unmet."""
        private = indexes.private_in(sides[1]) or indexes.private_in(sides[0])
        with ExitStack() as closing:

            def declaring(at: int) -> DeclaringSide:
                version = partial(build.version_of, self.repository.clone, revisions[at])
                return DeclaringSide(sides[at], version, installer, bool(private), closing)

            pair, addressed = (declaring(0), declaring(1)), frozenset[str]()
            if installer:
                addressed = addressed.union(*map(self.addressed, sides))
                addressed -= {one.name for one in pair}  # Each side is its own project.
            provision = Provision(pair, self.installed, private, addressed)
            provision.follow(changes)
        return provision

    def addressed(self, side: Side) -> frozenset[str]:
        """Return the packages that a side declares by an address, or has installed from one."""
        project = self.repository.clone / side.subfolder
        installed = indexes.installed_from_addresses(self.installer, project)
        return indexes.addressed_in(side) | installed

    def versions_that_differ(
        self, base: Side, head: Side
    ) -> dict[str, tuple[str | None, str | None]]:
        """Return the base's and the head's version of each package in which they differ."""
        if base.upgrades == head.upgrades:
            return {}
        old, new = versions_of(base, self.installed), versions_of(head, self.installed)
        pairs = {name: (old.get(name), new.get(name)) for name in sorted(old | new)}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
