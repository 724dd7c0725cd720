"""The one reader of memory: what a process holds, and how much room the machine has left."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderbench import cgroups, family, units


class ProcessMemory:
    """One reading of a process's memory, by default of this one's. Every field is in bytes.

    A field is read when it is asked for. Those marked dear make the kernel walk all the pages of
    the process, and the others are counters. Only `anonymous` works outside Linux. A process that
    has ended raises psutil.Error, OSError or KeyError.
    """

    def __init__(self, process: psutil.Process | None = None) -> None:
        self._process = process or psutil.Process()

    @property
    def anonymous(self) -> int:
        """Count what is resident, less mapped files and shared memory.

        A forked process counts the pages that it still shares with its parent.
        """
        resident = self._process.memory_info()
        return int(resident.rss - getattr(resident, "shared", 0))

    @property
    def shared(self) -> int:
        """Count the shared memory that is mapped and resident."""
        return self._status["RssShmem"]

    @property
    def below_peak(self) -> int:
        """Count by how much the resident memory lies below the highest that it has been."""
        return self._status["VmHWM"] - self._status["VmRSS"]

    @property
    def pss(self) -> int:
        """Count what is resident, with each page divided among those that share it. Dear."""
        return int(self._process.memory_full_info().pss)

    @property
    def pss_without_files(self) -> int:
        """Count `pss` without mapped files, whose share moves as other programs come and go. Dear.

        Before Linux 5.3 it is all of `pss`.
        """
        return self._rollup["Pss"] - self._rollup.get("Pss_File", 0)

    @property
    def private_dirty(self) -> int:
        """Count the written pages that no other process has mapped. Dear."""
        return self._rollup["Private_Dirty"]

    @property
    def private_anonymous(self) -> int:
        """Count `private_dirty` without files and shared memory. Dear.

        This is what a forked worker has allocated, or copied from its parent by writing to it.
        """
        if "Pss_Dirty" in self._rollup:  # since Linux 6.0
            return self.private_dirty - (self._rollup["Pss_Dirty"] - self._rollup["Pss_Anon"])
        return self.private_dirty - self._rollup.get("Pss_Shmem", 0)

    def mapped_from(self, folders: tuple[str, ...]) -> int:
        """Count the resident pages of the mapped files that lie in these folders. Dear."""
        return sum(one.rss for one in self._process.memory_maps() if one.path.startswith(folders))

    @cached_property
    def _status(self) -> dict[str, int]:
        return self._sizes_in("status")

    @cached_property
    def _rollup(self) -> dict[str, int]:
        return self._sizes_in("smaps_rollup")

    def _sizes_in(self, file: str) -> dict[str, int]:
        """Read the lines such as "VmRSS: 12 kB" from one of the process's files in /proc."""
        lines = Path(f"/proc/{self._process.pid}/{file}").read_bytes().splitlines()
        rows = (line.split() for line in lines if line.endswith(b" kB"))
        return {row[0].decode().rstrip(":"): 1024 * int(row[1]) for row in rows}


def tree_pss(pid: int | None = None) -> int:
    """Return the bytes of PSS of a process and its descendants. Stored series hold this figure."""
    return family.tree_sum(lambda process: ProcessMemory(process).pss, pid)


def tree_pss_without_files(pid: int | None = None) -> int:
    """Return `tree_pss` less mapped files. Other programs do not move its differences."""
    if not psutil.LINUX:
        return 0
    return family.tree_sum(lambda process: ProcessMemory(process).pss_without_files, pid)


def total_memory() -> int:
    """Return the bytes that the machine has, or that our cgroups allow if those are fewer."""
    return min([psutil.virtual_memory().total, *(one.total for one in cgroups.memory_limits())])


def available_memory() -> int:
    """Return the bytes that can still be allocated, on the machine and within our cgroups."""
    return min([psutil.virtual_memory().available, *(one.left for one in cgroups.memory_limits())])


def available_shm() -> int:
    """Return the bytes that still fit in /dev/shm, whose pages count as memory too."""
    try:
        return min(shutil.disk_usage("/dev/shm").free, available_memory())
    except OSError:
        return 0


class Need(NamedTuple):
    """The bytes that a loader is expected to take."""

    memory: int  # beside the shared memory
    shm: int

    def outside_shm(self) -> "Need":
        """Return the need of harness.DataLoader, whose shared memory is not in /dev/shm."""
        return Need(self.memory + self.shm, 0)

    def shortfall(self, limit: float | None = None) -> str | None:
        """Say what does not fit, with the numbers, or return None if all fits.

        `limit` is the user's own, in bytes, for memory and shared memory together.
        """
        total = self.memory + self.shm
        if limit is not None and total > limit:
            return f"about {units.size(total)} of memory, and the limit is {units.size(limit)}"
        if total > (free := available_memory()):
            return f"about {units.size(total)} of memory, and {units.size(free)} are free"
        if psutil.LINUX and self.shm > (free := available_shm()):
            return f"about {units.size(self.shm)} of /dev/shm, and {units.size(free)} are free"
        return None
