"""Stage timers. They do nothing unless a tracer is active."""

import functools
import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from loaderbench import clock

Function = TypeVar("Function", bound=Callable[..., Any])
StagePath = tuple[str, ...]  # a stage's name, after those of the stages around it
Row = tuple[int, str, str]  # process id, process name, thread name
Span = tuple[StagePath, int, int, Row]  # with its start and end in ns, on all processes' clock
Open = tuple[object, StagePath, Hashable, int]  # a stage under way: owner, path, batch key, start

# These bound the memory of a tracer, however many spans it sees.
MAX_SPANS = 1000  # spans of one batch that are kept for a trace. The totals count all
MAX_STAGES = 256  # names of stages, which a user may make up for every item
MAX_BATCHES = 256  # batches that nobody has taken yet; more than a loader usually prefetches


class SpanLog:
    """Holds what one batch took: the total of each stage in ns, and the latest spans."""

    def __init__(self) -> None:
        self.totals: dict[StagePath, int] = {}
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self.facts: deque[Any] = deque(maxlen=MAX_SPANS)  # what else was seen, such as a sample
        self.overhead = 0  # ns of the consumer's wait that went into keeping this log

    def add(self, path: StagePath, start: int, end: int, row: Row) -> None:
        """Record that the stage `path` ran from `start` to `end`, in the thread `row`."""
        totals = self.totals
        if path in totals:
            totals[path] += end - start
        elif len(totals) < MAX_STAGES or (len(path) == 1 and len(totals) < 2 * MAX_STAGES):
            totals[path] = end - start  # outermost stages end last, so room is kept for them
        self.spans.append((path, start, end, row))

    def merge(self, other: "SpanLog") -> None:
        """Add all that another log holds to this one."""
        for path, total in other.totals.items():
            if path in self.totals or len(self.totals) < 4 * MAX_STAGES:
                self.totals[path] = self.totals.get(path, 0) + total
        self.spans.extend(other.spans)
        self.facts.extend(other.facts)
        self.overhead += other.overhead


class _Thread(threading.local):
    """Holds the stages that are open, for each thread apart. Each enters itself in `everyones`."""

    def __init__(self, process: str, everyones: dict[int, tuple[int, list[Open]]]) -> None:
        self.row: Row = (os.getpid(), process, threading.current_thread().name)
        self.open: list[Open] = [(None, (), None, 0)]  # innermost last
        everyones[threading.get_ident()] = threading.get_native_id(), self.open

    @property
    def path(self) -> StagePath:
        """Name the stages that are open now, the outermost first."""
        return self.open[-1][1]

    def close(self, owner: object) -> Open | None:
        """Remove and return the open stage of `owner`, or None if it began before the tracer.

        It need not be the innermost, since generators close stages out of order.
        """
        for index in range(len(self.open) - 1, 0, -1):
            if self.open[index][0] is owner:
                return self.open.pop(index)
        return None


class Tracer:
    """Keeps a log for each batch key. Spans outside any `for_batch` are under the key None."""

    def __init__(self, process: str = "main") -> None:
        self.logs: dict[Hashable, SpanLog] = {}
        self.threads: dict[int, tuple[int, list[Open]]] = {}  # with the system's id for each
        self.thread = _Thread(process, self.threads)
        self.lock = threading.RLock()

    def take(self, key: Hashable = None) -> SpanLog:
        """Remove and return what has been recorded for a batch."""
        with self.lock:
            return self.logs.pop(key, None) or SpanLog()

    def merge(self, log: SpanLog) -> None:
        """Add what was recorded elsewhere to the calling thread's batch."""
        with self.lock:
            self.log(self.thread.open[-1][2]).merge(log)

    def log(self, key: Hashable) -> SpanLog:
        """Return a batch's log, and drop the oldest that nobody took. Hold the lock meanwhile."""
        if key not in self.logs:
            self.logs[key] = SpanLog()
            for oldest in [key for key in self.logs if key is not None][:-MAX_BATCHES]:
                del self.logs[oldest]
        return self.logs[key]


active: Tracer | None = None


_nested: list[Tracer] = []


def activate(new: Tracer | None) -> None:
    """Send this process's spans to `new`."""
    global active
    active = new


def _forget() -> None:
    """Stop tracing in a forked child, which would fill a copy that nobody reads.

    It might also inherit the tracer's lock while that is held.
    """
    _nested.clear()
    activate(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


@contextmanager
def tracing() -> Iterator[Tracer]:
    """Record the stages of every thread of this process."""
    _nested.append(new := Tracer())
    activate(new)
    try:
        yield new
    finally:
        _nested[:] = [other for other in _nested if other is not new]
        activate(_nested[-1] if _nested else None)


class stage:
    """Time a block or a function under a name, for `harness.diagnose`. Stages nest.

    with stage("decode"): ...

    @stage("augment")
    def augment(image): ...
    """

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f'a stage needs a name, as in stage("decode"), not {name!r}')
        self.name = name

    def __enter__(self) -> None:
        if tracer := active:
            opened = tracer.thread.open
            _, path, key, _ = opened[-1]
            opened.append((self, path + (self.name,), key, clock.now_ns()))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        tracer = active
        if tracer is None:
            return
        end = clock.now_ns()
        thread = tracer.thread
        opened = thread.open
        entry = opened.pop() if opened[-1][0] is self else thread.close(self)
        if entry is not None:
            _, path, key, start = entry
            try:
                # The usual case of SpanLog.add, without the call and the lock, which cost a fifth
                # of a span. The GIL is not released before the append returns.
                log = tracer.logs[key]
                log.totals[path] += end - start
                log.spans.append((path, start, end, thread.row))
            except KeyError:
                with tracer.lock:
                    tracer.log(key).add(path, start, end, thread.row)

    def __call__(self, function: Function) -> Function:
        """Decorate a function or a generator, so that its work is timed as this stage."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            # A generator works when it is asked for an item, not when it is called.
            items = function(*args, **kwargs)
            resume, value = items.send, None
            while True:
                try:
                    with self:
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, value = items.send, (yield item)
                except GeneratorExit:
                    items.close()
                    raise
                except BaseException as thrown:
                    resume, value = items.throw, thrown

        timed = generate if inspect.isgeneratorfunction(function) else call
        return cast(Function, functools.wraps(function)(timed))


class for_batch:
    """Tie the calling thread's spans to a batch, which its consumer then has to `claim`.

    With `path`, they lie under those stages and not under the ones that are open.
    """

    __slots__ = ("key", "path")

    def __init__(self, key: Hashable, path: StagePath | None = None) -> None:
        self.key, self.path = key, path

    def __enter__(self) -> None:
        if tracer := active:
            opened = tracer.thread.open
            opened.append((self, opened[-1][1] if self.path is None else self.path, self.key, 0))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if tracer := active:
            tracer.thread.close(self)


def claim(key: Hashable) -> None:
    """Count what threads recorded under `key` for the batch that this thread is waiting for."""
    if tracer := active:
        tracer.merge(tracer.take(key))
