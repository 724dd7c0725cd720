"""What a comparison could not check of the sides' packages."""

from collections.abc import Collection, Iterable, Iterator

from loaderbench.gate.answer.states import Gap
from loaderbench.gate.sides import Package, Side
from loaderbench.gate.sides.layout import Layout

USE_IT = "A benchmark that uses that package would cover it"


def of_unused(differing: Collection[Package], imports: Iterable[set[str] | None]) -> Iterator[Gap]:
    """Yield the packages that differ and that no case uses.

    `imports` holds the modules that each case used. It is read only if some packages differ.
    """
    used = set[str]().union(*filter(None, imports if differing else ()))
    for name in sorted({package.name for package in differing}):
        modules = (module for one in differing if one.name == name for module in one.modules)
        if used.isdisjoint(modules):
            yield Gap(f"no case uses {name}", USE_IT)


def of_declarations(base: Side, head: Side, layout: Layout) -> Iterator[Gap]:
    """Yield the changed declarations that the sides' packages do not reflect."""
    differing = {package.name for package in set(base.upgrades) ^ set(head.upgrades)}
    for unmet in layout.unmet(base, head):
        if unmet.upgrade not in differing:
            yield Gap(f"{unmet.file}: {unmet.cause}", unmet.remedy)
