"""A library's pinned packages, installed once into the cache for every commit and command."""

import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from harness.errors import UserError
from harness.folders import HARNESS, SUITE, build_once, cache_root, digest
from loaderbench.project import Project


def installed(pins: Mapping[str, str]) -> Path:
    """A virtualenv of this Python that holds the pins."""
    wanted = [f"{name}=={version}" if version else name for name, version in sorted(pins.items())]

    def install(folder: Path) -> None:
        import_module("virtualenv")  # so that the missing extra is named
        print(f"Installing, once, for some minutes: {' '.join(wanted)}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "virtualenv", "--quiet", str(folder)],
            [str(folder / "bin/python"), "-I", "-m", "pip", "install", "--quiet", *wanted],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                cause = "\n".join(done.stderr.strip().splitlines()[-6:])
                raise UserError(
                    f"the packages could not be installed:\n{cause}\nCheck the network, the free "
                    f"space in {cache_root()}, and any name given to `loaderbench use --with`."
                )

    key = digest(wanted, sys.version, sys.base_prefix)
    return build_once(cache_root() / "packages" / key, install)


def suite_path() -> Path:
    """A folder from which the suite can be imported, and nothing else that is installed here."""
    packages = HARNESS, HARNESS.with_name("loaderbench"), SUITE / "benchmarks", SUITE / "reference"

    def link(folder: Path) -> None:
        for package in packages:
            (folder / package.name).symlink_to(package)

    return build_once(cache_root() / "links" / digest(packages), link)


def clean_environment() -> dict[str, str]:
    """This process's environment, without what would change which code runs."""
    # With a prefix, bytecode outlives the checkout and one commit silently runs another's code.
    dropped = ("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"LOADERBENCH_CACHE": str(cache_root())}


def interpreter(project: Project) -> tuple[str, dict[str, str]]:
    """The Python and the environment in which to measure without asv.

    The process puts a checkout at the end of `sys.path` itself.
    """
    python = str(installed(project.pins) / "bin/python")
    added = {"PYTHONPATH": str(suite_path()), "LOADERBENCH_PACKAGE": project.package}
    return python, clean_environment() | added | {"PYTHONSAFEPATH": "1"}
