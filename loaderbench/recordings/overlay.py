"""Letting the library add files to a recording at its real path, and keeping them elsewhere.

experanto saves `combined_meta.json` in a screen's folder, and a lab's filter may save a cache. The
kernel refuses such writes. So that they succeed, Python's file functions take each path that a
recording lacks to a temporary folder. A mount could do that too, but containers forbid mounts.
"""

import builtins
import io
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

# The functions that are redirected, each with the names of its leading arguments that are paths.
_FUNCTIONS = {
    (builtins, "open"): ["file"],
    (io, "open"): ["file"],
    **{(os, name): ["src", "dst"] for name in ("rename", "replace")},
    **{(os, name): ["path"] for name in ("open", "stat", "lstat", "access", "unlink", "remove")},
    **{(os, name): ["path"] for name in ("mkdir", "rmdir", "listdir", "scandir")},
}
_OPEN_FOLDERS = "dir_fd", "src_dir_fd", "dst_dir_fd"
_exists, _mkdir = os.access, os.mkdir  # as they are without an overlay
_undo = ExitStack()
_current: "_Overlay | None" = None


class _Overlay:
    """Maps each path that would be new in a recording to a twin below `folder`."""

    def __init__(self, recordings: Iterable[Path], folder: Path) -> None:
        self._recordings = tuple(os.path.join(one.resolve(), "") for one in recordings)
        self.folder = str(folder)

    def place_of(self, path: Any) -> Any:
        """Return the path to use: its twin if it would be new in a recording, or else itself.

        The twin's parent folders are made as far as the recording has them.
        """
        if not isinstance(path, str | bytes | os.PathLike) or _lexists(path):
            return path
        parent, missing = str(Path(os.fsdecode(path)).absolute()), list[str]()
        while not _lexists(parent):
            parent, name = os.path.split(parent)
            missing.insert(0, name)
        parent = os.path.join(os.path.realpath(parent), "")
        if not parent.startswith(self._recordings):
            return path
        twin = self.folder
        for name in filter(None, parent.split(os.sep)):
            twin = os.path.join(twin, name)
            with suppress(FileExistsError):
                _mkdir(twin)
        return os.path.join(twin, *missing)


def _lexists(path: Any) -> bool:
    """Say whether a path exists, if only as a broken link, without asking the overlay."""
    return _exists(path, os.F_OK, follow_symlinks=False)


def install(recordings: Iterable[Path], folder: Path) -> None:
    """Send what this process and its forks add to the `recordings` into `folder` instead."""
    global _current
    remove()
    _current = _Overlay(recordings, folder)
    # Python 3.10's pathlib keeps its own references to the functions.
    accessor = vars(pathlib).get("_normal_accessor")
    for (module, name), arguments in _FUNCTIONS.items():
        usual = getattr(module, name)
        redirected = _redirected(usual, arguments)
        for owner in module, accessor:
            if getattr(owner, name, None) is usual:
                setattr(owner, name, redirected)
                _undo.callback(setattr, owner, name, usual)
        for functions in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
            if usual in functions:  # shutil asks these what a function can do
                functions.add(redirected)
                _undo.callback(functions.discard, redirected)


def is_installed() -> bool:
    return _current is not None


def remove() -> None:
    """Restore Python's own file functions."""
    global _current
    _current = None
    _undo.close()


@contextmanager
def lifted() -> Iterator[None]:
    """Turn the overlay off within `with`, to write a file where the user has asked for it."""
    global _current
    overlay, _current = _current, None
    try:
        yield
    finally:
        _current = overlay


def _redirected(function: Callable[..., Any], arguments: list[str]) -> Callable[..., Any]:
    """Wrap a file function, so that its leading path `arguments` go through the overlay."""

    @wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        # A name that is relative to an open folder is none of ours to place.
        is_relative = any(kwargs.get(key) is not None for key in _OPEN_FOLDERS)
        if (overlay := _current) is None or is_relative:
            return function(*args, **kwargs)
        paths = map(overlay.place_of, args[: len(arguments)])
        named = {name: overlay.place_of(kwargs[name]) for name in arguments if name in kwargs}
        try:
            return function(*paths, *args[len(arguments) :], **kwargs | named)
        except OSError as error:
            if isinstance(error.filename, str):  # the user knows only the recording's path
                error.filename = error.filename.removeprefix(overlay.folder)
            raise

    return redirected
