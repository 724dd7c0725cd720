"""Making a fork import its own side, and never the working tree or an installed copy."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from loaderbench.errors import UserError
from loaderbench.gate.sides import Side

_WHERE = """
import importlib.util, sys
for name in sys.argv[1:]:
    spec = importlib.util.find_spec(name)
    print(name, spec and spec.origin)
"""


def import_environment(side: Side, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under which a new Python imports this side."""
    paths = [*map(str, side.import_paths), *filter(None, [environment.get("PYTHONPATH")])]
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


def prove_for_new_processes(side: Side) -> None:
    """Raise UserError if a new Python would import one of the side's packages from elsewhere.

    New processes are told only PYTHONPATH, and an editable install can put itself ahead of that.
    """
    done = subprocess.run(
        [sys.executable, "-c", _WHERE, *side.packages],
        env=import_environment(side, os.environ),
        cwd=side.root,
        capture_output=True,
        text=True,
    )
    for line in done.stdout.splitlines():
        name, _, origin = line.partition(" ")
        if origin != "None" and not Path(origin).is_relative_to(side.folder):
            raise UserError(
                f"a new process would import {name} from {origin}, and not from the revision. "
                f"Uninstall {name} from this environment."
            )


def _is_in(path: str, folder: str | Path) -> bool:
    return f"{path}/".startswith(f"{folder}/")


_real_folder = cache(os.path.realpath)


def _real_path(path: str) -> str:
    """Resolve links more quickly than `Path.resolve`, as each fork does so for every module."""
    folder, name = os.path.split(os.path.abspath(path))
    if os.path.islink(path):
        return os.path.realpath(path)
    return os.path.join(_real_folder(folder), name)


class Imports:
    """An import hook. From its creation on, this process imports the side."""

    def __init__(self, side: Side) -> None:
        self._side, self._checkout = side, side.folder
        self._proven: set[str] = set()  # files that are not the working tree's
        if side.working_tree is None:
            sys.path += map(str, side.import_paths)
            return
        folders = [*side.import_paths, *(self._moved(at) or at for at in sys.path)]
        sys.path[:] = [str(folder) for folder in folders]
        sys.path_importer_cache.clear()
        sys.meta_path.insert(0, self)
        os.environ.update(import_environment(side, os.environ.copy()))
        for name in list(sys.modules):  # the worker may use an installed copy itself
            if name.partition(".")[0] in side.packages:
                del sys.modules[name]

    def _moved(self, path: str) -> Path | None:
        """Return the place in the side's checkout of a path in the user's working tree.

        The answer is None for a path elsewhere, or in a virtualenv that lies in the working tree.
        """
        top = self._side.working_tree
        if top is None or _is_in(path, self._checkout):
            return None
        real, environment = _real_path(path), _real_folder(sys.prefix)
        if not _is_in(real, top) or (_is_in(real, environment) and _is_in(environment, top)):
            return None
        return self._checkout / os.path.relpath(real, top)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        """Find a module as Python would, but take the side's copy of what is the project's.

        An editable install finds the working tree in many ways, so we look at what was found.
        """
        own_package = name.partition(".")[0] in self._side.packages
        found = PathFinder.find_spec(name, path or self._own_paths) if own_package else None
        if found and found.has_location:
            return found
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        origin, own = Path(spec.origin), self._moved(spec.origin)
        if name in self._side.packages and not origin.is_relative_to(self._checkout):
            own = self._search_for(name, origin)
        elif own is None:
            return spec
        is_package = spec.submodule_search_locations is not None
        folder = own and str(own.parent.parent if is_package else own.parent)
        if not folder or not (found := PathFinder.find_spec(name, [folder])):
            raise ModuleNotFoundError(f"this revision has no module {name}", name=name)
        if path is None:
            sys.path.insert(0, folder)  # for spawned workers too
        return found

    def _search_for(self, name: str, installed: Path) -> Path | None:
        """Return the checkout's file for an installed module: the topmost that no build made."""
        pattern = installed.name if installed.stem == name else f"{name}/__init__.py"
        copies = self._checkout.rglob(pattern)
        return min(copies, key=lambda file: ("build" in file.parts, len(file.parts)), default=None)

    @property
    def _own_paths(self) -> list[str]:
        return [str(path) for path in self._side.import_paths]

    def prove(self) -> None:
        """Raise UserError if the project's code came from the working tree or an installed copy."""
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not os.path.isabs(file) or self._is_own(file):
                continue
            if name in self._side.packages or self._moved(file):
                raise UserError(
                    f"{name} was imported from {file}, so both sides would run the same code. "
                    "Import it by its name, and not when Python starts."
                )
            self._proven.add(file)

    def _is_own(self, file: str) -> bool:
        return file in self._proven or file.startswith(f"{self._checkout}/")
