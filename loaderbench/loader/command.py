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
from harness.timing.diagnose import Report, diagnose
from loaderbench.lab.data import Lab
from loaderbench.loader.target import find, find_loader, users_code
from loaderbench.progress import status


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
    about_data: list[str] = []
    with _stdout_to_stderr():
        if lab:
            from loaderbench.loader.sessions import LabLoader

            loader: Any = LabLoader(lab, measured())
            about_data = loader.notes
            about_data.insert(0, f"Library: {library}.")
        else:
            loader = find_loader(request.name)
        step = find(request.step) if request.step else None
        with users_code(request.name):
            if request.tuning_budget:
                from loaderbench.loader.tunable import PlainLoader
                from loaderbench.loader.tune import tune

                with status() as progress:
                    tunable = loader if lab else PlainLoader(loader)
                    result: Any = tune(
                        tunable, request.tuning_budget, request.memory, step, progress
                    )
            else:
                measure = _on_ranks if under_torchrun() else _diagnosed
                result = measure(loader.unstarted() if lab else loader, step, request)
    if result is None:
        return None
    if request.as_json:
        return json.dumps(result.to_dict() | ({"data": about_data} if lab else {}), indent=1)
    return "\n".join([*about_data, "", str(result)]) if lab else str(result)


def _diagnosed(loader: Any, step: Any, request: Request, rank: int | None = None) -> Report:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=__name__)  # the report shows them
        report = diagnose(loader, step, request.batches, request.warmup, timeout=request.timeout)
    if (trace := request.trace) and report.stages:
        report.save_trace(trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}"))
    return report if rank is not None else _timed(report)


def _timed(report: Report) -> Report:
    if not report.stages:
        raise UserError(" ".join(["no batch was timed.", *report.timing.warnings]))
    return report


def _on_ranks(loader: Any, step: Any, request: Request) -> object:
    from loaderbench.loader.ranks import RankResult, joined

    with joined() as rank:
        shard = rank.shard(loader)
        rank.wait_for_all()
        report = _diagnosed(shard, step, request, rank.index)
        timing = report.timing
        seconds = sum(timing.batch_times) / report.stall if report.stages else 0
        rate = timing.items_per_second
        items = None if rate is None else round(rate * seconds)
        ranks = rank.gather(RankResult(rank.index, len(timing.batch_times), items, seconds, report))
    for result in ranks.results if ranks else ():  # only now: the others would wait for ever
        _timed(result.detail)
    return ranks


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
