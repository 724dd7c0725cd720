"""Inputs: the environment variables, and the files outside its side, that a case reads.

Evidence that is kept holds only for as long as these stay as they were.
"""

import hashlib
import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from types import FrameType
from typing import Any

from loaderbench.folders import PACKAGES, cache_root
from loaderbench.gate.worker.case import OpenCase

Input = tuple[str, str]  # "variable", "file" or "folder" (that was listed), and its name
LOG = "inputs"
# Compiled code reads variables with these starts, unseen.
_OF_COMPILED_CODE = (
    *("OMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_", "NUMBA_", "OPENCV_", "TORCH", "PYTORCH_"),
    *("ATEN_", "CUDA_", "MALLOC_", "GLIBC_", "LD_", "PYTHON", "LC_", "LANG", "TZ"),
)
_OF_MAPPINGS = "os", "collections.abc", "_collections_abc"


def start(case: OpenCase) -> None:
    """Log from now on each variable, file and folder that this process reads."""
    seen = set[Input]()
    # The key of the evidence stands for what is in these, or they last no longer than the run.
    known = case.side.root, case.scratch.parent.parent, cache_root(), sys.prefix, sys.base_prefix
    system = "/proc", "/sys", "/dev"
    left_out = tuple(f"{folder}/" for folder in (*known, *PACKAGES, *sys.path, *system))

    def note(kind: str, name: str) -> None:
        if (kind, name) not in seen:
            seen.add((kind, name))
            with (case.scratch / LOG).open("ab", buffering=0) as file:
                file.write(json.dumps([kind, name]).encode() + b"\n")

    def on_path(kind: str, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(path))
            if not f"{name}/".startswith(left_out):
                note(kind, name)

    def on_audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not args[2] & os.O_WRONLY:
            on_path("file", args[0])
        elif event in ("os.listdir", "os.scandir"):
            on_path("folder", args[0])

    def on_variable(_: object, name: str) -> None:
        if not _is_anothers_copy(sys._getframe(2), f"{case.side.folder}/"):
            note("variable", name)

    sys.addaudithook(on_audit)
    environ: Any = type(os.environ)
    environ.__getitem__ = _watched(environ.__getitem__, on_variable)
    usual = os.stat  # which asks whether a file exists, and has no audit event
    os.stat = _watched(usual, lambda path, **_: on_path("file", path))
    for functions in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
        functions.add(os.stat)


def _watched(function: Callable[..., Any], before: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a function so that `before` is called first, with the same arguments."""

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return function(*args, **kwargs)

    return watched


def _is_anothers_copy(frame: FrameType, top: str) -> bool:
    """Tell whether code outside the folder `top` is going through all variables.

    It does so to start a program, for example, and then depends on none of them.
    """
    goes_through_all = False
    while frame.f_back and frame.f_globals.get("__name__") in _OF_MAPPINGS:
        goes_through_all |= frame.f_code.co_name in ("__iter__", "copy", "__or__", "__ror__")
        frame = frame.f_back
    return goes_through_all and not frame.f_code.co_filename.startswith(top)


def read(case: OpenCase) -> list[Input]:
    """Return the inputs that the case has read so far."""
    log = case.scratch / LOG
    lines = log.read_bytes().splitlines() if log.exists() else []
    return sorted({(kind, os.fsdecode(name)) for kind, name in map(json.loads, lines)})


def fingerprint(inputs: Iterable[Input], environment: Mapping[str, str]) -> str:
    """Return a hash of the inputs' present state.

    No value is kept, as it may be a secret.
    """
    unseen = sorted(item for item in environment.items() if item[0].startswith(_OF_COMPILED_CODE))
    states = [
        environment.get(name) if kind == "variable" else _state(name, kind == "folder")
        for kind, name in inputs
    ]
    return hashlib.sha256(ascii([unseen, states]).encode()).hexdigest()


def _state(path: str, listed: bool) -> object:
    """Return what shows a path's change: a file's size and times, or a listed folder's names."""
    try:
        about = os.stat(path)
        if stat.S_ISDIR(about.st_mode):
            return sorted(os.listdir(path)) if listed else "a folder"
        return about.st_size, about.st_mtime_ns, about.st_ctime_ns
    except (OSError, ValueError):
        return None
