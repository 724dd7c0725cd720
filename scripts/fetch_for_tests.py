"""Fetch all that `make test` needs beside its environment, so that the tests need no network.

    python -m scripts.fetch_for_tests

What is in loaderbench's cache already is not fetched again.
"""

import subprocess
import sys
from pathlib import Path

import tomllib

from loaderbench.folders import SUITE, build_once, cache_root, digest
from loaderbench.project import packages
from loaderbench.project.library import ChosenLibrary
from loaderbench.site import offline


def base_wheels() -> Path:
    """Return a folder with a wheel of each package that a plain `pip install .` needs."""
    needed = tomllib.loads((SUITE / "pyproject.toml").read_text())["project"]["dependencies"]

    def download(folder: Path) -> None:
        pip = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"
        subprocess.run([*pip, "wheel", "--wheel-dir", str(folder), *needed], check=True)

    return build_once(cache_root() / "wheels" / digest(needed, sys.version), download)


def main() -> None:
    packages.installed(ChosenLibrary().pins)
    offline.downloaded()
    base_wheels()


if __name__ == "__main__":
    main()
