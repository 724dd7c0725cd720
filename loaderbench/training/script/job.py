"""The folder in which the processes of one job, on one machine, leave their results.

PID.root marks a process of `run` itself, and PID.trains one that has begun to train. PID.json is
its latest result, and PID.done says that no later one will come.
"""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from loaderbench import clock

PATIENCE = 10  # seconds for another process to do its part. A hung one must not hold up the report
_POLL = 0.02  # seconds between two checks of a condition: too short for a person to notice
_LONGEST_HOST = 40  # characters of the host's name, so that the folder's name stays legal


def siblings() -> int:
    """Count the processes of `run` that a launcher such as torchrun started on this machine."""
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE":
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return 1


@dataclass(frozen=True)
class TrainingJob:
    """The temporary folder through which the processes of one job tell each other their state."""

    folder: Path

    @classmethod
    def open(cls, launcher: int) -> "TrainingJob":
        """Make or join the folder of the processes below the process id `launcher`.

        Folders that killed jobs have left behind are removed.
        """
        host = re.sub(r"\W", "_", platform.node())[:_LONGEST_HOST]
        temporary, prefix = Path(tempfile.gettempdir()), f"loaderbench-run-{os.getuid()}-{host}-"
        for old in temporary.glob(f"{prefix}*"):
            with suppress(ValueError):
                if not psutil.pid_exists(int(old.name.removeprefix(prefix).partition("-")[0])):
                    shutil.rmtree(old, ignore_errors=True)
        if launcher == os.getpid():
            return cls(Path(tempfile.mkdtemp(prefix=f"{prefix}{launcher}-")))
        attempt = re.sub(r"\W", "_", os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
        folder = temporary / f"{prefix}{launcher}-{attempt}"
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} is another user's")
        return cls(folder)

    def mark(self, kind: str) -> None:
        """Mark this process as "root", "trains" or "done", for the others to see."""
        with suppress(FileNotFoundError):  # the job has reported, and this process outlives it
            (self.folder / f"{os.getpid()}.{kind}").touch()

    def marked(self, kind: str) -> set[int]:
        """Return the ids of all processes that have this mark."""
        return {int(file.stem) for file in self.folder.glob(f"[0-9]*.{kind}")}

    def running(self, kind: str) -> set[int]:
        """Return the other processes with this mark that have neither finished nor died."""
        return set(filter(_is_alive, self.marked(kind) - self.marked("done") - {os.getpid()}))

    def claim(self, name: str) -> bool:
        """Claim a task for this process, and say whether it was the first to do so."""
        try:
            (self.folder / f"claimed-{name}").touch(exist_ok=False)
        except FileExistsError:
            return False
        except FileNotFoundError:  # the job has reported and removed its folder
            return name != "report"
        return True

    def is_claimed(self, name: str) -> bool:
        return (self.folder / f"claimed-{name}").exists()

    @property
    def own_result(self) -> Path:
        return self.folder / f"{os.getpid()}.json"

    def results(self) -> list[Path]:
        """List the result files that the job's processes have written so far."""
        return sorted(self.folder.glob("[0-9]*.json"))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    """Return once `condition` holds, or after `seconds` if it never does."""
    deadline = clock.monotonic() + seconds
    while not condition() and clock.monotonic() < deadline:
        clock.sleep(_POLL)


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return psutil.pid_exists(pid)
