"""Making a fork import its own checkout of the user's repository, and never the working tree."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from harness.errors import UserError
from loaderbench.gate.worker.messages import UsersLoader


class Isolation:
    def __init__(self, loader: UsersLoader, checkout: Path) -> None:
        self._loader, self._checkout = loader, checkout
        folders = [checkout / "src", checkout, *(self._moved(Path(at)) or at for at in sys.path)]
        sys.path[:] = [str(folder) for folder in folders]
        sys.path_importer_cache.clear()
        sys.meta_path.insert(0, self)
        if loader.cwd:
            (checkout / loader.cwd).mkdir(parents=True, exist_ok=True)
            os.chdir(checkout / loader.cwd)

    def _moved(self, path: Path) -> Path | None:
        """Its place in the checkout, if it is of the repository and not of an environment in it."""
        if not path.is_relative_to(self._checkout):
            path, top = path.resolve(), self._loader.repository
            environment = Path(sys.prefix).resolve()
            if path.is_relative_to(top) and not (
                path.is_relative_to(environment) and environment.is_relative_to(top)
            ):
                return self._checkout / path.relative_to(top)
        return None

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        """An editable install finds the working tree in many ways, so look at what was found."""
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is None or not spec.has_location or not spec.origin:
            return spec
        origin, own = Path(spec.origin), self._moved(Path(spec.origin))
        if name in self._loader.packages and not origin.is_relative_to(self._checkout):
            copies = self._checkout.rglob(
                f"{name}/__init__.py" if origin.stem != name else origin.name
            )
            own = min(
                copies, key=lambda file: ("build" in file.parts, len(file.parts)), default=None
            )
        elif own is None:
            return spec
        folder = own and str(own.parents[spec.submodule_search_locations is not None])
        if not folder or not (found := PathFinder.find_spec(name, [folder])):
            raise ModuleNotFoundError(f"this revision has no module {name}", name=name)
        if path is None:
            sys.path.insert(0, folder)  # for spawned workers too
        return found

    def prove(self) -> None:
        """No module may have come from the working tree."""
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and os.path.isabs(file) and self._moved(Path(file)):
                raise UserError(
                    f"{name} was imported from the working tree, so both sides would run it. "
                    "Import it by its name, and not when Python starts."
                )
