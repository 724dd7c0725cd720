"""The processes in which a script trains: watching those that it spawns, and each one's report."""

import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

import psutil

PATIENCE = 10  # seconds for a spawned rank to report, once the script has ended


@dataclass
class SpawnedRanks:
    limit: float  # of batches
    save: Path | None
    _shared: Any = None  # how many spawned ranks have reported, and how many reached the limit
    _pids: set[int | None] = field(default_factory=set)

    @property
    def reported(self) -> bool:
        return bool(self._shared and self._shared.get_obj()[0])

    @property
    def were_cut(self) -> bool:
        return bool(self._shared and self._shared.get_obj()[1])

    def watch_spawned(self) -> None:
        """From now on, each process of torch.multiprocessing.spawn watches its own loaders."""
        start = sys.modules["torch.multiprocessing"].start_processes

        @wraps(start)
        def start_processes(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._shared = self._shared or multiprocessing.get_context("spawn").Array("i", 2)
            if math.isfinite(self.limit):
                with suppress(ValueError):  # in another thread
                    signal.signal(signal.SIGURG, lambda *_: sys.exit())
            before = multiprocessing.active_children()
            try:
                return start(partial(self._train, os.getpid(), fn), *args, **kwargs)
            finally:
                self._pids |= {p.pid for p in multiprocessing.active_children() if p not in before}

        for name in "torch.multiprocessing", "torch.multiprocessing.spawn":
            vars(sys.modules[name])["start_processes"] = start_processes

    def _train(self, parent: int, train: Callable[..., Any], rank: int, *args: Any) -> None:
        from harness.timing.watch import Run, watching

        run = Run(self.limit)
        try:
            with watching(run):
                train(rank, *args)
        finally:
            reported = report(run, self.save, str(rank))
            with self._shared.get_lock():
                self._shared[0] += reported
                self._shared[1] += run.was_cut
                if run.was_cut and self._shared[1] == 1:  # the script may wait for a result
                    os.kill(parent, signal.SIGURG)  # which no training script has a use for

    def wait(self, was_cut: bool) -> None:
        """Let the spawned ranks report. After a cut, one may wait for the others for ever."""
        for child in multiprocessing.active_children():
            if child.pid in self._pids and not child.daemon:
                child.join(PATIENCE if was_cut else None)
                child.kill()
        # Lightning starts the script again for each further rank.
        for process in psutil.Process().children() if was_cut else ():
            with suppress(psutil.Error):
                if process.environ().get("LOCAL_RANK") not in (None, os.getenv("LOCAL_RANK", "0")):
                    for each in [process, *process.children(recursive=True)]:
                        each.kill()


def report(run: Any, save: Path | None, rank: str | None) -> bool:
    """Show and save the reports, if there are any."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    if not (result := run.result()).loaders:
        return False
    title = f"Rank {rank}\n" if rank else ""
    print(f"\n{title}{result}\n", end="", file=sys.__stderr__, flush=True)
    if save:
        result.save(save if rank in (None, "0") else save.with_stem(f"{save.stem}-{rank}"))
    return True
