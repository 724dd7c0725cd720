"""The packages that `loaderbench use --with-declared` adds to the pinned ones."""

import sys
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from loaderbench import git
from loaderbench.errors import UserError
from loaderbench.folders import LARGEST_COPY, scratch_folder
from loaderbench.gate.sides import Side, build, export, indexes
from loaderbench.gate.sides.declarations import Unreadable
from loaderbench.gate.sides.installer import CannotInstall, Installer
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.sides.selections import DeclaringSide
from loaderbench.process import clean_environment


def unpinned(folder: Path, pins: Collection[str]) -> list[str]:
    """Return the names of the packages that a project always needs, and that `pins` lacks."""
    installer = Installer(sys.executable, clean_environment(), Protection())
    revision = "HEAD" if git.is_bare(folder) else None
    with scratch_folder() as copy, ExitStack() as closing:
        export.tracked(folder, revision, copy, lambda path, size: size <= LARGEST_COPY)
        side = Side(copy, ())
        if private := indexes.private_in(side):
            raise UserError(
                f"{private} may name a source of packages other than PyPI, so a name alone could "
                "fetch a stranger's package. Name each public package with --with."
            )
        version = partial(build.version_of, folder, revision)
        declaring, names = DeclaringSide(side, version, installer, False, closing), set()
        for declaration in declaring.declarations.values():
            if declaration.is_required and declaration.kind in ("project", "requirements"):
                try:
                    required = declaring.selections(declaration)[""].requirements
                except (Unreadable, CannotInstall) as error:
                    raise UserError(
                        f"{declaration.file} cannot be read: {error}. Use --with instead."
                    ) from None
                names |= {one.name for one in required if not one.url}
        names -= indexes.addressed_in(side)
    # OpenCV comes under several names, which must not be installed together.
    return sorted(name for name in names - {*pins} if not name.startswith("opencv-"))
