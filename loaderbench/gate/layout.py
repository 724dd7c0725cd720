"""The sides that a gate has laid out, each with its revision and its packages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from loaderbench.gate.sides import Package, Repository, Side, dependencies
from loaderbench.gate.sides.upgrades import Installer, versions_of
from loaderbench.progress import Progress


class Upgraded(NamedTuple):
    """A revision with other packages than the installed ones."""

    revision: str | None
    requirements: tuple[str, ...]


Wanted = str | None | Upgraded  # None is the working tree


def revision_of(wanted: Wanted) -> str | None:
    return wanted.revision if isinstance(wanted, Upgraded) else wanted


def upgraded(revision: str | None, requirements: Sequence[str]) -> Wanted:
    return Upgraded(revision, tuple(requirements)) if requirements else revision


@dataclass(frozen=True)
class Layout:
    repository: Repository
    read_installed: Callable[[], dict[str, str]]
    progress: Progress
    _open: dict[Wanted, Side] = field(default_factory=dict)

    @cached_property
    def installed(self) -> dict[str, str]:
        return self.read_installed()

    @cached_property
    def installer(self) -> Installer:
        return Installer(*self.repository.interpreter(), self.repository.protection)

    @contextmanager
    def sides(self, *wanted: Wanted) -> Iterator[list[Side]]:
        """Lay these sides out. Within `with`, all that needs one of them uses the same.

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
        revision = revision_of(wanted)
        packages: tuple[Package, ...] = ()
        if isinstance(wanted, Upgraded):
            self.progress(f"Installing {', '.join(wanted.requirements)}")
            packages = self.installer.packages_for(wanted.requirements)
        self.progress(f"Preparing {revision[:8] if revision else 'the working tree'}")
        with self.repository.side(revision, new_files) as side:
            yield replace(side, upgrades=packages)

    def declared(self, base: str, head: str | None) -> tuple[list[str], list[str]]:
        """What each side lacks of the dependencies that they declare differently."""
        with self.sides(base, head) as (old, new):
            differences = dependencies.between(old.folder, new.folder)
        return differences.requirements(self.installed) if differences.dependencies else ([], [])

    def versions_that_differ(
        self, base: Side, head: Side
    ) -> dict[str, tuple[str | None, str | None]]:
        if base.upgrades == head.upgrades:
            return {}
        old, new = versions_of(base, self.installed), versions_of(head, self.installed)
        pairs = {name: (old.get(name), new.get(name)) for name in sorted(old | new)}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
