"""Reach: which probes a case fires, and which modules and packages it loads."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loaderbench import clock
from loaderbench.gate import observer
from loaderbench.gate.worker.case import OpenCase

REPEATING = 0.015  # seconds of further calls, since later ones may take other paths than the first


@dataclass(frozen=True)
class Trace:
    """What a case used of its side. Paths are from the top of the checkout."""

    fired: list[int] = field(default_factory=list)  # probes
    modules: list[str] = field(default_factory=list)  # the files that it imported
    packages: list[str] = field(default_factory=list)  # of others, that it was the first to import
    imports_in_calls: bool = False  # each of its timed calls imports changed code anew


def repeat(case: OpenCase) -> None:
    """Make a timed case's call for a short while, and at least once."""
    deadline = clock.monotonic() + REPEATING
    while case.task.case.type == "time":
        case.operation.time(1)
        if clock.monotonic() > deadline:
            break


def fired(case: OpenCase) -> list[int]:
    """Return the probes that have fired, with those of the compiled libraries that are mapped."""
    if observer.plan.get("files"):
        top = f"{case.side.folder}/"
        with suppress(OSError):  # a library that another links to is loaded unseen
            maps = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
            for name in {line.partition(top)[2] for line in maps if top in line}:
                observer.note_file(top + name)
    return observer.fired()


def finish(case: OpenCase) -> Trace:
    """Return the case's whole trace."""
    probes, imports_in_calls = set(fired(case)), False
    of_imports = set(observer.plan.get("loading", ()))
    if probes & of_imports and probes.isdisjoint(set(observer.plan["reaching"]) - of_imports):
        observer.take()
        case.step(repeat, case)
        imports_in_calls = not of_imports.isdisjoint(observer.take())
    top = f"{case.side.folder}/"
    files = (getattr(one, "__dict__", {}).get("__file__") for one in list(sys.modules.values()))
    modules = sorted(str(file).removeprefix(top) for file in files if str(file).startswith(top))
    return Trace(fired(case), modules, noted(case.scratch, "package"), imports_in_calls)


def noted(scratch: Path, kind: str) -> list[str]:
    """Return the names of one kind in the observer's log, in the fork with this scratch folder."""
    log = scratch / observer.FOLDER / observer.LOG
    entries = map(json.loads, log.read_bytes().splitlines() if log.exists() else [])
    return sorted({name for its_kind, name in entries if its_kind == kind})
