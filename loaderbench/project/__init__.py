"""Which library is measured, with which packages, and where its results go."""

import json
import os
import re
import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness import synthetic
from harness.errors import UserError
from harness.folders import SUITE, build_once, cache_root, expanded, home, write_atomically
from loaderbench import git, schema
from loaderbench.history.entries import Commit, Origin, joined
from loaderbench.history.store import RECORDED

FILE = "loaderbench.local.json"
VERSION = 1
EXPERANTO_COMMITS = "https://github.com/sensorium-competition/experanto/commit/"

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
# The set names the environment in the results, so any change here starts new series.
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
_MODULES = {"cv2": "opencv-python-headless", "hydra": "hydra-core", "yaml": "pyyaml"}
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:==\s*([0-9][\w.+!]*))?", re.ASCII)
_PULL_REQUEST = re.compile(r"^Merge pull request #([0-9]{1,9})\b|\(#([0-9]{1,9})\)\s*$")
_Saved = schema.section(
    "version", version=schema.Whole, path=schema.Text, **{"with": list[schema.Text]}
)


@dataclass(frozen=True)
class Project:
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

    def supplies(self, module: str) -> bool:
        """Whether one of its packages goes by this name."""
        return _MODULES.get(module, module.lower().replace("_", "-")) in self.pins

    @property
    def commit_url(self) -> str:
        """What a commit's hash is appended to for a link, or "#" if the clone is not on GitHub."""
        origin = git.git(self.clone, "config", "remote.origin.url", check=False)
        if match := re.search(r"github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", origin):
            return f"https://github.com/{match[1]}/commit/"
        return EXPERANTO_COMMITS if self.package == "experanto" else "#"

    @property
    def origin(self) -> Origin:
        library = self.package if self.path else f"bundled {self.package}"
        return Origin(library, synthetic.chosen_size().name)

    @property
    def default_revision(self) -> str | None:
        """None for the working tree, where the user has one."""
        bare = git.git(self.clone, "rev-parse", "--is-bare-repository") == "true"
        return "HEAD" if bare or not self.path else None

    def results(self, variant: str = "") -> Path:
        """Only experanto's usual numbers at the standard size enter `results`, the history."""
        if self.origin == RECORDED and not variant:
            return home() / "results"
        library = self.package if self.path else f"example-{self.clone.name}"
        name = "-".join(filter(None, [library, self.origin.size, variant]))
        return home() / ".asv/other-results" / name

    def commits(self, recorded: Sequence[Commit] = ()) -> list[Commit]:
        """The first-parent history of HEAD, oldest first, joined with what was recorded of it."""
        changed = set(git.log(self.clone, "%H", *PINS, "configs", ":!*.md", ":!*.rst"))
        seen = []
        for line in git.log(self.clone, "%H %at %s"):
            commit, date, subject = line.split(" ", 2)
            number = _PULL_REQUEST.search(subject)
            pull_request = int(number[1] or number[2]) if number else None
            seen.append(Commit(commit, int(date), pull_request, commit not in changed))
        header = git.git(self.clone, "cat-file", "commit", seen[0].hash).partition("\n\n")[0]
        cut_at = re.search(r"^parent (\w+)", header, re.MULTILINE)
        return joined(recorded, seen, cut_at[1] if cut_at else "")

    def save(self, folder: Path) -> None:
        content = {"version": VERSION, "path": self.path and str(self.path), "with": self.extras}
        write_atomically(folder / FILE, json.dumps(content, indent=2) + "\n")


def _pin(requirement: str) -> tuple[str, str]:
    if not (match := _REQUIREMENT.fullmatch(requirement.strip())):
        raise UserError(f"{requirement!r} is not a package. Write NAME or NAME==VERSION.")
    return re.sub(r"[-_.]+", "-", match[1]).lower(), match[2] or ""


def _package_in(clone: Path) -> str:
    remedy = "Name the top folder of a clone of experanto, or run: loaderbench use --bundled"
    if not clone.is_dir():
        raise UserError(f"there is no folder {clone}. {remedy}")
    if not git.git(clone, "rev-parse", "--git-dir", check=False):
        raise UserError(f"{clone} is not a git repository that you may read. {remedy}")
    folders = git.git(clone, "ls-tree", "-d", "--name-only", "HEAD", check=False).splitlines()
    for package in PINS:
        if package in folders:
            return package
    raise UserError(f"the HEAD commit of {clone} has no folder experanto. {remedy}")


def choose(path: Path | None, extras: tuple[str, ...] = ()) -> Project:
    """Check a clone and its added packages."""
    for requirement in extras:
        _pin(requirement)
    if path is None:
        return Project(extras=extras)
    path = expanded(path).resolve()
    return Project(path, _package_in(path), extras)


def chosen(folder: Path | None = None) -> Project:
    """What `loaderbench use` saved, or else the bundled library."""
    file = (folder or home()) / FILE
    if not file.exists():
        return Project()
    try:
        content = schema.check(_Saved, schema.load(file, schema.parse_json), file)
    except UserError as error:
        raise UserError(f"{error} Or write it anew with: loaderbench use PATH") from None
    if content["version"] > VERSION:
        raise UserError(f"{file} was written by a newer loaderbench. Upgrade, or delete it.")
    if "path" not in content:
        raise UserError(f"{file} has no path. Write it anew with: loaderbench use PATH")
    path = file.parent / os.path.expanduser(content["path"]) if content["path"] else None
    return choose(path, tuple(content.get("with") or ()))
