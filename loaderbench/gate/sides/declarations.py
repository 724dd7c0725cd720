"""The files in which a project declares its dependencies."""

from loaderbench.gate.sides import Side, dependencies


def changed_files(base: Side, head: Side) -> set[str]:
    """Return the files whose declarations differ. The installer reads them, and no case does."""
    declared = dependencies.between(base.folder, head.folder)
    return {*declared.unread, *(one.file for one in declared.dependencies)}
