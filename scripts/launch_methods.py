"""How much quicker the interpolator benchmarks run as configured than under asv's default.

    python -m scripts.launch_methods

It measures the HEAD of the chosen library, stores nothing, and exits with 1 below the target.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from loaderbench import clock
from loaderbench.history.workspace import Workspace
from loaderbench.project.library import chosen

TARGET = 7  # times quicker. The default imports torch for each case, and ours once a commit


def main() -> int:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workspace = Workspace(folder, chosen(), folder / "results", folder / "html")

        def seconds(*options: str) -> float:
            start = clock.now()
            with (folder / "log").open("w") as log:
                if workspace.asv("run", r"--bench=^interpolators\.", *options, log=log):
                    sys.exit(f"asv failed:\n{(folder / 'log').read_text()}")
            return clock.now() - start

        seconds("--quick")  # makes the environment and the data
        before, spawn, after = seconds(), seconds("--launch-method=spawn"), seconds()
    forkserver = (before + after) / 2
    print(f"Library: {chosen().description}")
    print(f"forkserver {before:.0f} s and {after:.0f} s, spawn {spawn:.0f} s")
    print(f"{spawn / forkserver:.1f} times quicker (target: {TARGET})")
    return int(spawn / forkserver < TARGET)


if __name__ == "__main__":
    sys.exit(main())
