"""cProfile over a callable and the threads and forked workers that serve it.

    with Profiler() as profiler:      # before any worker or thread starts
        batches = iter(loader)
        profile = profiler.run(lambda: next(batches))
    changes(other.own_times(), profile.own_times())

A thread that outlives the run stays slow, so use a process that ends afterwards.
"""

import cProfile
import marshal
import multiprocessing.util
import os
import pstats
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from loaderbench import clock
from loaderbench.gate.verdicts import TimeChange

Function = tuple[str, int, str]  # file, line, name
Row = tuple[Function, Any]  # a part of the function's entry in a .pstats file
# An idle consumer or worker spends its time in these. That is the effect of a cost, not a cost.
WAITS = re.compile(
    r"'(acquire|__enter__)' of '_(thread|multiprocessing)\.|'poll' of 'select\.|select\.select"
    r"|'get' of '_queue\.|posix\.waitpid|'(_accept|recvmsg)' of '_socket\."
)
PIPE_READ = "multiprocessing/connection.py", "Connection._recv"  # waits in posix.read
POLL_SECONDS = 0.005  # between two checks for a worker's answer, which usually comes at once
ANSWER_SECONDS = 30  # a worker answers only when the native call that it is in has returned


@dataclass(frozen=True)
class CallProfile:
    """A profile in wall time, summed over threads and processes.

    Files are named as they are imported.
    """

    stats: dict[Function, Any]  # as in a .pstats file
    calls: int  # of the profiled callable

    def own_times(self) -> dict[str, float]:
        """Return the seconds in each function itself for one call, slowest first, less waits.

        The names hold no folder and no line number, so they match between checkouts.
        """
        times: dict[str, float] = {}
        for (file, _, name), (_, _, own, _, callers) in self.stats.items():
            if "posix.read" in name:
                own = sum(edge[2] for caller, edge in callers.items() if caller[::2] != PIPE_READ)
            if not WAITS.search(name):
                label = name if file == "~" else f"{file}:{name}"
                times[label] = times.get(label, 0.0) + own / self.calls
        return dict(sorted(times.items(), key=lambda item: -item[1]))

    def save(self, file: Path) -> None:
        file.write_bytes(marshal.dumps(self.stats))


def changes(
    before: Mapping[str, float], after: Mapping[str, float], limit: int = 10
) -> list[TimeChange]:
    """Return the functions that differ most between two `own_times`, largest difference first."""
    names = {*before, *after}
    found = [TimeChange(name, before.get(name, 0.0), after.get(name, 0.0)) for name in names]
    found.sort(key=lambda change: (-abs(change.after - change.before), change.function))
    return [change for change in found[:limit] if change.after != change.before]


