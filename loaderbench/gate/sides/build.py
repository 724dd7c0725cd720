"""Building a revision that does not run as it stands: it has compiled code, or a generated file.

The wheel is built once for each content, and its files are laid over the side's sources. So the
observer still sees the files under their names in git.
"""

import hashlib
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from loaderbench.folders import build_once, cache_root, digest
from loaderbench.gate.sides import Side, export, indexes
from loaderbench.git import git, place_in
from loaderbench.process import clean_environment, die_with_parent, installed_packages

COMPILED_SOURCES = {
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".cu", ".rs"),
    *(".pyx", ".pxd", ".pxi", ".f", ".f90"),
}
_FIRST_ZIP_DATE = "315532800"  # 1980, in seconds since 1970. A fixed date gives the same bytes
_BUILD_FILES = "pyproject.toml", "setup.py"
_COMPILERS = re.compile(
    rb"Extension\(|ext[_-]modules|cythonize|mypyc|mesonpy|scikit.build|maturin|setuptools.rust"
    rb"|cffi_modules"
)
# With these, the usual tools take a version from us. An export has no .git to ask.
_VERSIONS = (
    "SETUPTOOLS_SCM_PRETEND_VERSION",
    "PDM_BUILD_SCM_VERSION",
    "POETRY_DYNAMIC_VERSIONING_BYPASS",
)
_TAKES_TAGS = re.compile(
    rb"setuptools.scm|use_scm_version|hatch.vcs|poetry.dynamic.versioning|source\s*=\s*.scm"
)
_ARCHIVED_TAGS = b"$Format:%d$"  # which versioneer has `git archive` replace
NO_TAG = (
    "The project takes its version from git's tags, and this clone has none before a revision, so "
    "that has a wrong version. Get them with: git fetch --tags, and in a shallow clone --unshallow."
)


class Failed(Exception):
    """A build has failed. The message is the end of what it said."""


def is_possible(project: Path) -> bool:
    """Tell whether the folder holds a project that can be built."""
    return any((project / name).is_file() for name in _BUILD_FILES)


def compiles(project: Path, packages: Mapping[str, Path]) -> bool:
    """Tell whether the project has compiled code. `packages` gives the folder that holds each."""
    files = (project / name for name in _BUILD_FILES)
    if any(_COMPILERS.search(file.read_bytes()) for file in files if file.is_file()):
        return True
    sources = (file for name, folder in packages.items() for file in (folder / name).rglob("*"))
    return any(file.suffix in COMPILED_SOURCES and "tests" not in file.parts for file in sources)


def takes_its_version_from_tags(project: Path) -> bool:
    """Tell whether the project's build asks git for the version."""
    files = (project / name for name in (*_BUILD_FILES, "setup.cfg"))
    return any(_TAKES_TAGS.search(file.read_bytes()) for file in files if file.is_file())


def give_versioneer(tag: str, packages: Mapping[str, Path]) -> bool:
    """Write a tag where versioneer looks in an export, and tell whether there is such a place."""
    files = (folder / name / "_version.py" for name, folder in packages.items())
    own = (file for file in files if file.is_file() and file.resolve() == file)
    marked = [file for file in own if _ARCHIVED_TAGS in file.read_bytes()]
    for file in marked if re.fullmatch(r"[\w./+-]+", tag) else ():
        file.write_bytes(file.read_bytes().replace(_ARCHIVED_TAGS, f" (tag: {tag})".encode()))
    return bool(marked)


def wheel(
    clone: Path, revision: str | None, subfolder: Path, benchmarks: Path | None, side: Side
) -> Path:
    """Build a revision's wheel, and return its file.

    It comes from the cache if the same files, apart from `benchmarks`, were built with the same
    packages before.
    """
    home = cache_root() / "builds" / digest(clone)
    home.mkdir(parents=True, exist_ok=True)
    # Always in one place, since its path gets into the binaries. Those that the change leaves
    # alone then have the same bytes on both sides.
    work, version = home.resolve() / "work", version_of(clone, revision)
    with FileLock(home / "lock"):
        shutil.rmtree(work, ignore_errors=True)
        try:
            export.tracked(clone, revision, work / "source")
            key = _key(work / "source", benchmarks, [version, subfolder, side.built_with])

            def run(folder: Path) -> None:
                _build(work / "source" / subfolder, work, version, side)
                for file in (work / "wheel").glob("*.whl"):
                    shutil.move(file, folder)

            return next(build_once(home / key, run).glob("*.whl"))
        finally:
            shutil.rmtree(work, ignore_errors=True)


