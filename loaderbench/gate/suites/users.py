"""From --loader FILE.py:NAME to the repository and the case that it names."""

import json
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from harness.errors import UserError
from harness.folders import expanded
from loaderbench.gate.sides.repository import Repository
from loaderbench.gate.sides.writes import protection
from loaderbench.gate.worker.messages import UsersLoader


def users_repository(target: str, writable: Sequence[Path] = ()) -> tuple[Repository, UsersLoader]:
    place, _, name = target.rpartition(":")
    if not place.endswith(".py") or not name.isidentifier():
        raise UserError(
            f"--loader is {target!r}. Write FILE.py:NAME, such as train.py:make_loader."
        )
    file, cwd = expanded(place).resolve(), Path.cwd().resolve()
    if not file.is_file():
        raise UserError(f"there is no file {place}. Check the path.")
    top = next((folder for folder in file.parents if (folder / ".git").exists()), None)
    if top is None:
        raise UserError(f"{file} is in no git repository. Put it into the one to be compared.")
    inside = file.relative_to(top)
    folders = tuple(map(_existing_folder, writable))
    loader = UsersLoader(
        repository=top,
        file=inside,
        name=name,
        cwd=cwd.relative_to(top) if cwd.is_relative_to(top) else None,
        packages=tuple(_installed_from(top)),
        writable=folders,
        protection=protection(top, folders),
    )
    return Repository(top, file=inside), loader


def _existing_folder(name: Path) -> Path:
    folder = expanded(name).resolve()
    if not folder.is_dir():
        raise UserError(f"--writable is {name}, which is no folder. Name one that exists.")
    return folder


def _installed_from(top: Path) -> Iterator[str]:
    """The modules that `pip install .` has copied out of the repository."""
    for package in metadata.distributions():
        origin = urlparse(json.loads(package.read_text("direct_url.json") or "{}").get("url", ""))
        if origin.scheme == "file" and Path(unquote(origin.path)).resolve().is_relative_to(top):
            files = (file for file in package.files or () if file.suffix == ".py")
            names = {file.parts[0].removesuffix(".py") for file in files}
            yield from (name for name in names if name.isidentifier() and name[0] != "_")
