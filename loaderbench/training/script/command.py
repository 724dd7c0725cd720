"""The process of `run` itself: it runs the script, and reports on the whole job."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from loaderbench.loaders.cache import store
from loaderbench.terminal import printable
from loaderbench.timing import guard
from loaderbench.timing.caches import cache_uses
from loaderbench.training.script import caching, process
from loaderbench.training.script.execution import INTERRUPTED, Script
from loaderbench.training.script.job import PATIENCE, TrainingJob, siblings, wait_until
from loaderbench.training.script.options import RunOptions, inherited

if TYPE_CHECKING:
    from loaderbench.timing.watch.result import Diagnoses

_NOTHING = (
    "no torch DataLoader gave a batch, and there was no backward pass or optimizer step, so "
    "nothing was measured. Name the function that loads a batch with --source NAME, or use "
    "`loaderbench loader FILE.py:NAME`."
)
_NEVER_CALLED = (
    "--cache {} had no effect, as neither the script nor its ranks called anything of that name. "
    "Name a function, Class.method, or a dataset's class, as its `def` or `class` line does."
)


def run_script(argv: list[str], is_module: bool, options: RunOptions) -> NoReturn:
    """Run the script in this process while its job is watched, report, and exit as it did."""
    script, pid = Script.prepare(argv, is_module), os.getpid()
    if options.cached:
        store.of_the_job()  # this process outlasts the ranks, and reads their totals
    expected = 1 if inherited() else siblings()
    launcher = os.getppid() if expected > 1 else pid
    job = TrainingJob.open(launcher)
    job.mark("root")
    options = replace(options, folder=str(job.folder), launcher=launcher, root=pid)
    options.pass_on()
    root = _Root(process.enter(options), job, expected)
    status = script.status(root.was_cut)
    if os.getpid() == pid:  # and not a child that the script has forked
        status = root.end(status)
    sys.exit(status)


class _Root:
    """The process of `run` itself, which gathers the job's results and prints the report."""

    def __init__(self, own: process.WatchedProcess, job: TrainingJob, expected: int) -> None:
        """`expected` is how many processes of `run` a launcher has started for this job."""
        self._own, self._job, self._expected = own, job, expected
        self._is_cut = self._has_reported = self._has_measured = self._has_shown = False
        self._trainers: set[int] = set()
        self._lock = threading.Lock()
        own.on_interval, own.on_signal = self._report_so_far, self._conclude
        if own.options.watches:
            guard.attempt(process.REPORTING, own.serve)
        if own.options.batches:
            signal.signal(signal.SIGURG, self._end_the_script)  # which no script has a use for

    def was_cut(self) -> bool:
        """Say whether `--batches` has ended the script."""
        return self._is_cut or bool(self._own.run and self._own.run.was_cut)

    def _end_the_script(self, *_: object) -> None:
        """Exit the script, on the signal by which a spawned rank says that it has its batches."""
        if not (self.was_cut() or self._own.is_finished):
            self._is_cut = True
            sys.exit()

    def end(self, status: Any) -> Any:
        """Report on the job after the script ended with `status`, and return our exit status."""
        if status == INTERRUPTED and self._own.run:
            self._own.run.interrupted()
        has_failed = bool(guard.failures)
        self._own.stop_watching()
        if not self._own.options.watches:
            if self._own.options.fast and "torch" not in sys.modules and not status:
                print("loaderbench: --fast found no torch in this process.", file=sys.__stderr__)
            return self._leave(status)
        try:
            if not status:
                self._wait_for_ranks()
            guard.attempt(process.REPORTING, self._conclude)
            if self.was_cut():
                self._end_other_ranks()
        finally:
            self._own.stop_serving()
        if self._has_measured or has_failed or guard.failures:
            return self._after_caching(status) if self._has_shown else status
        print(f"loaderbench: {_NOTHING}", file=sys.__stderr__)
        return status or 2

    def _leave(self, status: Any) -> Any:
        """Leave the job without a report, and return our exit status.

        The last process to leave says what the cache did, and removes the job's folder.
        """
        self._job.mark("done")
        if self._job.running("root") or not self._job.claim("report"):
            return status
        self._job.remove()
        for use in cache_uses():
            print(printable(str(use)), file=sys.__stderr__)
        return self._after_caching(status)

    def _after_caching(self, status: Any) -> Any:
        """Return our exit status, which is 2 if a script that passed never called a --cache."""
        called = [use.name for use in cache_uses()]
        unused = [] if status else caching.never_called(self._own.options.cached, called)
        for name in unused:
            print(f"loaderbench: {printable(_NEVER_CALLED.format(name))}", file=sys.__stderr__)
        return 2 if unused else status

    def _wait_for_ranks(self) -> None:
        """Wait for the ranks that the script started, as Python would at its exit.

        After `--batches` has ended the script, the wait is limited, since one rank may be waiting
        for the others for ever.
        """
        for child in multiprocessing.active_children():
            if child.pid in self._own.spawned and not child.daemon:
                child.join(PATIENCE if self.was_cut() else None)
                child.kill()
        if self._expected == 1:
            wait_until(lambda: not self._job.running("trains"), PATIENCE / 2)

    def _end_other_ranks(self) -> None:
        """Kill the ranks below this process, and their workers.

        Lightning starts the script again for each rank, and leaves them to end by themselves.
        """
        with suppress(psutil.Error, OSError):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if child.pid in self._trainers:
                        for each in [child, *child.children(recursive=True)]:
                            each.kill()

    def _conclude(self) -> None:
        """Publish this process's result. If it is the last of `run` to end, report on all."""
        with self._lock:
            if self._has_reported:
                return
            self._has_reported, job = True, self._job
            self._own.finish()
            self._trainers = job.marked("trains")
            self._has_measured = self._expected > 1  # the one that reports will know better
            wait_until(
                lambda: len(job.marked("root")) >= self._expected or not job.folder.is_dir(),
                PATIENCE,
            )
            if job.running("root") or not job.claim("report"):
                return
            try:
                job.claim(process.ASKED)
                wait_until(lambda: not job.running("trains"), PATIENCE / 2)
                self._has_measured = bool(runs := self._results())
                if runs:
                    self._show(runs, is_final=True)
                    self._has_shown = True
            finally:
                job.remove()

    def _report_so_far(self) -> None:
        """Publish a result for `--every`. The process with the lowest id prints the verdict."""
        with self._lock:
            if not self._has_reported:
                self._own.publish()
                is_first = os.getpid() < min(self._job.running("root"), default=os.getpid() + 1)
                if is_first and (runs := self._results()):
                    self._show(runs, is_final=False)

    def _results(self) -> "list[Diagnoses]":
        """Return every process's result. Ours is taken from memory, which saves imports."""
        own = [self._own.run.result()] if self._own.run else []
        runs = [run for run in own if run.loaders or run.loop]
        if files := [file for file in self._job.results() if file != self._job.own_result]:
            from loaderbench.training.script.saved import in_order, read

            runs = in_order([*runs, *map(read, files)])
        return runs

    def _show(self, runs: "list[Diagnoses]", is_final: bool) -> None:
        """Print the whole report, or only the verdict so far, and write the page if asked to."""
        from loaderbench.timing.watch.text import job_text, verdict_text

        if is_final:
            with suppress(OSError, ValueError, RuntimeError):
                sys.stdout.flush()
        text = job_text(runs) if is_final else f"loaderbench, so far:\n{verdict_text(runs)}"
        with suppress(OSError, ValueError):  # the terminal has gone
            print(f"\n{text}\n", end="", file=sys.__stderr__, flush=True)
        if file := self._own.options.html:
            from loaderbench.training.script.page import write_page

            with process.saving(file):
                write_page(runs, Path(file))
