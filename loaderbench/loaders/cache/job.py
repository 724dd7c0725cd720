"""The processes of a job find their one file through /proc, since it has no name on the disk."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from loaderbench import family

if sys.platform == "linux":  # the reports import this module on any system
    import fcntl

# torchrun, accelerate and Lightning set the first of these for a rank. srun and mpirun set theirs.
_RANK_VARIABLES = {"LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"}


def shared_file(prepare: Callable[[int], None]) -> int:
    """Return a descriptor of the job's file. The first process makes it, and calls `prepare`.

    The kernel frees the file when the last process that has it open ends, however that ends.
    """
    root = _root_of_the_job()
    prefix = f"loaderbench-cache-{root}-"
    turn = os.open(f"/proc/{root}", os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)  # ranks start together, and only one may make the file
        if (descriptor := _open_in_a_relative(root, prefix)) is not None:
            return descriptor
        descriptor, name = tempfile.mkstemp(prefix=prefix)
        os.unlink(name)
        try:
            prepare(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor
    finally:
        fcntl.flock(turn, fcntl.LOCK_UN)
        os.close(turn)


def _root_of_the_job() -> int:
    """Return the id of the nearest process, from this one up, that is no worker and no rank."""
    parent = multiprocessing.parent_process()
    process = psutil.Process()
    with suppress(psutil.Error):  # a launcher may be another user's
        process = psutil.Process(parent.pid) if parent else process
        while _is_a_part_of_a_job(process) and (above := process.parent()):
            process = above
    return process.pid


def _is_a_part_of_a_job(process: psutil.Process) -> bool:
    """Say whether a process was started as a rank, or by multiprocessing."""
    is_spawned = any(word.startswith("from multiprocessing.") for word in process.cmdline())
    return is_spawned or not _RANK_VARIABLES.isdisjoint(process.environ())


def _open_in_a_relative(root: int, prefix: str) -> int | None:
    """Open the file that `root` or a descendant holds under this prefix. Return None if none."""
    for process in family.members(root):
        with suppress(OSError):  # it has ended, or is another user's
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if link.readlink().name.startswith(prefix) and _is_ours(link):
                        return os.open(link, os.O_RDWR)
    return None


def _is_ours(file: Path) -> bool:
    """Say whether this user owns a file. Its pickles are run, so no other's may be taken."""
    return file.stat().st_uid == os.geteuid()
