"""Which library is measured, with which packages, and where its results go."""

import json
import re
import runpy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness import synthetic, textfiles
from harness.errors import UserError
from harness.folders import SUITE, build_once, cache_root, home, write_atomically
from harness.history.git import git

FILE = "loaderbench.local.json"
VERSION = 1

_SHARED_PINS = {
    "asv-runner": "0.3.2",
    "av": "18.1.1",
    "filelock": "4.7.0",
    "numpy": "2.4.6",
    "opencv-python-headless": "5.1.0.95",
    "psutil": "7.2.2",
    "pyyaml": "6.0.5",
    "rich": "15.0.0",
}
# One fixed set serves every commit: experanto's own declarations are incomplete or absent on many.
PINS = {
    "experanto": _SHARED_PINS
    | {
        "hydra-core": "1.3.8",
        "llvmlite": "0.50.0",
        "numba": "0.68.1",
        "omegaconf": "2.3.1",
        "scipy": "1.17.1",
        "torch": "2.14.1",
        "torchcodec": "1.0.0",
        "torchvision": "0.29.1",
    },
    "refanto": _SHARED_PINS | {"torch": "2.13.0"},
}
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:==\s*([0-9][\w.+!]*))?", re.ASCII)


@dataclass(frozen=True)
class Choice:
    """The user's clone at `path`, or with no path the bundled library's example history."""

    path: Path | None = None
    package: str = "refanto"
    extras: tuple[str, ...] = ()

    @cached_property
    def clone(self) -> Path:
        if self.path:
            _package_in(self.path)
            return self.path
        example = runpy.run_path(str(SUITE / "reference/history.py"))
        return build_once(cache_root() / "example" / example["fingerprint"](), example["build"])

    @property
    def title(self) -> str:
        return self.package if self.path else "example history (the bundled library refanto)"

    @property
    def description(self) -> str:
        where = f"{self.package} in {self.path}" if self.path else f"the {self.title}"
        return f"{where}, with {', '.join(self.extras)}" if self.extras else where

    @property
    def pins(self) -> dict[str, str]:
        """Package to version; an empty version is the newest."""
        return PINS[self.package] | dict(map(_pin, self.extras))

    @property
    def commit_url(self) -> str:
        """What a commit's hash is appended to for a link, or "#" if the clone is not on GitHub."""
        origin = git(self.clone, "config", "remote.origin.url", check=False)
        if match := re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin):
            return f"https://github.com/{match[1]}/commit/"
        return EXPERANTO_COMMITS if self.package == "experanto" else "#"

    def results(self, quick: bool = False) -> Path:
        """Only experanto's numbers at the standard size enter `results`, the recorded history."""
        size = synthetic.chosen_size().name
        if (self.package, size, quick) == ("experanto", "standard", False):
            return home() / "results"
        library = self.package if self.path else f"example-{self.clone.name}"
        return home() / ".asv/other-results" / f"{library}-{size}{'-quick' * quick}"

    def save(self, folder: Path) -> None:
        content = {"version": VERSION, "path": self.path and str(self.path), "with": self.extras}
        write_atomically(folder / FILE, json.dumps(content, indent=2) + "\n")


EXPERANTO_COMMITS = "https://github.com/sensorium-competition/experanto/commit/"


def _pin(requirement: str) -> tuple[str, str]:
    if not (match := _REQUIREMENT.fullmatch(requirement.strip())):
        raise UserError(f"{requirement!r} is not a package. Write NAME or NAME==VERSION.")
    return re.sub(r"[-_.]+", "-", match[1]).lower(), match[2] or ""


def _package_in(clone: Path) -> str:
    remedy = "Name the top folder of a clone of experanto, or run: loaderbench use --bundled"
    if not clone.is_dir():
        raise UserError(f"there is no folder {clone}. {remedy}")
    if not git(clone, "rev-parse", "--git-dir", check=False):
        raise UserError(f"{clone} is not a git repository that you may read. {remedy}")
    folders = git(clone, "ls-tree", "-d", "--name-only", "HEAD", check=False).splitlines()
    for package in PINS:
        if package in folders:
            return package
    raise UserError(f"the HEAD commit of {clone} has no folder experanto. {remedy}")


def choose(path: Path | None, extras: tuple[str, ...] = ()) -> Choice:
    """Check a clone and its added packages."""
    for requirement in extras:
        _pin(requirement)
    if path is None:
        return Choice(extras=extras)
    path = path.expanduser().resolve()
    return Choice(path, _package_in(path), extras)


def chosen(folder: Path | None = None) -> Choice:
    """What `loaderbench use` saved, or else the bundled library."""
    file = (folder or home()) / FILE
    if not file.exists():
        return Choice()
    try:
        rules: textfiles.Rules = {
            "version": textfiles.whole,
            "path": str,
            "with": textfiles.each(str),
        }
        try:
            content = textfiles.conform(textfiles.read_json(file), rules, file, ["version"])
        except UserError as error:
            raise UserError(f"{error} Or write it anew with: loaderbench use PATH") from None
        if content["version"] > VERSION:
            raise UserError(f"{file} was written by a newer loaderbench. Upgrade, or delete it.")
        path = content["path"] and file.parent / Path(content["path"]).expanduser()
        return choose(path or None, tuple(content.get("with", ())))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{file} cannot be read ({error!r}). Write it anew with: loaderbench use PATH"
        ) from None
