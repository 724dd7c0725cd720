"""Running a training script as Python would, under `harness.watch`.

Neither torch nor NumPy is imported before the script does it: it may set their variables first.
"""

import os
import runpy
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import psutil

from harness.errors import UserError
from loaderbench.importing import once_torch_is_imported

_NOTHING = (
    "no torch DataLoader gave a batch in the script's own process, so nothing was measured. If "
    "the script starts processes that train, start it with `torchrun -m loaderbench run`. For "
    "another kind of loader, use `loaderbench loader FILE.py:NAME`."
)


def run_script(argv: list[str], is_module: bool, limit: int | None, save: Path | None) -> NoReturn:
    runs: list[Any] = []

    def watch() -> None:
        from harness.timing.watch import Run, watching

        runs.append(undo.enter_context(watching(Run(limit or float("inf")))))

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
        status = _status(name, is_module, lambda: bool(runs) and runs[0].was_cut)
    if os.getpid() == process:  # and not a child that the script has forked
        status = _report(runs[0] if runs else None, save, status)
    sys.exit(status)


def _status(name: str, is_module: bool, was_cut: Callable[[], bool]) -> Any:
    try:
        if is_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(name), run_name="__main__")
    except (SystemExit, KeyboardInterrupt) as end:
        if was_cut():
            _end_children()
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


def _end_children() -> None:
    """Lightning starts the script again for each further rank, and those would wait for ever."""
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "LOCAL_RANK" in child.environ() and child.environ()["LOCAL_RANK"] != _local_rank():
                for each in [child, *child.children(recursive=True)]:
                    each.kill()


def _local_rank() -> str:
    return os.environ.get("LOCAL_RANK", "0")


def _report(run: Any, save: Path | None, status: Any) -> Any:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if run is None or not (result := run.result()).loaders:
        print(f"loaderbench: {_NOTHING}", file=sys.__stderr__)
        return status or 2
    rank = os.environ.get("RANK", "0")
    title = f"Rank {rank}\n" if "RANK" in os.environ else ""
    print(f"\n{title}{result}\n", end="", file=sys.__stderr__, flush=True)
    if save:
        result.save(save if rank == "0" else save.with_stem(f"{save.stem}-{rank}"))
    return status