class Profiler:
    """Follows the threads and workers that start inside its `with`, for one `run`."""

    def __enter__(self) -> "Profiler":
        self._scratch = tempfile.TemporaryDirectory(prefix="profile-")
        self._folder = Path(self._scratch.name)
        self._profiles: list[cProfile.Profile] = []
        self._recording, self._open = False, True
        multiprocessing.util.register_after_fork(self, Profiler._in_worker)
        self._previous = threading.getprofile()
        threading.setprofile(self._in_thread)
        return self

    def __exit__(self, *_: object) -> None:
        threading.setprofile(self._previous)
        self._open = False
        self._scratch.cleanup()

    def run(
        self,
        call: Callable[[], object],
        seconds: float = 0.5,
        prepare: Callable[[], object] | None = None,
        burst: int = 1,
    ) -> CallProfile:
        """Profile bursts of calls for `seconds`. `prepare` runs before each call, unprofiled."""
        own, calls, deadline = cProfile.Profile(), 0, clock.now() + seconds
        self._profiles.append(own)
        self._switch(True)
        try:
            while not calls or calls % burst or clock.now() < deadline:
                if prepare:
                    prepare()
                _attach(own)
                try:
                    call()
                finally:
                    sys.setprofile(None)
                    own.disable()
                calls += 1
        finally:
            workers = self._switch(False)
        rows = self._own_rows()
        deadline = clock.now() + ANSWER_SECONDS
        for worker in workers:
            while worker.is_alive() and (self._folder / f"{worker.pid}.follows").exists():
                if clock.now() > deadline:
                    raise TimeoutError(f"worker {worker.pid} did not hand over its profile")
                clock.sleep(POLL_SECONDS)
        for file in self._folder.glob("*.done"):
            rows += marshal.loads(file.read_bytes())
        return CallProfile(_summed(rows), calls)

    def _switch(self, recording: bool) -> list[Any]:
        """Tell threads and workers to start or stop recording, and return the workers."""
        self._recording = recording
        (self._folder / ("started" if recording else "stopped")).touch()
        workers: list[Any] = multiprocessing.active_children()
        for worker in workers:
            os.kill(worker.pid, signal.SIGURG)  # ignored by a process that does not follow us
        return workers

    def _in_thread(self, *_: object) -> None:
        """Start profiling the calling thread, if a run is under way."""
        if not self._open:
            sys.setprofile(None)
        elif self._recording:
            self._profiles.append(profile := cProfile.Profile())
            _attach(profile)

    def _in_worker(self) -> None:
        """Have a newly forked worker record when it is told to, and leave its profile in a file."""
        if not self._open:
            return
        sys.setprofile(None)
        self._profiles, self._recording = [], False
        follows = self._folder / f"{os.getpid()}.follows"

        def hand_over() -> None:
            """Stop recording, and write this worker's profile for its parent."""
            sys.setprofile(None)
            signal.signal(signal.SIGURG, signal.SIG_IGN)
            self._recording = False
            if follows.exists():
                follows.write_bytes(marshal.dumps(self._own_rows()))
                follows.rename(follows.with_suffix(".done"))

        def obey(*_: object) -> None:
            """Start or stop, as the marker files in the shared folder say."""
            if (self._folder / "stopped").exists():
                hand_over()
            elif (self._folder / "started").exists() and not self._recording:
                self._recording = True
                self._in_thread()

        follows.touch()
        multiprocessing.util.Finalize(None, hand_over, exitpriority=100)
        signal.signal(signal.SIGURG, obey)
        obey()

    def _own_rows(self) -> list[Row]:
        return [row for profile in self._profiles for row in _rows(profile)]


def _attach(profile: Any) -> None:
    """Profile the calling thread, and no other."""
    if sys.version_info < (3, 12):
        profile.enable()
        return

    # From 3.12 on, `enable` puts the calls of all threads on one stack, which garbles their times.
    def forward(frame: FrameType, event: str, function: object) -> None:
        if event == "call":
            profile._pystart_callback(frame.f_code, 0)
        elif event == "return":
            profile._pyreturn_callback(frame.f_code, 0, None)
        elif event == "c_call":
            profile._ccall_callback(frame.f_code, 0, function, None)
        else:
            profile._creturn_callback(frame.f_code, 0, function, None)

    sys.setprofile(forward)


def _rows(profile: cProfile.Profile) -> Iterator[Row]:
    """Yield a profile's entries as `create_stats` would, with names that hold in any checkout."""
    profile.disable()  # closes the calls that are under way
    entries = profile.getstats()
    folders = sorted((os.path.join(os.path.abspath(path), "") for path in sys.path), key=len)

    def label(code: Any) -> Function:
        if isinstance(code, str):
            return "~", 0, re.sub(r" at 0x\w+", "", code)
        folder = next((path for path in folders[::-1] if code.co_filename.startswith(path)), "")
        return (
            code.co_filename.removeprefix(folder),
            code.co_firstlineno,
            getattr(code, "co_qualname", code.co_name),
        )

    ours = label(_rows.__code__)[0]
    for entry in entries:
        name = label(entry.code)
        if entry.callcount and name[0] != ours and "sys.setprofile" not in name[2]:
            calls, outer, own, total = _counts(entry)
            yield name, (outer, calls, own, total, {})
            for call in entry.calls or ():
                yield label(call.code), (0, 0, 0, 0, {name: _counts(call)})


def _counts(entry: Any) -> tuple[int, int, float, float]:
    """Return an entry's calls, its calls less recursive ones, its own time and its total time."""
    return entry.callcount, entry.callcount - entry.reccallcount, entry.inlinetime, entry.totaltime


def _summed(rows: list[Row]) -> dict[Function, Any]:
    """Add up the rows of each function, in the form of a .pstats file."""
    stats: dict[Function, Any] = {}
    for name, row in rows:
        earlier = stats.get(name, (0, 0, 0, 0, {}))
        stats[name] = pstats.add_func_stats(earlier, row)  # type: ignore[attr-defined]
    return {name: row for name, row in stats.items() if row[1]}  # not those that we left out
