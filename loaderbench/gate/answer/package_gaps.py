"""What a comparison could not check of the sides' packages."""

from collections.abc import Iterable, Iterator

from loaderbench.gate.answer.gaps import Gap
from loaderbench.gate.sides import Side
from loaderbench.gate.sides.layout import Layout

USE_IT = "A benchmark that uses that package would cover it"


def between(
    base: Side, head: Side, imports: Iterable[set[str] | None], layout: Layout
) -> Iterator[Gap]:
    """Yield the packages that differ and that no case uses, and the declarations that were not met.

    `imports` holds the modules that each case used. It is read only if the packages differ.
    """
    differing = set(base.upgrades) ^ set(head.upgrades)
    used = set[str]().union(*filter(None, imports if differing else ()))
    names = {package.name for package in differing}
    for name in sorted(names):
        modules = (module for one in differing if one.name == name for module in one.modules)
        if used.isdisjoint(modules):
            yield Gap(f"no case uses {name}", USE_IT)
    for unmet in layout.unmet(base, head):
        if unmet.upgrade not in names:
            yield Gap(f"{unmet.file}: {unmet.cause}", unmet.remedy)
