"""Keeping what a side writes in its own checkout, and explaining a write that was refused.

The kernel does the refusing. What is here only lets common writes succeed, and words the error.
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from loaderbench.errors import cause_of
from loaderbench.folders import LARGEST_COPY
from loaderbench.gate.sides import Side

# What the C library, torch and SQLite say of a write that the kernel refused.
_REFUSALS = (
    "Read-only file system",
    "Permission denied",
    "Invalid cross-device link",
    "cannot be opened",
    "readonly database",
    "unable to open database",
)


class Confinement:
    """From its creation on, a side of a user's repository writes only in its own folders."""

    def __init__(self, side: Side, scratch: Path) -> None:
        protection = side.protection.allowing(side.root, scratch)
        self._root, self._writable = side.root, protection.writable
        self._is_active = side.working_tree is not None
        self._database = ""  # SQLite's errors do not name the file
        if not self._is_active:
            return
        protection.enforce()
        sys.addaudithook(self._on_audit)
        if torch := sys.modules.get("torch"):
            vars(torch)["save"] = _opening_in_python(torch.save)

    def refusal(self, error: BaseException) -> str | None:
        """Return the message for an error that comes from a refused write, and else None."""
        cause = cause_of(error).replace(str(self._root), "")
        if not self._is_active or not any(words in cause for words in _REFUSALS):
            return None
        if self._names_only_writable_files(error):  # HDF5 says the same of a file that is open
            return None
        if "database" in cause and self._database:
            cause += f" ({self._database})"
        return (
            f"{cause}. Your own files are read-only while revisions are compared. Open the file "
            "for reading only, or write a new one within the repository, by a relative path. To "
            "let both revisions write a folder, pass --writable FOLDER"
        )

    def _names_only_writable_files(self, error: BaseException) -> bool:
        """Tell whether an error names its files, and all of them lie where the side may write."""
        while error.__cause__ and not isinstance(error, OSError):
            error = error.__cause__
        names = (error.filename, error.filename2) if isinstance(error, OSError) else ()
        files = [Path(os.fsdecode(one)) for one in names if isinstance(one, str | bytes | Path)]
        return bool(files) and all(
            any(map(file.resolve().is_relative_to, self._writable)) for file in files
        )

    def _on_audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Note each database that is opened, and prepare each file that is opened for writing."""
        if event == "sqlite3.connect":
            self._database = os.fsdecode(args[0])
        elif event == "open" and not isinstance(args[0], int):
            name, _, flags = args
            if flags & (os.O_WRONLY | os.O_RDWR):
                self._replace_link(Path(os.fsdecode(name)), keep_content=not flags & os.O_TRUNC)

    def _replace_link(self, path: Path, keep_content: bool) -> None:
        """Give the checkout a file of its own in place of a link, unless that copies much data."""
        if not path.is_symlink() or not path.parent.resolve().is_relative_to(self._root):
            return
        source = path.resolve()
        if not source.is_file() or any(map(source.is_relative_to, self._writable)):
            return
        if not keep_content:
            path.unlink()
        elif source.stat().st_size <= LARGEST_COPY:
            path.unlink()
            shutil.copy2(source, path)


def _opening_in_python(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap torch.save so that Python opens the file first.

    torch opens it in C++, unseen by the audit hook, and its error names no file.
    """

    @wraps(save)
    def opening_first(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            open(f, "wb").close()
        save(obj, f, *args, **kwargs)

    return opening_first
