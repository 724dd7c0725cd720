"""Running pip, and the tools that own lock files. The user's environment stays as it is.

Each release is installed once, in a folder of its own in the cache. The folder is named after the
file that was installed, as two indexes can offer different code under one name and version.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from loaderbench.errors import UserError
from loaderbench.folders import build_once, cache_root, digest, scratch_folder
from loaderbench.gate.sides import Package
from loaderbench.gate.sides.read_only import Protection
from loaderbench.process import die_with_parent

LONGEST_CAUSE = 300  # characters of an installer's error, which has to fit into a sentence


class CannotInstall(UserError):
    """An installer has failed. The message is its own last error."""


@dataclass(frozen=True)
class Indexes:
    """Where pip may look for a name."""

    options: tuple[str, ...] = ()  # lines of a requirements file
    defaults: bool = True  # PyPI, and what the user's configuration of pip names
    any_index: bool = True  # Without it, only folders of files and addresses of files are left.


@dataclass(frozen=True)
class Release:
    """One exact distribution: a file, a commit, or a folder of sources."""

    name: str
    version: str
    identity: str  # its hashes, or else its address
    line: str  # of a requirements file, which gives exactly this
    indexes: Indexes = Indexes()  # also for what building it needs
    is_direct: bool = False  # It was named by its address, so its version does not identify it.
    folder: Path | None = None  # of its sources, if it is one


def release_at(
    name: str,
    version: str,
    url: str,
    hashes: Mapping[str, str],
    subdirectory: str | None = None,
    **more: Any,
) -> Release:
    """Return the release in the file or commit at `url`. `more` sets its other fields."""
    name = canonicalize_name(name)
    url += f"#subdirectory={subdirectory}" if subdirectory else ""
    sha256 = hashes.get("sha256")
    identity = f"{sha256}{subdirectory or ''}" if sha256 else url
    line = f"{name} @ {url}" + (f" --hash=sha256:{sha256}" if sha256 else "")
    return Release(name, version, identity, line, **more)


def folder_release(name: str, folder: Path) -> Release:
    """Return a release that is a folder of sources. It is never installed."""
    return Release(canonicalize_name(name), "", str(folder), "", is_direct=True, folder=folder)


def path_of(url: str) -> Path:
    """Return the path that a file: URL names."""
    return Path(unquote(urlsplit(url).path))


@dataclass(frozen=True)
class Installer:
    """A runner of pip and the lock tools, which installs for the Python that runs the sides."""

    python: str
    environment: Mapping[str, str]
    protection: Protection  # A package's own build code runs too.
    folder: Path | None = None  # in which commands start
    constraints: tuple[str, ...] = ()  # that hold whenever it resolves

    def on_top_of(self, packages: Sequence[Package]) -> "Installer":
        """Return an installer to which these count as installed."""
        paths = [*(str(one.folder) for one in packages), self.environment.get("PYTHONPATH")]
        joined = os.pathsep.join(filter(None, paths))
        return replace(self, environment={**self.environment, "PYTHONPATH": joined})

    def report(self, arguments: Sequence[str], indexes: Indexes) -> list[dict[str, Any]]:
        """Return what `pip install` would install, in the format of pip's report."""
        with scratch_folder() as scratch:
            file = scratch / "report.json"
            options = "--dry-run", "--quiet", "--report", str(file)
            (constraints := scratch / "constraints.txt").write_text("\n".join(self.constraints))
            self.pip(["install", *options, "-c", str(constraints), *arguments], indexes, scratch)
            return json.loads(file.read_bytes())["install"]

    def resolve(self, arguments: Sequence[str], indexes: Indexes) -> dict[str, Release]:
        """Return the releases that these arguments need, less those that are installed."""
        releases = (_reported(entry, indexes) for entry in self.report(arguments, indexes))
        return {release.name: release for release in releases}

    def locate(self, addresses: Iterable[str], indexes: Indexes) -> dict[str, Release]:
        """Return the releases at these addresses, each written as a line of a requirements file.

        `resolve` leaves one out if its version is installed, though another commit is other code.
        """
        with scratch_folder() as scratch:
            (file := scratch / "addresses.txt").write_text("\n".join(addresses), "utf-8")
            return self.resolve(["--no-deps", "--ignore-installed", "-r", str(file)], indexes)

    def install(self, release: Release) -> Package:
        """Install a release, without its dependencies, into a folder of its own in the cache."""

        def build(folder: Path) -> None:
            with scratch_folder() as scratch:
                file = scratch / "requirements.txt"
                file.write_text("\n".join([*release.indexes.options, release.line]), "utf-8")
                options = "--quiet", "--no-deps", "--no-user", "--target", str(folder)
                self.pip(["install", *options, "-r", str(file)], release.indexes, folder)

        home = cache_root() / "releases" / digest(sys.version, sys.base_prefix)
        key = hashlib.sha256(release.identity.encode()).hexdigest()[:32]
        try:
            folder = build_once(home / f"{release.name}-{key}", build)
        except CannotInstall as error:
            raise CannotInstall(f"{release.name} {release.version}: {error}") from None
        return _package_in(folder, release.name)

    def pip(self, arguments: Sequence[str], indexes: Indexes, writes: Path | None = None) -> str:
        """Run pip with only these indexes, and return its output. It may write in `writes`."""
        options = ["--disable-pip-version-check", "--no-input"]
        if self.python != sys.executable:  # With this option, pip starts twice.
            options += ["--python", self.python]
        variables = {} if indexes.any_index else {"PIP_NO_INDEX": "1"}
        if not indexes.defaults:  # pip ignores an empty variable, so each gets an empty folder.
            nothing = build_once(cache_root() / "empty-index", lambda folder: None).as_uri()
            names = "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"
            variables |= dict.fromkeys(names, nothing)
        return self._run(["pip", *options, *arguments], variables, writes)

    def tool(self, packages: Sequence[str], arguments: Sequence[str]) -> str:
        """Run the first of these packages as a command. All are fetched if we lack one."""
        own = replace(self, python=sys.executable)
        modules = [name.partition("[")[0].replace("-", "_") for name in packages]

        def install(folder: Path) -> None:
            options = "--quiet", "--no-user", "--target", str(folder)
            own.pip(["install", *options, *packages], Indexes(), folder)

        variables = {"PYTHONPATH": "", "PDM_CHECK_UPDATE": "false"}
        if not all(map(find_spec, modules)):
            home = cache_root() / "tools" / digest(sys.version, sys.base_prefix)
            try:
                variables["PYTHONPATH"] = str(build_once(home / modules[0], install))
            except CannotInstall as error:
                raise CannotInstall(f"{modules[0]} is needed, and pip says: {error}") from None
        return self._run([modules[0], *arguments], variables)

    def _run(
        self, command: Sequence[str], variables: Mapping[str, str], writes: Path | None = None
    ) -> str:
        """Run a module as a command, with its caches in ours and the user's files read-only."""
        downloads = cache_root() / "downloads"
        downloads.mkdir(parents=True, exist_ok=True)
        with scratch_folder() as scratch:
            caches = "PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "PDM_CACHE_DIR"
            environment = {
                **{name: value for name, value in self.environment.items() if name != _SAFE_PATH},
                **{name: str(downloads / name.partition("_")[0].lower()) for name in caches},
                **dict.fromkeys(["TMPDIR", "XDG_STATE_HOME", "XDG_CACHE_HOME"], str(scratch)),
                **variables,
            }
            protection = self.protection.allowing(scratch, downloads, writes or scratch)

            def confine() -> None:
                die_with_parent()
                protection.enforce()

            done = subprocess.run(
                [sys.executable, "-c", _RUN_MODULE, *command],
                env=environment,
                cwd=self.folder or scratch,
                preexec_fn=confine,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            raise CannotInstall(_cause(done.stderr or done.stdout) or f"{command[0]} failed")
        return done.stdout


_SAFE_PATH = "PYTHONSAFEPATH"  # With it, a setup.py cannot import what lies beside it.
# As `python -m`, which would prefer a folder of the project that has the tool's name.
_RUN_MODULE = (
    "import runpy, sys; sys.path = [*filter(None, sys.path)]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def _reported(entry: Mapping[str, Any], indexes: Indexes) -> Release:
    """Turn an entry of pip's report into a release."""
    name, version = entry["metadata"]["name"], entry["metadata"]["version"]
    origin = entry["download_info"]
    url = origin["url"]
    if "dir_info" in origin:
        return folder_release(name, path_of(url))
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    hashes = origin.get("archive_info", {}).get("hashes", {})
    more = {"indexes": indexes, "is_direct": entry["is_direct"]}
    return release_at(name, version, url, hashes, origin.get("subdirectory"), **more)


def _package_in(folder: Path, name: str) -> Package:
    """Describe the package that pip has installed into this folder."""
    found = next(iter(metadata.distributions(name=name, path=[str(folder)])), None)
    if found is None:
        raise CannotInstall(f"pip installed nothing for {name}")
    code = (file for file in found.files or () if file.suffix in (".py", ".so"))
    modules = {file.parts[0].partition(".")[0] for file in code}
    importable = tuple(sorted(filter(str.isidentifier, modules)))
    return Package(name, found.version, folder, importable, tuple(found.requires or ()))


def _cause(said: str) -> str:
    """Return the tool's last error, or else its last words."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    errors = [line[len("error:") :] for line in lines if line.lower().startswith("error:")]
    return " ".join((errors or lines)[-1:]).strip().rstrip(".")[:LONGEST_CAUSE]
