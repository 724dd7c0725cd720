"""Importing a project's heavy dependencies once in the worker, and not anew for each module."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import import_module

from loaderbench.gate.worker import pythons

# These take up to seconds to import, and read no setting then that a library would have made first.
HEAVY = {"numpy", "scipy", "pandas", "h5py", "sklearn", "torch"}


def heavy_modules() -> tuple[str, ...]:
    """Return the modules of those packages that this process has imported, in their order."""
    return tuple(name for name in list(sys.modules) if name.partition(".")[0] in HEAVY)


def share(modules: Sequence[str], own: Collection[str]) -> None:
    """Import modules for all later forks, unless they would import one of the `own` packages.

    They would then hold the installed copy of it, and not a side's. A fork tries that out first.
    """
    if not (modules := [name for name in modules if name not in sys.modules]):
        return

    class Spy:
        def find_spec(self, name: str, *_: object) -> None:
            if name.partition(".")[0] in own:
                os._exit(1)

    if not (child := os.fork()):
        try:
            sys.meta_path.insert(0, Spy())
            for name in [name for name in sys.modules if name.partition(".")[0] in own]:
                del sys.modules[name]
            for name in modules:
                with suppress(Exception):
                    import_module(name)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] == 0:
        pythons.preload_the_worker(tuple(modules))
