"""Having the kernel refuse all writes of a process and its children, except in some folders.

Linux has two means that need no privileges, and each is used where it works. Read-only mounts
also stop chmod and touch, and protect what is in /dev/shm. Landlock works where user namespaces
are turned off, as in most containers.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import psutil

Mechanism = Literal["mounts", "landlock"]

SHARED_MEMORY = Path("/dev/shm")  # in which workers must be able to create files
_KERNELS_OWN = Path("/dev"), Path("/proc")

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC = 0x1, 0x20, 0x1000, 0x4000
_MS_PRIVATE, _MS_SLAVE = 0x40000, 0x80000
_KEPT_OPTIONS = {"nosuid": 0x2, "nodev": 0x4, "noexec": 0x8}  # a remount may not drop them

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on every architecture
_PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# With removing, creating and moving. Before Linux 6.2, Landlock cannot stop truncation, and
# rejects this set.
_ALL_WRITES = _WRITE_FILE | sum(1 << bit for bit in range(4, 14)) | _TRUNCATE


@dataclass(frozen=True)
class Protection:
    """A plan to make all read-only but some folders. With no mechanism, it does nothing."""

    mechanisms: tuple[Mechanism, ...] = ()
    writable: tuple[Path, ...] = ()  # folders, whose paths hold no links

    def allowing(self, *folders: Path) -> "Protection":
        """Return the same protection, with these folders writable too."""
        return Protection(self.mechanisms, (*self.writable, *(one.resolve() for one in folders)))

    def enforce(self) -> None:
        """Restrict this process and its children, for good.

        The process must have one thread, as it has right after a fork.
        """
        if "mounts" in self.mechanisms:
            # A file system that is mounted later, as by autofs, would be writable but for Landlock.
            _mount_read_only(self.writable, follow_new_mounts="landlock" in self.mechanisms)
        if "landlock" in self.mechanisms:
            _restrict_with_landlock(self.writable)


def available() -> tuple[Mechanism, ...]:
    """Return the mechanisms that work on this machine."""
    return tuple(mechanism for mechanism in get_args(Mechanism) if _works(mechanism))


def mount_read_only(paths: Iterable[Path]) -> bool:
    """Make only these files and folders read-only, for this process and its children, for good.

    It returns False where that cannot be done.
    """
    if not (psutil.LINUX and _works("mounts")):
        return False
    try:
        _enter_mount_namespace()
        _mount(None, Path("/"), _MS_REC | _MS_SLAVE)
        for path in paths:
            _mount(path, path, _MS_BIND | _MS_REC)
            kept = os.statvfs(path).f_flag & sum(_KEPT_OPTIONS.values())
            _mount(None, path, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)
        os.chdir(os.getcwd())  # it may lie under one of the new mounts
    except OSError:
        return False
    return True


def can_lock(paths: Iterable[Path]) -> bool:
    """Tell whether `lock` would protect these paths."""
    in_shared_memory = any(path.is_relative_to(SHARED_MEMORY) for path in paths)
    return psutil.LINUX and not in_shared_memory and _works("landlock")


def lock(paths: Collection[Path]) -> None:
    """Make these paths read-only as `mount_read_only` does, but with Landlock.

    Landlock can only name what may be written. That is all which now lies beside the paths or
    beside a folder above them. So nothing new can be made directly in those folders.
    """
    paths = {path for path in paths if set(path.parents).isdisjoint(paths)}
    above = {folder for path in paths for folder in path.parents}
    beside: list[Path] = []
    for folder in above:
        with suppress(PermissionError):
            beside += [entry for entry in folder.iterdir() if not entry.is_symlink()]
    _restrict_with_landlock(
        [entry for entry in beside if entry not in above and entry not in paths]
    )


def _works(mechanism: Mechanism) -> bool:
    """Tell whether a mechanism works here. It is tried in a child, since it cannot be undone."""
    child = os.fork()
    if child == 0:
        try:
            Protection((mechanism,)).enforce()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _mount_read_only(writable: Sequence[Path], follow_new_mounts: bool) -> None:
    """Remount all but the writable folders read-only, in a mount namespace of our own."""
    _enter_mount_namespace()
    _mount(None, Path("/"), _MS_REC | (_MS_SLAVE if follow_new_mounts else _MS_PRIVATE))
    # Only a mount point can be read-only, or writable, apart from what is around it.
    data = {path for path in SHARED_MEMORY.glob("*") if not path.is_symlink()}
    for path in data:
        with suppress(FileNotFoundError):  # other programs' files come and go
            _mount(path, path, _MS_BIND | _MS_REC)
    for folder in writable:
        _mount(folder, folder, _MS_BIND | _MS_REC)

    # Of several mounts at one place, the last is the one that is seen.
    mounts = {Path(one.mountpoint): one.opts for one in psutil.disk_partitions(all=True)}
    for place, options in mounts.items():
        if _is_within(place, writable):
            continue
        if _is_within(place, _KERNELS_OWN) and not _is_within(place, data):
            continue
        kept = sum(_KEPT_OPTIONS.get(option, 0) for option in options.split(","))
        try:
            _mount(None, place, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)
        except OSError:
            if os.path.ismount(place):  # otherwise it is hidden, gone or out of our reach
                raise
    os.chdir(os.getcwd())  # it may lie under one of the new mounts


def _is_within(path: Path, folders: Collection[Path]) -> bool:
    """Tell whether a path lies in one of these. Give many as a set: /dev/shm may hold thousands."""
    return any(above in folders for above in (path, *path.parents))


def _enter_mount_namespace() -> None:
    """Give this process mounts of its own, through a user namespace unless it is root."""
    with suppress(PermissionError):
        _call("unshare", _CLONE_NEWNS)  # root needs no user namespace, and would lose rights in one
        return
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _mount(source: Path | None, target: Path, flags: int) -> None:
    _call("mount", bytes(source) if source else None, bytes(target), None, flags, None)


def _restrict_with_landlock(writable: Sequence[Path]) -> None:
    """Allow writes only to these paths, to /dev/shm, and to the files in /dev and /proc."""
    handled = struct.pack("=Q", _ALL_WRITES)
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    rights = dict.fromkeys(_KERNELS_OWN, _WRITE_FILE | _TRUNCATE)
    rights |= dict.fromkeys([SHARED_MEMORY, *writable], _ALL_WRITES)
    for path, allowed in rights.items():
        with suppress(FileNotFoundError, PermissionError):  # what we cannot reach needs no rule
            opened = os.open(path, os.O_PATH)
            is_folder = stat.S_ISDIR(os.fstat(opened).st_mode)
            rule = struct.pack("=Qi", allowed if is_folder else _WRITE_FILE | _TRUNCATE, opened)
            _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(opened)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(name: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = function(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
