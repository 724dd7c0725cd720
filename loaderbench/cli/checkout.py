"""Handing a command to the checkout of loaderbench that the user works in.

Its benchmarks import its harness, which in turn fits only its command. So all of its code runs
in place of the installed code, as it does under `asv run`.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from loaderbench.folders import PACKAGE, expanded

_PARTS = "benchmarks/__init__.py", "harness/workloads/__init__.py", "loaderbench/__main__.py"
# The current folder leaves the path, since a module in it could hide an installed one.
_START = """
import sys
sys.path[:] = sys.argv.pop(1), *filter(None, sys.path)
from loaderbench.cli import main
main()
"""


def other_checkout(arguments: Sequence[str]) -> Path | None:
    """Return the checkout that the command line means, or None if that is the running one."""
    for folder in _candidates(arguments):
        if all(os.path.isfile(folder / part) for part in _PARTS):
            return None if (folder / "loaderbench").resolve() == PACKAGE else folder.resolve()
    return None


def _candidates(arguments: Sequence[str]) -> Iterator[Path]:
    """Yield the folder of --suite, LOADERBENCH_HOME, the current one and its repository's top."""
    from loaderbench.gate.sides.users import top_of

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--suite", nargs="?")
    if suite := parser.parse_known_args(arguments)[0].suite:
        named = expanded(suite)
        yield named.parent if os.path.isfile(named) else named
    if home := os.environ.get("LOADERBENCH_HOME"):
        yield expanded(home)
    yield Path.cwd()
    if top := top_of(Path.cwd()):
        yield top


def hand_over(arguments: Sequence[str]) -> None:
    """Replace this process by the command of another checkout, if one is meant."""
    if folder := other_checkout(arguments):
        os.execv(sys.executable, [sys.executable, "-c", _START, str(folder), *arguments])
