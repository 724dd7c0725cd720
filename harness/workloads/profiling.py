"""The measuring side of `loaderbench profile`: each case is profiled in a fresh fork.

Run as a module with a request in JSON. It answers with one line of JSON a case, and writes the
case's profile to `<number>.pstats` in the current folder.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness import notes, synthetic
from harness.errors import Skip
from harness.timing.profiles import Profiler
from harness.workloads import process


def _profile(build: Callable[[], Any], file: Path, answer: Connection) -> None:
    try:
        with Profiler() as profiler:
            operation = build()
            operation.warm_up(0)
            seconds = 0.1 if synthetic.chosen_size().name == "smoke" else 0.5
            profile = profiler.run(operation.call, seconds, operation.prepare, operation.burst)
        started = [row[1] for function, row in profile.stats.items() if "fork_exec" in function[2]]
        if sum(started) >= profile.calls:
            raise Skip("it runs a new program, which cProfile cannot see. Try python -X importtime")
        profile.save(file)
        answer.send({"outcome": "ok", "calls": profile.calls})
    except Exception as error:
        outcome = "skipped" if isinstance(error, Skip) else "failed"
        answer.send({"outcome": outcome, "reason": notes.explain(error)})
    os._exit(0)  # the kernel ends the workers; a loader's own shutdown can take seconds


def _in_fork(build: Callable[[], Any], file: Path) -> dict[str, Any]:
    limit = process.patience(180)
    context = multiprocessing.get_context("fork")
    answers, answer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as scratch:
        tempfile.tempdir = os.path.abspath(scratch)
        child = context.Process(target=_profile, args=(build, file, answer))
        child.start()
        child.join(limit)
        code = child.exitcode
        child.kill()
        child.join()
    if answers.poll():
        return dict(answers.recv())
    reason = f"it took over {limit} s" if code is None else f"it crashed with exit code {code}"
    return {"outcome": "failed", "reason": reason}


def main(checkout: str, patterns: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the library prints is no answer
    sys.path.append(checkout)
    process.preload()
    from harness.workloads.cases import timed  # imports numpy, so after the thread limits

    if cases := timed(patterns):
        process.preload_library(compile_kernels=False)
    for number, (case, build) in enumerate(cases.items()):
        file = Path(f"{number}.pstats").absolute()
        print(json.dumps({"case": case, "file": str(file)} | _in_fork(build, file)), file=answers)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
