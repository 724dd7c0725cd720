"""What a call does beside returning: the text that it prints, and the files that it writes."""

import ctypes
import io
import os
import stat
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os import fstat, pread
from pathlib import PurePath
from typing import Any

MOST_BYTES = 64_000_000  # that are read of one file, or of what one call prints
MOST_FILES = 1000  # that are read of one folder
LONGEST_PATH = 4096  # characters, as Linux has it

Content = list[str] | bytes  # the lines of a text, so that one which varies leaves the rest alone
_flush_the_c_library = ctypes.CDLL(None).fflush


class Effects:
    """Watches this process's output and its writes. Only files in `folders` count."""

    def __init__(self, printed: str, folders: Sequence[str]) -> None:
        self._written: set[str] | None = None  # by the call that is under way
        self._file = os.open(os.devnull, os.O_RDONLY)
        self.go_on_in(printed, folders)
        sys.addaudithook(self._on_audit)

    def go_on_in(self, printed: str, folders: Sequence[str]) -> None:
        """Send the standard output and error to the file `printed`, whose folder is the gate's."""
        self._flush()
        self._folders = tuple(f"{folder}/" for folder in folders)
        self._ours = f"{os.path.dirname(printed)}/"
        descriptor = os.open(printed, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(self._file)
        self._file = descriptor

    def begin(self, arguments: Iterable[Any]) -> None:
        """Start watching a call. Compiled code writes unseen, so its arguments are tried too."""
        self._flush()
        self._start, self._written = fstat(self._file).st_size, set()
        self._captured = len(_captured())
        named = (one for one in arguments if type(one) is str or issubclass(type(one), PurePath))
        self._named = {path: _version_of(path) for path in filter(None, map(self._own, named))}

    def end(self) -> tuple[Content, dict[str, Content]]:
        """Return what the call has printed, and the content of the files that it has written."""
        self._flush()
        written, self._written = self._written or set(), None
        written |= {path for path, before in self._named.items() if _version_of(path) != before}
        length = min(fstat(self._file).st_size - self._start, MOST_BYTES)
        printed = _content(pread(self._file, length, self._start)) if length > 0 else []
        if (captured := _captured()[self._captured :]) and isinstance(printed, list):
            printed += captured.splitlines(keepends=True)
        return printed, files_at(written) if written else {}

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self._written is None:
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            self._note(args[0])
        elif event == "os.rename":
            self._note(args[1])

    def _note(self, name: Any) -> None:
        if not isinstance(name, int) and (path := self._own(name)) and self._written is not None:
            self._written.add(path)

    def _own(self, name: Any) -> str:
        """Return a name as an absolute path if it lies in the case's folders, and else ""."""
        text = os.fsdecode(name)
        if not 0 < len(text) < LONGEST_PATH or "\0" in text:
            return ""
        path = os.path.abspath(text)
        is_left_out = "/__pycache__/" in path or path.startswith(self._ours)
        return path if path.startswith(self._folders) and not is_left_out else ""

    @staticmethod
    def _flush() -> None:
        for stream in sys.__stdout__, sys.__stderr__:
            with suppress(AttributeError, ValueError):  # it is closed
                stream.flush()  # type: ignore[union-attr]
        _flush_the_c_library(None)


def _captured() -> str:
    """Return the text in a buffer that stands in for the standard output, as under `capsys`."""
    with suppress(AttributeError, ValueError):  # it is a real file, or is closed
        if issubclass(type(sys.stdout), io.TextIOWrapper):
            return sys.stdout.getvalue()  # type: ignore[union-attr]
    return ""


def _version_of(path: str) -> tuple[int, int] | None:
    try:
        about = os.stat(path)
    except OSError:
        return None
    return about.st_mtime_ns, about.st_size


def files_at(paths: Iterable[str]) -> dict[str, Content]:
    """Return the content of these files, and of those in these folders. Some may be gone."""
    found = {}
    for path in sorted(paths):
        inside = [os.path.join(top, name) for top, _, names in os.walk(path) for name in names]
        for file in sorted(inside)[:MOST_FILES] or [path]:
            with suppress(OSError):
                if stat.S_ISREG(os.lstat(file).st_mode):
                    with open(file, "rb") as opened:
                        found[file] = _content(opened.read(MOST_BYTES))
    return found


def _content(data: bytes) -> Content:
    try:
        return data.decode().splitlines(keepends=True)
    except UnicodeDecodeError:
        return data
