"""Running a script in this process, as `python` would."""

import builtins
import os
import runpy
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from loaderbench.errors import UserError, cause_of
from loaderbench.loaders.cache import CacheError
from loaderbench.terminal import printable
from loaderbench.training.script import caching

INTERRUPTED = 128 + signal.SIGINT  # the exit status after Ctrl-C
_SHEBANG_BYTES = 500  # of a command's file. pip may name Python only in the second line
_RUNNERS = __name__, caching.__name__, "runpy"  # the modules whose frames lie above the script's


@dataclass(frozen=True)
class Script:
    """The file or module that `run` was asked to execute."""

    name: str
    is_module: bool

    @classmethod
    def prepare(cls, argv: list[str], is_module: bool) -> "Script":
        """Find the script, and give this process the path, arguments and signals it would have."""
        name = argv[0] if is_module or Path(argv[0]).exists() else _python_command(argv[0])
        sys.path[0] = os.getcwd() if is_module else str(Path(name).resolve().parent)
        if is_module and not find_spec(name.partition(".")[0] or "?"):
            raise UserError(f"there is no module {name}. Name the script as you would to `python`.")
        sys.argv[:] = [name, *argv[1:]]
        for ending in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(ending) != signal.SIG_IGN:
                signal.signal(ending, signal.SIG_DFL)
        return cls(name, is_module)

    def status(self, was_cut: Callable[[], bool]) -> Any:
        """Run the script, and return its exit status: 0 if `was_cut` says that we ended it."""
        try:
            self._execute()
        except (SystemExit, KeyboardInterrupt) as end:
            if was_cut():
                return 0
            return end.code if isinstance(end, SystemExit) else INTERRUPTED
        except CacheError as error:
            cause = cause_of(error).rpartition(f"{CacheError.__name__}: ")[
                2
            ]  # as a worker words it
            print(f"error: {printable(cause)}", file=sys.__stderr__)
            return 2
        except BaseException as error:
            # The script's traceback, as Python would show it.
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in _RUNNERS:
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 1
        return 0

    def _execute(self) -> None:
        """Execute the script as `__main__`, and leave it there, so that it can pickle at exit."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"], path = builtins, os.path.abspath(self.name)
        if self.is_module:
            runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]
        elif os.path.isdir(path) or path.endswith((".pyc", ".pyz", ".zip")):
            runpy.run_path(path, run_name="__main__")
        else:
            main.__file__ = path
            exec(caching.compiled(Path(path).read_bytes(), path), vars(main))


def _python_command(name: str) -> str:
    """Find the file of a command that is a Python script, as torchrun and accelerate are."""
    beside_python = os.path.dirname(sys.executable)
    if found := shutil.which(name, path=beside_python) or shutil.which(name):
        with open(found, "rb") as file:
            start = file.read(_SHEBANG_BYTES)
        if start.startswith(b"#!") and b"python" in start:
            return found
    if name.startswith("python"):
        raise UserError(f"leave out `{name}`: loaderbench run train.py ARGS, or -m MODULE.")
    raise UserError(f"there is no file {name}. Name the script as you would to `python`.")
