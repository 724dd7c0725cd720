"""asv's configuration, and running asv from our commands in a folder of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from asv import util

from loaderbench.errors import UserError
from loaderbench.folders import (
    SUITE,
    cache_root,
    home,
    importable,
    scratch_folder,
    write_atomically,
)
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.suites.configuration import Configuration
from loaderbench.process import die_with_parent
from loaderbench.project import Project

_FULL = re.compile(r"No space left on device|Disk quota exceeded|File too large")


@cache
def asv_settings() -> dict[str, Any]:
    """Return the bundled suite's asv.conf.json, on which any project's settings are based."""
    return Configuration.read(SUITE / "asv.conf.json").settings


@contextmanager
def as_asv_errors() -> Iterator[None]:
    """Turn our errors into asv's, which is the only kind that it prints without a traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        raise util.UserError(str(error)) from None


def _before_asv(parent: int, protection: Protection) -> None:
    """Prepare the child that is about to become asv: protect files, and tie it to `parent`."""
    protection.enforce()
    die_with_parent()  # or after a kill, asv would hold its lock and go on
    if os.getppid() != parent:  # it was killed just before that
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a script's background job starts with it ignored


@dataclass(frozen=True)
class Workspace:
    """A folder in which asv runs a project, with a configuration that we write for it."""

    folder: Path
    project: Project
    results: Path
    html: Path
    variables: Mapping[str, str] = field(default_factory=dict)  # one combination of the matrix's

    @property
    def log(self) -> Path:
        return self.folder / "asv.log"

    def measure(self, commit: str, *options: str) -> None:
        """Have asv run one commit, and add what it says to the log."""
        with self.log.open("a+", errors="replace") as log:
            start = log.tell()
            code = self.asv("run", f"{commit}^!", *options, log=log)
            log.seek(start)
            said = log.read()
        if full := _FULL.search(said):  # not the commit's fault, so its failures are no result
            raise UserError(f"{full[0]}, while measuring {commit[:8]}. Make room, and run again.")
        if code not in (0, 2):  # 2: some benchmarks failed
            last = " ".join(said.strip().splitlines()[-1:])
            raise UserError(f"asv could not measure {commit[:8]} ({last}). See {self.log}")

    def asv(self, *args: str, log: IO[str] | None = None) -> int:
        """Run an asv command on this workspace, with its output in `log` or on the terminal."""
        settings = (
            asv_settings()
            | self.project.prepare_asv(self.folder)
            | {
                "matrix": {"env_nobuild": {name: [one] for name, one in self.variables.items()}},
                "benchmark_dir": str(self.project.benchmark_dir),
                "results_dir": str(self.results.absolute()),
                "html_dir": str(self.html.absolute()),
            }
        )
        config = self.folder.absolute() / "asv.conf.json"
        write_atomically(config, json.dumps(settings, indent=2) + "\n")
        added = {
            "PYTHONPATH": str(importable()),
            "LOADERBENCH_HOME": str(home()),
            "LOADERBENCH_CACHE": str(cache_root()),
        }
        protection = self.project.protection.allowing(self.folder, cache_root())
        with (
            scratch_folder("lb-") as scratch,
            subprocess.Popen(
                [sys.executable, "-m", "asv", *args, "--config", str(config)],
                cwd=self.folder,
                env=os.environ | added | {"TMPDIR": str(scratch)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=partial(_before_asv, os.getpid(), protection.allowing(scratch)),
            ) as asv,
        ):
            try:
                return asv.wait()
            finally:
                asv.send_signal(signal.SIGINT)  # if we are interrupted: asv then ends its children
