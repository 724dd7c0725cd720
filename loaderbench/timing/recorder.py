"""The one recorder of a consumer's waits for batches, at three levels of detail.

`benchmark`, `diagnose`, `compare` and the tuner ask for the batches themselves, through a Consumer.
Under `watch` and `run` the user's loop asks, and torch's patched iterators pass each request on.
Under `--fast` and `--tune` they only add their waits up.
"""

import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from loaderbench import clock
from loaderbench.loaders.introspection import datasets_in
from loaderbench.stages import Tracer, for_batch, stage, tracing
from loaderbench.timing import guard
from loaderbench.timing.lines import Sampler
from loaderbench.timing.load import Load
from loaderbench.timing.settings import LoaderSettings

MOST_LOADERS = 500  # that are told apart, which bounds the memory where a script builds ever more
NO_BATCH = object()  # what a wait gives if it ends in an error, or finds the end of an epoch

Advance = Callable[[Any], Any]  # gives an iterator's next batch


class Detail(IntEnum):
    """How much a Recorder records. Each level includes those before it."""

    WAITS = 1  # the time of each wait: benchmark, compare, --tune and --fast
    STAGES = 2  # stage timers and samples of lines, in the workers too: diagnose
    LOOP = 3  # the steps, and samples of all that lies between the waits: watch and run


@dataclass(slots=True)
class Wait:
    """The wait for one batch, or for the end of an epoch. Times are in ns."""

    position: int  # in its epoch
    start: int = 0
    end: int = 0
    starting: int = 0  # what `iter(loader)` took, before an epoch's first wait
    ends_epoch: bool = False  # the iterator had no batch left
    number: int = 0  # among all of the loader's batches
    restart: bool = False  # it includes the start of an epoch
    items: int | None = None
    bytes: int | None = None

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / 1e9


@dataclass(eq=False)
class Pass:
    """One DataLoader iterator's way through its epoch."""

    loader: "weakref.ref[Any]"
    iterator: "weakref.ref[Any]"
    began: int  # ns, at which `iter(loader)` was called
    started: int = 0  # ns, at which it returned
    position: int = 0  # of the next batch
    is_traced: bool = False  # a recorder of stages has read its settings and set up its timers
    settings: LoaderSettings = field(init=False, repr=False)
    unseen: str = ""  # why nothing inside it is timed
    order: list[str] = field(default_factory=list)  # the first indices, if it needs set_epoch

    def mark_started(self) -> None:
        self.started = clock.now_ns()


@dataclass(eq=False, kw_only=True)
class WaitTotals:
    """The sums of a loop's waits and steps, in seconds."""

    batches: int = 0
    waited: float = 0
    between: float = 0  # from a batch to the request for the next of its epoch


class WaitAdder:
    """Adds an iterator's waits to some totals. That is all of Detail.WAITS for a user's loop.

    It keeps no record of a single wait, since `--fast` must not slow even the quickest loop.
    """

    __slots__ = ("_advance", "_totals", "step_began")

    def __init__(self, advance: Advance, totals: WaitTotals) -> None:
        self._advance, self._totals = advance, totals
        self.step_began: float | None = None  # None while no step is under way

    def next(self, iterator: Any) -> Any:
        """Return the iterator's next batch."""
        totals, began, self.step_began = self._totals, self.step_began, None
        asked = clock.now()
        # With persistent workers, torch reuses an iterator that a loop has left half way.
        if began is not None and iterator._num_yielded:
            totals.between += asked - began
        batch = self._advance(iterator)
        self.step_began = given = clock.now()
        totals.batches += 1
        totals.waited += given - asked
        return batch


class Listener:
    """Hears from a Recorder what the user's own loop does. A subclass overrides what it needs."""

    def on_iterator(self, loader: Any, advance: Advance) -> Advance:
        """Hear of a new iterator, at Detail.WAITS. Return `advance`, or a WaitAdder's `next`."""
        return advance

    # The next two are heard from Detail.STAGES on. They are called unguarded, so that a listener
    # may end the script, and must guard their own work.

    def on_request(self, source: Pass, wait: Wait) -> Hashable | None:
        """Hear that a wait is about to begin. Return its loader's log, or None not to time it."""
        return None

    def on_wait(self, log: Any, source: Pass, wait: Wait, batch: Any) -> None:
        """Hear that a wait is over. The tracer holds its spans under the key `log`."""

    # The rest is heard only at Detail.LOOP.

    def on_sample(self, ns: float) -> None:
        """Take a sample that stands for so many ns. It is called in the sampler's thread."""

    def before_backward(self, loss: Any = None) -> bool:
        """Hear that a backward pass begins. Return whether `after_backward` is wanted."""
        return False

    def after_backward(self) -> None:
        """Hear that the backward pass has ended."""

    def after_update(self) -> None:
        """Hear that an optimizer has made a step."""

    def on_stream(self, stream: Any) -> None:
        """Hear that work is about to be queued on a CUDA stream."""

    def on_capture_begin(self, graph: Any) -> None:
        """Hear that the capture of a CUDA graph has begun."""

    def on_capture_end(self, graph: Any) -> None:
        """Hear that the capture of a CUDA graph has ended."""

    def on_replay(self, graph: Any) -> None:
        """Hear that a CUDA graph has been replayed."""


