"""The work of `loaderbench loader`, done in this process or beside the chosen library."""

import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from loaderbench.errors import UserError
from loaderbench.process import end_forks_with_us
from loaderbench.recordings import overlay
from loaderbench.target import find, find_loader, find_two, users_code
from loaderbench.timing.compare import compare
from loaderbench.timing.diagnose import diagnose
from loaderbench.timing.report import Report
from loaderbench.timing.result import Result

if TYPE_CHECKING:  # it imports `harness`, which may be the name of a module of the user's
    from loaderbench.recordings.data import Lab


@dataclass(frozen=True)
class LoaderRequest:
    """The options that the user gave to `loaderbench loader`. Times are in seconds."""

    name: str  # FILE.py:NAME, or words for the messages
    step: str | None  # FILE.py:NAME of a function that takes each batch
    batches: int | None  # None for one epoch
    warmup: int
    timeout: float | None
    trace: Path | None
    tuning_budget: float | None  # None without --tune
    memory: float | None  # bytes that loading may take
    as_json: bool
    against: str | None = None  # FILE.py:NAME of another loader
    budget: float = 30  # for comparing with it
    thread_safe: bool = False  # whether the user declares that threads may share the dataset


class _Printable(NamedTuple):
    """A result in both of the forms in which it can be printed."""

    text: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, result: Result) -> "_Printable":
        return cls(str(result), result.to_dict())


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def run(request: LoaderRequest, labs: Sequence["Lab"] = (), library: str = "") -> str | None:
    """Diagnose, tune or compare as requested. Return the text to print, or None on ranks above 0.

    With `labs`, the loader is built from those recordings by the library that `library` describes,
    and a second lab is compared with the first. Modules that need torch are imported late, since a
    plain loader needs none.
    """
    end_forks_with_us()  # after a SIGKILL, a worker may wait for ever to hand its batch over
    with _stdout_to_stderr():
        if under_torchrun():
            from loaderbench.training.ranks import own_device

            own_device()  # before the user's code puts a model on "cuda"
        sessions = [_lab_loader(lab, request.thread_safe) for lab in labs]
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
        return json.dumps(result.fields, indent=1) if request.as_json else result.text
    notes = dict.fromkeys(note for one in sessions for note in one.notes)
    about_data = [f"Library: {library}.", *notes]
    if request.as_json:
        return json.dumps(result.fields | {"data": about_data}, indent=1)
    return "\n".join([*about_data, "", result.text])


def _lab_loader(lab: "Lab", thread_safe: bool) -> Any:
    """Make the LabLoader for a lab's recordings. Only this path imports `harness`."""
    from harness.library import measured
    from loaderbench.training.sessions import LabLoader

    return LabLoader(lab, measured(), thread_safe)


def _measured(request: LoaderRequest, sessions: list[Any]) -> _Printable | None:
    """Diagnose or tune one loader: the LabLoader in `sessions`, or else the one that is named."""
    loader = sessions[0] if sessions else find_loader(request.name)
    step = find(request.step) if request.step else None
    with users_code(request.name):
        if not request.tuning_budget:
            return _diagnosed(loader.unstarted() if sessions else loader, step, request)
        from loaderbench.training.tunable import PlainLoader
        from loaderbench.training.tune import tune

        tunable = loader if sessions else PlainLoader(loader, request.thread_safe)
        if step and sys.modules["torch"].cuda.is_available():  # which a trial's fork cannot use
            from loaderbench.training.stand_in import StandIn

            step = StandIn.measured(step, tunable.build(tunable.present))
            tunable.cautions.append(f"The loader was tuned beside {step}.")
        return _Printable.of(tune(tunable, request.tuning_budget, request.memory, step))


def _compared(request: LoaderRequest, sessions: list[Any]) -> _Printable:
    """Compare two loaders: the two LabLoaders in `sessions`, or else the two that are named."""
    assert request.against
    step = find(request.step) if request.step else None
    if sessions:
        a, b = (partial(one.build, one.present) for one in sessions)
    else:
        a, b = find_two(request.name, request.against)
    with users_code(f"{request.name} or {request.against}"):
        found = compare(a, b, step, budget=request.budget, timeout=request.timeout)
    return _Printable.of(replace(found, names=[request.name, request.against]))


def _diagnosed(loader: Any, step: Any, request: LoaderRequest) -> _Printable | None:
    """Diagnose the loader, or under torchrun each rank's shard. Ranks above 0 return None."""

    def measure(shard: Any, rank: int | None = None) -> Report:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # the report shows them
            report = diagnose(shard, step, request.batches, request.warmup, timeout=request.timeout)
        if (trace := request.trace) and report.stages:
            file = trace if rank is None else trace.with_stem(f"{trace.stem}-{rank}")
            with overlay.lifted():
                report.save_trace(file)
        return report

    if not under_torchrun():
        return _Printable.of(_require_batches(measure(loader)))
    from loaderbench.training.ranks import job_as_dict, job_as_text, on_each_rank

    # Checked only once all have reported: the other ranks would wait for ever.
    reports = [_require_batches(report) for report in on_each_rank(loader, measure)]
    return _Printable(job_as_text(reports), job_as_dict(reports)) if reports else None


def _require_batches(report: Report) -> Report:
    """Return the report, or raise an error if no batch was timed for it."""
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
