"""Running asv from our own commands, with a configuration of its own in a folder of its own."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.folders import SUITE, home, write_atomically
from harness.history import packages
from harness.history.choice import Choice
from harness.history.settings import asv_settings
from harness.workloads.process import die_with_parent


def _end_with_us() -> None:
    die_with_parent()  # or after a kill, asv would hold its lock and go on
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a script's background job starts with it ignored


@dataclass(frozen=True)
class Workspace:
    folder: Path
    choice: Choice
    results: Path
    html: Path

    def configure(self) -> Path:
        """Write asv.conf.json: the suite's settings, with this workspace's folders."""
        settings = asv_settings() | {
            "benchmark_dir": str(SUITE / "benchmarks"),
            "results_dir": str(self.results.absolute()),
            "html_dir": str(self.html.absolute()),
        }
        self.choice.save(self.folder)
        write_atomically(self.folder / "asv.conf.json", json.dumps(settings, indent=2) + "\n")
        return (self.folder / "asv.conf.json").absolute()

    def asv(self, *args: str, log: IO[str] | None = None) -> int:
        """Run an asv command, with its output in `log` or else on the terminal."""
        command = [sys.executable, "-m", "asv", *args, "--config", str(self.configure())]
        added = {"PYTHONPATH": str(packages.suite_path()), "LOADERBENCH_HOME": str(home())}
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env=os.environ | added | {"LOADERBENCH_CACHE": str(packages.cache_root())},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=_end_with_us,
        ) as asv:
            try:
                return asv.wait()
            finally:
                asv.send_signal(signal.SIGINT)  # if we are interrupted: asv then ends its children