class Recorder:
    """Times waits for batches. From Detail.STAGES on, it owns a tracer and a sampler too."""

    # These exist from Detail.STAGES on, once `recording` has begun.
    tracer: Tracer
    sampler: Sampler
    load: Load

    def __init__(self, detail: Detail, listener: Listener | None = None) -> None:
        """Without a `listener`, it times only the waits that are given to `time`."""
        self.detail, self.listener = detail, listener
        self.traces = detail >= Detail.STAGES
        self.notes: set[str] = set()  # on how it was measured
        self.passes: list[Pass] = []  # the latest of each loader
        self._numbers: dict[int, int] = {}  # places in `passes`, by the id of `Pass.loader`
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._finalizers: list[weakref.finalize[Any, Any]] = []

    @contextmanager
    def recording(self, job: int | None = None) -> Iterator[None]:
        """Have patched iterators report here. `job` is the process that started all ranks."""
        with ExitStack() as undo:
            if self.traces:
                undo.callback(self._note_failures)
                self.load = Load(job)
                self.tracer = undo.enter_context(tracing())
                listener = self.listener if self.detail is Detail.LOOP else None
                self.sampler = Sampler(
                    self.tracer, on_tick=listener.on_sample if listener else None
                )
                undo.callback(self.sampler.stop)
                undo.callback(lambda: [finalize() for finalize in self._finalizers])
            active = of_stages if self.traces else of_waits
            active.append(self)
            try:
                yield
            finally:
                active[:] = [other for other in active if other is not self]

    def _note_failures(self) -> None:
        self.notes.update(guard.notes())
        if not of_stages:
            guard.failures.clear()  # the next measurement tries again

    def time(self, wait: Wait, advance: Callable[[], Any], key: Hashable = None) -> Any:
        """Return `advance()`, and fill in the times of `wait`. Its spans are kept under `key`."""
        wait.start = clock.now_ns()
        try:
            if not self.traces:
                return advance()
            with for_batch(key, ()), stage("wait"):
                return advance()
        except StopIteration:
            wait.ends_epoch = True
            raise
        finally:
            wait.end = clock.now_ns()

    def next(self, source: Pass, advance: Callable[[], Any]) -> Any:
        """Return the batch that a patched iterator was asked for, and tell the listener."""
        if self.listener is None:  # the request is a part of a Consumer's wait
            guard.attempt(guard.BATCHES, self.number_of, source)
            if source.unseen:
                self.notes.add(source.unseen)
            return advance()
        wait = Wait(source.position)
        if not source.position:
            wait.starting = source.started - source.began
        if (log := self.listener.on_request(source, wait)) is None:
            return advance()
        batch = NO_BATCH
        try:
            batch = self.time(wait, advance, log)
            return batch
        finally:
            self.listener.on_wait(log, source, wait, batch)

    def is_new(self, loader: Any) -> bool:
        """Return whether this is the first time that it is asked about this loader."""
        is_new = id(loader) not in self._loaders
        self._loaders[id(loader)] = loader
        return is_new

    def follow(self, iterator: Any, dataset: Any) -> None:
        """Count an iterator's workers as our load, and its dataset's package as the user's code."""
        self.load.iterators.add(iterator)
        packages = {type(part).__module__.partition(".")[0] for part in datasets_in(dataset)}
        self.sampler.packages |= packages - {"torch"}

    def on_exit(self, finalizer: "weakref.finalize[Any, Any]") -> None:
        """Call a finalizer when the recording ends, unless it has run by then."""
        self._finalizers = [*(one for one in self._finalizers if one.alive), finalizer]

    def number_of(self, source: Pass) -> int | None:
        """Store a pass as its loader's latest, and return that loader's place in `passes`.

        It is None once there are too many loaders.
        """
        key = id(source.loader)  # Python has one such reference for an object
        if key not in self._numbers:
            if (number := self._predecessor_of(source)) is not None:
                del self._numbers[id(self.passes[number].loader)]
            elif (number := len(self.passes)) == MOST_LOADERS:
                self.notes.add(f"Only the first {MOST_LOADERS} loaders were looked at.")
                return None
            self._numbers[key] = number
        number = self._numbers[key]
        self.passes[number : number + 1] = [source]
        return number

    def _predecessor_of(self, source: Pass) -> int | None:
        """Find a like loader that is gone, so that one built anew for each epoch counts as one."""
        for number, old in enumerate(self.passes):
            if old.settings == source.settings and old.loader() is None and old.iterator() is None:
                return number
        return None


# Every recorder of waits alone hears of each iterator. Of those that trace, only the latest does.
of_waits: list[Recorder] = []
of_stages: list[Recorder] = []
on_demand: Callable[[], object] | None = None  # may start one, in a process that begins to train
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=of_stages.clear)  # their samplers stay behind


def current() -> Recorder | None:
    """Return the recorder that traces now, and start one on demand if there is none."""
    if not of_stages and on_demand:
        on_demand()
    return begun()


def begun() -> Recorder | None:
    """Return the recorder that traces now, without starting one."""
    return of_stages[-1] if of_stages else None
