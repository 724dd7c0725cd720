"""What a comparison could not check of the sides' packages."""

from collections.abc import Iterable, Iterator

from loaderbench.gate.gaps import Gap
from loaderbench.gate.layout import Layout
from loaderbench.gate.sides import Side, dependencies
from loaderbench.gate.sides.upgrades import versions_of

USE_IT = "A benchmark that uses that package would cover it"
OWN_TESTS = "The project's own tests, with the new packages, would cover that"
NAME_IT = "Naming the new versions with --upgrade would compare them"


def between(
    base: Side, head: Side, imports: Iterable[set[str] | None], layout: Layout
) -> Iterator[Gap]:
    """Yield the packages that differ and that no case uses, and the declarations that were not met.

    `imports` holds the modules that each case used. It is read only if the packages differ.
    """
    sides, differing = (base, head), set(base.upgrades) ^ set(head.upgrades)
    used = set[str]().union(*filter(None, imports if differing else ()))
    for name in sorted({package.name for package in differing}):
        if used.isdisjoint(m for one in differing if one.name == name for m in one.modules):
            yield Gap(f"no case uses {name}", USE_IT)
    declared = dependencies.between(sides[0].folder, sides[1].folder)
    for one in declared.dependencies:
        old, new = (versions_of(side, layout.installed) for side in sides)
        wanted = (one.base, old.get(one.name)), (one.head, new.get(one.name))
        if one.name not in old and one.name not in new:
            yield Gap(f"{one}, which is not installed here", "Installing it would cover that")
        elif one.head is None:
            yield Gap(f"{one}, but head had it all the same", OWN_TESTS)
        elif not all(
            versions is None or dependencies.is_met(versions, has) for versions, has in wanted
        ):
            ran_with = " and ".join(dict.fromkeys(has or "none" for _, has in wanted))
            yield Gap(f"{one}, but the sides ran with {ran_with}", OWN_TESTS)
    for file in declared.unread:
        yield Gap(
            f"{file}: it may change the dependencies, in a way that was not followed", NAME_IT
        )