class Unpacked(NamedTuple):
    """What a wheel has brought to a side."""

    names: set[str]  # that can be imported
    version_files: list[Path]  # the modules that the build has made to hold the version


def unpack(wheel: Path, packages: Mapping[str, Path], default: Path) -> Unpacked:
    """Put each file of a wheel beside its package's sources.

    `packages` gives the folder that holds each package. Other files go into `default`.
    """
    names, version_files = set(), []
    quoted_version = re.compile(b"[\"']%s[\"']" % re.escape(wheel.name.split("-")[1].encode()))
    with zipfile.ZipFile(wheel) as archive:
        for entry in archive.infolist():
            path = Path(entry.filename)
            name = path.parts[0].partition(".")[0]
            if entry.is_dir() or path.parts[0].endswith(".data"):
                continue
            if name.isidentifier():
                names.add(name)
            folder = packages.get(name, default)
            if (folder / path).is_symlink():
                (folder / path).unlink()
            target, content = place_in(folder, path), archive.read(entry)
            if path.suffix == ".py" and not target.exists() and quoted_version.search(content):
                version_files.append(target)
            target.unlink(missing_ok=True)
            target.write_bytes(content)
            mode = entry.external_attr >> 16
            target.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
    return Unpacked(names, version_files)


def pretending(version: str) -> dict[str, str]:
    """Return the variables that give a build backend this version."""
    return dict.fromkeys(_VERSIONS, version)


def latest_tag(clone: Path, revision: str | None) -> str:
    """Return the latest tag before a revision that has a version in it, or the empty string."""
    options = "--tags", "--abbrev=0", "--match=*[0-9].[0-9]*"
    return git(clone, "describe", *options, revision or "HEAD", check=False)


def version_of(clone: Path, revision: str | None) -> str:
    """Return the version in a revision's latest tag, or 0.0.0.

    With the commit's hash in the version, every change would reach every case.
    """
    number = re.search(r"\d+(\.\d+)+((a|b|rc)\d+)?(\.post\d+)?", latest_tag(clone, revision))
    return number[0] if number else "0.0.0"


def _key(source: Path, benchmarks: Path | None, settings: list[object]) -> str:
    """Return a digest of all that can change a build: sources, packages, compilers and settings."""
    installed = installed_packages()
    flags = [os.getenv(name) for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")]
    total = hashlib.sha256(repr([sys.version, sys.prefix, installed, flags, settings]).encode())
    for file in sorted(source.rglob("*")):
        name = file.relative_to(source)
        if file.is_file() and not (benchmarks and name.is_relative_to(benchmarks)):
            total.update(os.fsencode(name) + hashlib.sha256(file.read_bytes()).digest())
    return total.hexdigest()[:16]


def _build(project: Path, work: Path, version: str, side: Side) -> None:
    """Build a wheel into `work`, or raise Failed.

    It tries with the user's packages first, and then with those that the project names.
    """
    (work / "tmp").mkdir()
    variables = {name: value for name, value in side.built_with.items() if value is not None}
    environment = clean_environment() | pretending(version) | variables
    environment |= {"TMPDIR": str(work / "tmp"), "SOURCE_DATE_EPOCH": _FIRST_ZIP_DATE}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH', '')}"
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", str(work / "wheel")]

    def confine() -> None:
        die_with_parent()
        side.protection.allowing(work).enforce()

    # An isolated build has pip look up the names of what it needs, which may be private ones.
    private = None if os.getenv("PIP_INDEX_URL") else indexes.private_in(side)
    attempts = [["--no-isolation"]] if private else [["--no-isolation"], []]
    for options in attempts:
        with subprocess.Popen(
            [*command, *options, str(project)],
            cwd=work,
            env=environment,
            preexec_fn=confine,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            try:
                said = process.communicate()[0].decode(errors="replace")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its compilers, if we are interrupted
        if process.returncode == 0:
            return
    lines = [line.strip() for line in said.replace(f"{project}/", "").splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    cause = " | ".join((errors or lines)[-3:])
    if private:
        cause += (
            f". PyPI was not asked for what the build needs, as {private} may name another source. "
            "Install that, or set PIP_INDEX_URL to the index that has it"
        )
    raise Failed(f"it cannot be built: {cause}")
