"""Reach: what a case runs, opens and loads of its side."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from loaderbench.gate import tracer
from loaderbench.gate.worker.case import OpenCase


@dataclass(frozen=True)
class Trace:
    """What a case used of its side.

    Paths are from the top of the checkout, and functions have their qualified names.
    """

    lines: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by file and function
    files: list[str] = field(default_factory=list)  # opened or loaded, and folders that it listed
    bodies: list[tuple[str, str]] = field(default_factory=list)  # functions whose code was read
    signatures: list[tuple[str, str]] = field(default_factory=list)  # that were inspected
    packages: list[str] = field(default_factory=list)  # of others, that it imported or called
    blind: bool = False  # some of its work could not be followed


def start(case: OpenCase) -> None:
    """Trace this fork from now on, into a log in its scratch folder."""
    log = case.scratch / tracer.LOG
    if case.is_loaded:  # by its parent, whose tracer and log it has inherited
        tracer.calls[tracer.FORK] = 0
        tracer.go_on_in(str(case.side.folder), str(log))
    else:
        log.parent.mkdir()
        tracer.start_everywhere(str(case.side.folder), str(log), case.task.by_line)


@contextmanager
def paused() -> Iterator[None]:
    """Stop tracing lines, for calls that only repeat what was traced.

    Opened files are still seen.
    """
    tracing = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(tracing)


def finish(case: OpenCase) -> Trace:
    """Return the case's whole trace, with the compiled libraries that it has mapped."""
    trace = read(case.scratch)
    top = f"{case.side.folder}/"
    with suppress(OSError):  # a library that another links to is loaded unseen
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            name = line.partition(top)[2]
            if name and name not in trace.files:
                trace.files.append(name)
    return replace(trace, blind=trace.blind or not sys.gettrace())


def read(scratch: Path) -> Trace:
    """Return what the tracer of the fork with this scratch folder has seen so far."""
    log, trace, files = scratch / tracer.LOG, Trace(), dict[str, None]()
    for kind, *about in map(json.loads, log.read_bytes().splitlines() if log.exists() else []):
        if kind == "line":
            file, function, line = about
            trace.lines.setdefault(file, {}).setdefault(function, []).append(line or 0)
        elif kind == "file":
            files[about[0]] = None
        elif kind == "body":
            trace.bodies.append((about[0], about[1]))
        elif kind == "signature":
            trace.signatures.append((about[0], about[1]))
        elif kind == "package":
            trace.packages.append(about[0])
        elif kind == "blind":
            trace = replace(trace, blind=True)
    return replace(trace, files=list(files))
