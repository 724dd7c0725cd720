"""Running a training script as Python would, under `harness.watch`.

Neither torch nor NumPy is imported before the script does it: it may set their variables first.
"""

import builtins
import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from harness.errors import UserError
from loaderbench.importing import once_torch_is_imported
from loaderbench.training.script.spawned import SpawnedRanks, report

_NOTHING = (
    "no torch DataLoader gave a batch, so nothing was measured. Of the processes that a script "
    "starts, only those of torch.multiprocessing.spawn are watched: for others, use `torchrun -m "
    "loaderbench run`. For another kind of loader, use `loaderbench loader FILE.py:NAME`."
)


def run_script(argv: list[str], is_module: bool, limit: int | None, save: Path | None) -> NoReturn:
    runs: list[Any] = []
    ranks = SpawnedRanks(limit or float("inf"), save)

    def watch() -> None:
        from harness.timing.watch import Run, watching

        runs.append(undo.enter_context(watching(Run(ranks.limit))))
        ranks.watch_spawned()

    def was_cut() -> bool:
        return ranks.were_cut or (bool(runs) and runs[0].was_cut)

    name, process = argv[0], os.getpid()
    sys.path[0] = os.getcwd() if is_module else str(Path(name).resolve().parent)
    if not (find_spec(name.partition(".")[0] or "?") if is_module else Path(name).exists()):
        kind = "module" if is_module else "file"
        raise UserError(f"there is no {kind} {name}. Name the script as you would to `python`.")
    sys.argv[:] = argv
    for ending in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.SIG_DFL)
    with ExitStack() as undo, once_torch_is_imported(watch):
        status = _status(name, is_module, was_cut)
    if os.getpid() == process:  # and not a child that the script has forked
        ranks.wait(was_cut())
        rank = "main" if ranks.reported else os.environ.get("RANK")
        if not ((runs and report(runs[0], save, rank)) or ranks.reported):
            print(f"loaderbench: {_NOTHING}", file=sys.__stderr__)
            status = status or 2
    sys.exit(status)


def _status(name: str, is_module: bool, was_cut: Callable[[], bool]) -> Any:
    try:
        _execute(name, is_module)
    except (SystemExit, KeyboardInterrupt) as end:
        if was_cut():
            return 0
        return end.code if isinstance(end, SystemExit) else 128 + signal.SIGINT
    except BaseException as error:
        # The script's traceback, as Python would show it.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _execute(name: str, is_module: bool) -> None:
    """The script stays `__main__` after its last line, so that it can still pickle at exit."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"], path = builtins, os.path.abspath(name)
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif os.path.isdir(path) or path.endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(path, run_name="__main__")
    else:
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
