"""Making a fork import its own checkout of the user's repository, and only read the real one."""

import os
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from harness.errors import UserError
from loaderbench.runner.messages import UsersLoader

_WRITES = os.O_WRONLY | os.O_RDWR
_CHANGES = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2}  # and how many paths


class Isolation:
    def __init__(self, loader: UsersLoader, checkout: Path) -> None:
        self._loader, self._checkout = loader, checkout
        folders = [checkout / "src", checkout, *(self._moved(Path(at)) or at for at in sys.path)]
        sys.path[:] = [str(folder) for folder in folders]
        sys.path_importer_cache.clear()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._on_audit)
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

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        writes = event == "open" and args[2] & _WRITES
        for name in args[: 1 if writes else _CHANGES.get(event, 0)]:
            if isinstance(name, int):
                continue
            path = Path(os.path.abspath(os.fsdecode(name)))
            folder = path.parent.resolve()
            if writes and path.is_symlink() and folder.is_relative_to(self._checkout):
                source = path.resolve()
                path.unlink()  # the checkout gets a file of its own
                if source.exists() and not args[2] & os.O_TRUNC:
                    shutil.copyfile(source, path)
            elif self._moved(path.resolve() if writes else folder) and not (
                event == "os.mkdir" and path.exists()
            ):
                raise PermissionError(
                    f"the loader writes {path.name} into the repository, which is only read here. "
                    "Have it write to a relative path, or outside the repository"
                )
