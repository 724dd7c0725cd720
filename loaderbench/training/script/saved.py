"""Reading the files that `run --save` writes."""

import json
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from loaderbench.errors import UserError
from loaderbench.timing.result import VERSION
from loaderbench.timing.watch.result import Diagnoses


def read(file: Path) -> Diagnoses:
    """Read one process's saved result, or raise an error that says what is wrong with the file."""
    try:
        saved = json.loads(file.read_bytes(), parse_constant=int)  # which refuses NaN
        if isinstance(saved, dict) and str(saved.get("version", VERSION)) != str(VERSION):
            raise UserError(f"{file} is from a later release. Upgrade loaderbench to read it.")
        if isinstance(saved, dict) and saved.get("stall", 0) is None:  # as NaN is saved
            saved["stall"] = math.nan
        return _adapter().validate_python([saved])[0]
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"][1:])) or "its content"
        cause = f"{where}: {fault['msg']}"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = f"it is not JSON: {error}"
    raise UserError(f"cannot read {file} ({cause}). Name a file that `run --save` wrote.")


@cache
def _adapter() -> TypeAdapter[list[Diagnoses]]:
    """Build the validator. It is for a list, as pydantic takes no config for a bare dataclass."""
    return TypeAdapter(list[Diagnoses], config=ConfigDict(arbitrary_types_allowed=True))


def in_order(runs: Iterable[Diagnoses]) -> list[Diagnoses]:
    """Sort results by rank, and put the processes that have no rank last."""
    return sorted(
        runs, key=lambda run: (run.process.rank is None, run.process.rank, run.process.pid)
    )


def read_job(files: Iterable[Path]) -> list[Diagnoses]:
    """Read the saved results of one job, and refuse files that belong to different jobs.

    A file that is named twice counts once.
    """
    distinct = {file.resolve(): file for file in files}.values()
    runs = {file: read(file) for file in distinct}
    ranked = {file: run.process for file, run in runs.items() if run.process.rank is not None}
    seen: dict[int | None, Path] = {}
    for file, process in ranked.items():
        first = next(iter(ranked))
        if (other := seen.setdefault(process.rank, file)) != file:
            raise UserError(f"{other} and {file} both hold {process.name}. Name one job's files.")
        if process.ranks != ranked[first].ranks:
            raise UserError(
                f"{first} is of a job with {ranked[first].ranks} ranks, and {file} of one with "
                f"{process.ranks}. Name one job's files."
            )
    return in_order(runs.values())
