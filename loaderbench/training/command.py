"""The work of `loaderbench loader`, in the command's own process or in the runner's."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench.errors import UserError
from loaderbench.process import end_forks_with_us
from loaderbench.recordings import overlay
from loaderbench.target import find, find_loader, find_two, users_code
from loaderbench.timing.compare import compare
from loaderbench.timing.diagnose import diagnose
from loaderbench.timing.report import Report

if TYPE_CHECKING:  # it imports `harness`, which may be the name of a module of the user's
    from loaderbench.recordings.data import Lab


@dataclass(frozen=True)
class LoaderRequest:
    name: str  # FILE.py:NAME, or words for the messages
    step: str | None
    batches: int | None  # None for one epoch
    warmup: int
    timeout: float | None
    trace: Path | None
    tuning_budget: float | None  # None without --tune
    memory: float | None
    as_json: bool
    against: str | None = None  # FILE.py:NAME of another loader
    budget: float = 30  # for comparing with it
    thread_safe: bool = False  # the user's word, for --tune


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def run(request: LoaderRequest, labs: Sequence["Lab"] = (), library: str = "") -> str | None:
    """What to print, or None on a rank other than 0. The modules that need torch load late.

    With two `labs`, the second is compared with the first.
    """
    end_forks_with_us()  # after a SIGKILL, a worker may wait for ever to hand its batch over
    with _stdout_to_stderr():
        if under_torchrun():
            from loaderbench.training.ranks import own_device

            own_device()  # before the user's code puts a model on "cuda"
        sessions = [_sessions(lab, request.thread_safe) for lab in labs]
        try:
            result = (
                _compared(request, sessions) if request.against else _measured(request, sessions)
            )
        except UserError as error:
            hints = {one.hint for one in sessions if one.hint}
            raise UserError("\n".join([str(error), *hints])) from error.__cause__
    if result is None:
        return None
    if not labs:
        return json.dumps(result.to_dict(), indent=1) if request.as_json else str(result)
    about_data = [f"Library: {library}.", *dict.fromkeys(n for one in sessions for n in one.notes)]
    if request.as_json:
        return json.dumps(result.to_dict() | {"data": about_data}, indent=1)
    return "\n".join([*about_data, "", str(result)])


def _sessions(lab: "Lab", thread_safe: bool) -> Any:
    from harness.library import measured
    from loaderbench.training.sessions import LabLoader

    return LabLoader(lab, measured(), thread_safe)


def _measured(request: LoaderRequest, sessions: list[Any]) -> Any:
    loader = sessions[0] if sessions else find_loader(request.name)
    step = find(request.step) if request.step else None
    with users_code(request.name):
        if not request.tuning_budget:
            return _diagnosed(loader.unstarted() if sessions else loader, step, request)
        from loaderbench.training.tunable import PlainLoader
        from loaderbench.training.tune import tune

        tunable = loader if sessions else PlainLoader(loader, request.thread_safe)
        return tune(tunable, request.tuning_budget, request.memory, step)


def _compared(request: LoaderRequest, sessions: list[Any]) -> Any:
    assert request.against
    step = find(request.step) if request.step else None
    if sessions:
        a, b = (partial(one.build, one.present) for one in sessions)
    else:
        a, b = find_two(request.name, request.against)
    with users_code(f"{request.name} or {request.against}"):
        found = compare(a, b, step, budget=request.budget, timeout=request.timeout)
    return replace(found, names=[request.name, request.against])


def _diagnosed(loader: Any, step: Any, request: LoaderRequest) -> object:
    def measure(shard: Any, rank: int | None = None) -> Report:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the report shows them
            report = diagnose(shard, step, request.batches, request.warmup, timeout=request.timeout)
        if (trace := request.trace) and report.stages:
            with overlay.lifted():
                report.save_trace(
                    trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}")
                )
        return report

    if not under_torchrun():
        return _timed(measure(loader))
    from loaderbench.training.ranks import RankReports, on_each_rank

    # Checked only once all have reported: the other ranks would wait for ever.
    reports = [_timed(report) for report in on_each_rank(loader, measure)]
    return RankReports(reports) if reports else None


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
