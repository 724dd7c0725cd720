"""One process of a watched job: `run` itself, or any Python that the script starts or forks.

Its hooks go in once it has imported torch. It is watched from its first batch or step, so that a
process that never trains pays next to nothing.
"""

import atexit
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loaderbench import clock
from loaderbench.importing import once_imported
from loaderbench.timing import guard
from loaderbench.training.script import caching, endings
from loaderbench.training.script.options import RunOptions, inherited

if TYPE_CHECKING:
    from loaderbench.timing.watch.run import Run
    from loaderbench.training.script.job import TrainingJob

WATCHING, REPORTING = "watching the training", "reporting"
ASKED = "results"  # claimed once the job wants them, whether its processes have ended or not
_POLL = 0.2  # seconds between two checks of what the job asks: too short for a user to notice
_LAST_REPORT = 20  # seconds for the report after a signal. Schedulers often kill after 30

_hooks = ExitStack()  # which stay for as long as the process
_current: "WatchedProcess | None" = None


class WatchedProcess:
    """Watches the training in this process, and hands its result to the job."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.run: Run | None = None
        self.on_interval: Callable[[], object] | None = None
        self.on_signal: Callable[[], object] = self.finish
        self.is_finished = False
        self.spawned: set[int | None] = set()  # the ranks that it started with torch's `spawn`
        self._pid = os.getpid()
        self._lock, self._watching = threading.RLock(), ExitStack()
        self._file: Path | None = None
        self._serving: threading.Thread | None = None
        self._leaves = False

    @property
    def job(self) -> "TrainingJob":
        from loaderbench.training.script.job import TrainingJob

        return TrainingJob(Path(self.options.folder))

    @property
    def is_root(self) -> bool:
        """Return whether this is the process of the `run` command itself."""
        return self.options.root == self._pid

    def begin(self) -> None:
        """Start to watch, at this process's first batch or step."""
        from loaderbench.timing.watch.run import Run

        with self._lock:
            if self.run or self.is_finished or _is_a_loaders_worker():
                return
            options = self.options
            run = Run(options.batches or math.inf, options.sources, options.launcher)
            run.suppose_rank(*_rank())
            self.run = self._watching.enter_context(run.watching(threading.main_thread()))
            self.job.mark("trains")
            if not self.is_root:
                _at_exit(self._end)
                self.serve()

    def serve(self) -> None:
        """Start a thread that reports at intervals, on a signal, and when the job asks."""
        self._serving = threading.Thread(target=self._serve, name=clock.OUR_THREADS, daemon=True)
        self._serving.start()
        endings.listen()

    def _serve(self) -> None:
        every = self.options.every or math.inf
        due = clock.monotonic() + every
        while not self._leaves:
            if number := endings.heard(min(_POLL, max(0, due - clock.monotonic()))):
                self._report_and_obey(number)
            elif not self.is_root and guard.attempt(REPORTING, self.job.is_claimed, ASKED):
                guard.attempt(REPORTING, self._answer)
            elif clock.monotonic() >= due:
                guard.attempt(REPORTING, self.on_interval or self.publish)
                due = clock.monotonic() + every

    def _report_and_obey(self, signal_number: int) -> None:
        """Report on the run so far, and then let a signal act, even if the report is stuck."""
        deadline = threading.Timer(_LAST_REPORT, endings.act, [signal_number])
        deadline.daemon = True
        with suppress(RuntimeError):  # no thread is left
            deadline.start()
        try:
            if self.run:
                self.run.interrupted()
            guard.attempt(REPORTING, self.on_signal)
        finally:
            endings.act(signal_number)
            deadline.cancel()
            self._leaves = True

    def stop_serving(self) -> None:
        """Let the reporting thread end. A signal that has come acts first."""
        endings.stop_listening()
        if number := endings.heard(0):
            if self._serving:
                self._serving.join()
            endings.act(number)
        self._leaves = True

    def _answer(self) -> None:
        """Hand over the result, which the job has asked for while this process runs."""
        self.publish()
        self.job.mark("done")

    def publish(self) -> None:
        """Hand the result so far to the job, and save it."""
        from loaderbench.folders import write_atomically, write_named_file

        with self._lock:
            if self.run is None:
                return
            result = self.run.result()
            if not (result.loaders or result.loop):
                return
            text = json.dumps(result.to_dict(), indent=1) + "\n"
            if self.job.folder.is_dir():
                with saving("the result for the job"):
                    write_atomically(self.job.own_result, text)
            if self.options.save:
                self._file = self._file or self._file_for(result.process.rank)
                with saving(str(self._file)):
                    write_named_file(self._file, text)

    def _file_for(self, rank: int | None) -> Path:
        """Choose the file that `--save FILE` means for this process.

        It is FILE for rank 0 or a process alone, and else FILE-N, FILE-main or FILE-process-PID.
        """
        file, job = Path(self.options.save or ""), self.job
        is_alone = rank is None and job.marked("trains") <= {self._pid}
        if (rank == 0 or is_alone) and job.claim("file"):
            return file
        name = "main" if self.is_root and rank is None else str(rank)
        if name == "None" or not job.claim(f"file-{name}"):
            name = f"process-{self._pid}"
        return file.with_stem(f"{file.stem}-{name}")

    def stop_watching(self) -> None:
        with self._lock:
            if not self.is_finished:
                self.is_finished = True
                guard.attempt(WATCHING, self._watching.close)

    def finish(self) -> None:
        """Hand over the last result, and tell the job that this process is done."""
        guard.attempt(REPORTING, self.publish)
        self.job.mark("done")

    def _end(self) -> None:
        """Stop watching and report, at the exit of a process that the script started."""
        if self._pid != os.getpid() or self.is_finished:
            return
        self.stop_watching()
        self.finish()
        self.stop_serving()
        parent = sys.modules["multiprocessing"].parent_process()
        if self.run and self.run.was_cut and parent and parent.pid == self.options.root:
            os.kill(parent.pid, signal.SIGURG)  # the script may be waiting for a result


