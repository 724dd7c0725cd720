"""Making each iterator of a DataLoader report to the recorders, however deeply it is wrapped.

To be traced, an iterator gets a subclass of its own class. No loader is changed, and no random
number is drawn.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from loaderbench import clock, stages
from loaderbench.loaders.epoch import Epoch
from loaderbench.stages import stage
from loaderbench.timing import guard, recorder, workers
from loaderbench.timing.probes import Probes
from loaderbench.timing.recorder import Advance, Pass, Recorder
from loaderbench.timing.settings import settings_of

_OTHER_TORCH = (
    "The internals of this torch differ from those that the timers know, so only the consumer's "
    "side was measured."
)
_OTHER_ITERATOR = "{} makes its batches in its own way, so only the consumer's side was measured."
_TOO_LATE = (
    "The loader's workers had started before, so only the consumer's side was measured. Begin "
    "before the loader does, and give the DataLoader itself, not an iterator over it."
)
_REMEMBERED_DRAWS = 16  # from an epoch's sampler. Two shuffled epochs differ long before that


def adopt_new(iterator: Any, loader: Any, began: int, patch_worker: Callable[[], None]) -> None:
    """Make an iterator report, before it has made its fetcher or started its workers.

    `began` is the ns at which it was asked for. A spawned worker calls `patch_worker` first.
    """
    asked = clock.now_ns()
    if not (tracing := recorder.current()):
        return
    source = Pass(weakref.ref(loader), weakref.ref(iterator), began)
    source.began += clock.now_ns() - asked  # the recorder may only just have started
    _trace(iterator, loader, source, tracing)
    _adopt(iterator, source)
    is_first_epoch = tracing.is_new(loader)
    if not (isinstance(iterator, Epoch) or source.unseen or guard.STAGES in guard.failures):
        iterator._collate_fn = workers.Collate(
            inner=iterator._collate_fn,
            ticks=tracing.sampler.ticks,
            packages=set(tracing.sampler.packages),
            compare=is_first_epoch,
            has_init=loader.worker_init_fn is not None,
            patch_worker=patch_worker,
            started=None if loader.num_workers else source.mark_started,
        )


def add_up_waits(iterator: Any, loader: Any, advance: Advance) -> None:
    """Have each recorder of waits alone time a new iterator, whose own `__next__` is `advance`."""
    for timing in recorder.of_waits:
        if timing.listener and hasattr(iterator, "_num_yielded"):  # a WaitAdder reads that
            advance = iterator._timed_advance = timing.listener.on_iterator(loader, advance)


def adopt_old(iterator: Any) -> bool:
    """Make an iterator report that is under way already. Return False if no recorder traces."""
    if not recorder.current():
        return False
    loader = getattr(iterator, "_loader", iterator)  # torch's iterators do not keep theirs
    _adopt(iterator, Pass(weakref.ref(loader), weakref.ref(iterator), clock.now_ns()))
    return True


def _adopt(iterator: Any, source: Pass) -> None:
    iterator._pass = source
    kind: Any = type(iterator)
    iterator.__class__ = _reporting(kind)
    source.mark_started()


def _trace(iterator: Any, loader: Any, source: Pass, tracing: Recorder) -> None:
    """Read an iterator's settings, find out whether timers fit into it, and follow its workers."""
    source.settings = settings_of(loader)
    kind = type(iterator)
    if isinstance(iterator, Epoch):
        probes = Probes(loader.dataset)
        probes.__enter__()
        tracing.on_exit(weakref.finalize(iterator, probes.__exit__))
    elif not kind.__module__.startswith(("torch.", "torchdata.")):
        source.unseen = _OTHER_ITERATOR.format(kind.__name__)  # it might look into a TimedBatch
    elif not hasattr(iterator, "_collate_fn"):
        source.unseen = _OTHER_TORCH
    if hasattr(loader, "uses_threads"):
        tracing.notes.add(f"{type(loader).__name__} loaded with {loader.describe_workers()}.")
    tracing.follow(iterator, getattr(loader, "dataset", getattr(iterator, "_dataset", None)))
    source.is_traced = True


def _recorder_for(iterator: Any) -> Recorder | None:
    """Return the recorder that traces now. An iterator that is older gets its timers first."""
    tracing, source = recorder.current(), iterator._pass
    if tracing and not source.is_traced:
        _trace(iterator, getattr(iterator, "_loader", iterator), source, tracing)
        if hasattr(iterator, "_dataset_fetcher") and not source.unseen:
            workers.time_fetcher(iterator._dataset_fetcher, Probes(iterator._dataset))
        elif not isinstance(iterator, Epoch):
            source.unseen = source.unseen or _TOO_LATE
    return tracing


@cache
def _reporting(kind: Any) -> type:
    """Return a subclass of an iterator's class that has the recorder time each request."""

    class Reporting(kind):
        def __next__(self) -> Any:
            source, advance = self._pass, super().__next__
            tracing = guard.attempt(guard.BATCHES, _recorder_for, self)
            if source.is_traced:
                advance = partial(_unwrapped, advance)
            if tracing:
                advance = partial(tracing.next, source, advance)
            batch = advance()
            source.position += 1
            return batch

        def _next_index(self) -> Any:
            """Draw from the sampler under a timer, and remember the start of the epoch's order."""
            source, tracer = self._pass, stages.active
            if tracer and tracer.thread.path == ("wait",):
                with stage("sampler"):
                    indices = super()._next_index()
            else:
                indices = super()._next_index()
            keeps_order = source.is_traced and source.settings.needs_set_epoch
            if keeps_order and len(source.order) < _REMEMBERED_DRAWS:
                source.order.append(guard.attempt(guard.STAGES, repr, indices))
            return indices

        def _reset(self, loader: Any, first_iter: bool = False, *args: Any, **kwargs: Any) -> None:
            """Begin a new pass. With persistent workers, torch reuses the iterator."""
            if not first_iter:
                self._pass.began = self._pass.started = clock.now_ns()
                self._pass.position, self._pass.order = 0, []
            super()._reset(loader, first_iter, *args, **kwargs)

        def _try_put_index(self) -> None:
            """Note the end of `iter(loader)`, whose last act is to fill the workers' queues."""
            super()._try_put_index()
            self._pass.mark_started()

    Reporting.__name__, Reporting.__qualname__ = kind.__name__, kind.__qualname__
    Reporting.__module__ = kind.__module__
    return Reporting


def _unwrapped(advance: Callable[[], Any]) -> Any:
    """Return the next batch without its TimedBatch, whose spans and faults are taken over."""
    workers.ready.since = clock.now_ns()
    timed = advance()
    if type(timed) is not workers.TimedBatch:
        return timed
    if tracer := stages.active:
        for part, reason in timed.failures.items():
            guard.turn_off(part, reason)
        guard.attempt(guard.STAGES, tracer.merge, timed.log)
    return timed.batch
