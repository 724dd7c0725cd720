"""The work of `loaderbench loader`, in the command's own process or in the runner's."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.library import measured
from harness.process import end_forks_with_us
from harness.timing.diagnose import diagnose
from harness.timing.report import Report
from loaderbench.lab.data import Lab
from loaderbench.loader.target import find, find_loader, users_code


@dataclass(frozen=True)
class Request:
    name: str  # FILE.py:NAME, or words for the messages
    step: str | None
    batches: int | None  # None for one epoch
    warmup: int
    timeout: float | None
    trace: Path | None
    tuning_budget: float | None  # None without --tune
    memory: float | None
    as_json: bool


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def run(request: Request, lab: Lab | None = None, library: str = "") -> str | None:
    """What to print, or None on a rank other than 0. The modules that need torch load late."""
    end_forks_with_us()  # after a SIGKILL, a worker may wait for ever to hand its batch over
    with _stdout_to_stderr():
        if under_torchrun():
            from loaderbench.loader.ranks import own_device

            own_device()  # before the user's code puts a model on "cuda"
        if lab:
            from loaderbench.loader.sessions import LabLoader

            loader: Any = LabLoader(lab, measured())
        else:
            loader = find_loader(request.name)
        step = find(request.step) if request.step else None
        try:
            with users_code(request.name):
                result = _measured(loader, step, request, bool(lab))
        except UserError as error:
            raise UserError(f"{error}\n{loader.hint if lab else ''}".strip()) from error.__cause__
    if result is None:
        return None
    if not lab:
        return json.dumps(result.to_dict(), indent=1) if request.as_json else str(result)
    about_data = [f"Library: {library}.", *loader.notes]
    if request.as_json:
        return json.dumps(result.to_dict() | {"data": about_data}, indent=1)
    return "\n".join([*about_data, "", str(result)])


def _measured(loader: Any, step: Any, request: Request, of_a_lab: bool) -> Any:
    if not request.tuning_budget:
        return _diagnosed(loader.unstarted() if of_a_lab else loader, step, request)
    from loaderbench.loader.tunable import PlainLoader
    from loaderbench.loader.tune import tune

    tunable = loader if of_a_lab else PlainLoader(loader)
    return tune(tunable, request.tuning_budget, request.memory, step)


def _diagnosed(loader: Any, step: Any, request: Request) -> object:
    def measure(shard: Any, rank: int | None = None) -> Report:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the report shows them
            report = diagnose(shard, step, request.batches, request.warmup, timeout=request.timeout)
        if (trace := request.trace) and report.stages:
            report.save_trace(trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}"))
        return report

    if not under_torchrun():
        return _timed(measure(loader))
    from loaderbench.loader.ranks import Ranks, on_each_rank

    # Checked only once all have reported: the other ranks would wait for ever.
    reports = [_timed(report) for report in on_each_rank(loader, measure)]
    return Ranks(reports) if reports else None


def _timed(report: Report) -> Report:
    if not report.stages:
        raise UserError(" ".join(["no batch was timed.", *report.timing.warnings]))
    return report


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what the user's code prints, in workers too, out of the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