class saving(suppress):
    """Turns an OSError into a message, so that a full disk costs only the file being saved."""

    def __init__(self, what: str) -> None:
        super().__init__(OSError)
        self._what = what

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if isinstance(error, OSError):
            print(f"loaderbench: cannot save {self._what}: {error.strerror}.", file=sys.__stderr__)
        return super().__exit__(kind, error, traceback)


def join() -> None:
    """Make a Python that is just starting one of the job's, if a job's options were passed down."""
    if options := inherited():
        enter(options)
        if "--multiprocessing-fork" in sys.orig_argv:
            _offer_stack()


def enter(options: RunOptions) -> WatchedProcess:
    """Make this process one of the job's."""
    global _current
    is_first, _current = _current is None, WatchedProcess(options)
    if is_first:
        _hooks.enter_context(once_imported("torch", _hook))
        os.register_at_fork(after_in_child=_forked)
        atexit.register(_hooks.close)
    if options.cached:
        caching.install(options.cached, options.cache_limit)
    if options.sources and _current.is_root:  # such a loop may have no batch and no step to hear of
        _hooks.enter_context(once_imported("numpy", _begin))
    return _current


def _hook() -> None:
    """Patch torch, which has just been imported. A fault in that does not reach the script."""
    guard.attempt(WATCHING, _install)


def _install() -> None:
    """Patch torch for `--fast` and for watching, as far as the options ask for them."""
    assert _current
    if _current.options.fast:
        from loaderbench.training.script import fast

        _hooks.enter_context(fast.speeding_up(_at_exit, _current.options.root))
    if _current.options.watches:
        from loaderbench.timing import helpers, patches, recorder

        _hooks.enter_context(patches.for_recording(recorder.Detail.LOOP))
        recorder.on_demand, helpers.folder = _begin, _current.job.folder
        patches.tell_of_spawned_ranks(_note_spawned_ranks, _hooks)


def _note_spawned_ranks(processes: list[Any]) -> None:
    if _current:
        _current.spawned.update(process.pid for process in processes)


def _begin() -> None:
    """Start to watch this process, unless it has finished."""
    if _current and not _current.is_finished:
        guard.attempt(WATCHING, _current.begin)


def _forked() -> None:
    """Give a forked child a WatchedProcess of its own, in place of its parent's."""
    global _current
    if _current and not _current.is_finished:
        _current = WatchedProcess(_current.options)
        _offer_stack()


def _offer_stack() -> None:
    """Publish this child's stack until it trains itself, as its parent may be waiting for it."""
    process = _current
    if not (process and process.options.watches):
        return

    def publish() -> None:
        assert process
        clock.sleep(_POLL)  # by then, a DataLoader's worker shows as one
        if not _is_a_loaders_worker():
            from loaderbench.timing import helpers

            helpers.folder = Path(process.options.folder)
            with suppress(OSError):  # the job is over
                helpers.publish(lambda: process.run is None)

    with suppress(RuntimeError):  # no thread is left
        threading.Thread(target=publish, name=clock.OUR_THREADS, daemon=True).start()


def _is_a_loaders_worker() -> bool:
    return bool(getattr(sys.modules.get("torch.utils.data"), "get_worker_info", bool)())


def _at_exit(call: Callable[[], None]) -> None:
    """Make a call at exit, also in a child of multiprocessing, which skips `atexit`."""
    import multiprocessing.util

    atexit.register(call)
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, call, exitpriority=100)


def _rank() -> tuple[int | None, int]:
    """Return this process's rank and the number of ranks, as its launcher gave them."""
    import multiprocessing

    started: Any = multiprocessing.current_process()
    if (
        getattr(getattr(started, "_target", None), "__module__", "")
        == "torch.multiprocessing.spawn"
    ):
        return started._args[1], 1
    for rank, ranks in (
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ):
        with suppress(KeyError, ValueError):
            return int(os.environ[rank]), int(os.environ.get(ranks, 1))
    return None, 1
