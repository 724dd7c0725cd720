"""A watched run: it hears of batches, steps and samples, and keeps their times."""

import _thread
import math
import os
import platform
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from loaderbench import clock
from loaderbench.batches import size_of
from loaderbench.stages import SpanLog, for_batch
from loaderbench.timing import guard
from loaderbench.timing.caches import cache_uses
from loaderbench.timing.helpers import helper_of
from loaderbench.timing.load import Machine
from loaderbench.timing.recorder import NO_BATCH, Detail, Listener, Pass, Recorder, Wait
from loaderbench.timing.report import Report
from loaderbench.timing.series import Series
from loaderbench.timing.stacks import Frame, Stack, stack_of
from loaderbench.timing.watch import activities
from loaderbench.timing.watch.account import Account
from loaderbench.timing.watch.activities import DATA, Function, function_of
from loaderbench.timing.watch.device import IdleTime, uses_gpu
from loaderbench.timing.watch.findings import ProcessIdentity
from loaderbench.timing.watch.loaders import WINDOW, LoaderLog, Waited
from loaderbench.timing.watch.memory import Memory
from loaderbench.timing.watch.result import Diagnoses
from loaderbench.timing.watch.roles import roles
from loaderbench.timing.watch.timeline import Period, SampledStack, Timeline, joined

_THREAD = (
    "Another thread read this loader ahead of the training loop, so its waits and steps are that "
    "thread's."
)

# The stack is read at the first steps and batches, to learn which functions hold the loop.
_FIRST_STEPS = 8  # steps, which cover the branches of most loops
_STEP_PERIOD = 31  # steps between later readings. It is prime, so that it meets every branch
_FIRST_BATCHES = 2  # of each epoch, since a wrapper may fetch the first one in another way
_MOST_CALLERS = 100  # functions between the loop and a loader, which bounds the memory

# A sample costs the loop 0.3 ms. Many are needed only where they, and no timer, measure the waits.
_RARELY_PASSING = 0.05  # of the samples, up to which code that passes batches on does not matter
_TIMED_PAUSE = 0.06  # seconds at most, where timers measure the waits: 0.5 % of the loop
_TIMED_PAUSE_TURNS = 1.2  # usual turns at most, so that a quick loop still has samples
_SAMPLED_PAUSE = 0.02  # seconds at most, where samples measure the waits
_SAMPLED_PAUSE_TURNS = 0.3  # usual turns at most, so that each turn has a few samples


class Enough(SystemExit):
    """The run has had the batches that were asked for."""


class Run(Listener):
    """A watched training run, whose reports may be read while it goes on."""

    def __init__(
        self, limit: float = math.inf, sources: Iterable[str] = (), job: int | None = None
    ) -> None:
        """The run is ended after `limit` batches. `job` is the process that started all ranks."""
        self._recorder, self._job = Recorder(Detail.LOOP, self), job
        self.sources, self.was_cut = set(sources), False
        self.batches = self.steps = 0
        self._limit = limit
        self._lock = threading.RLock()
        self._logs: dict[int, LoaderLog] = {}
        self._timeline, self._memory, self._gpu = Timeline(), Memory(), IdleTime()
        self._process = ProcessIdentity(host=platform.node(), pid=os.getpid())
        self._machine: Machine | None = None  # once the run is over
        self._caches = cache_uses()  # before the run
        self._was_interrupted = False
        self._ended = 0

        # The training loop's thread, and where it is.
        self._trainer: threading.Thread = threading.current_thread()
        self._trainer_state: clock.ThreadState | None = None
        self._request: Wait | None = None  # that it is in now
        self._waited = Waited()
        self._latest: LoaderLog | None = None  # whose batch came last
        self._untrained: set[LoaderLog] = set()  # that gave a batch since the last step
        self._is_in_backward = self._was_in_source = False

        # Its steps.
        self._step_event = ""  # "backward" or "update", whichever came first
        self._step_functions: set[Function] = set()
        self._loader_functions: set[Function] = set()
        self._passing: set[Function] = set()  # that may pass batches on
        self._passing_samples = 0
        self._update_waits, self._waited_at_update = Series(WINDOW), 0
        self._steps_at_capture = weakref.WeakKeyDictionary[Any, int]()  # by CUDA graph
        self._graphs_with_a_step = weakref.WeakSet[Any]()

    @contextmanager
    def watching(self, trainer: threading.Thread | None = None) -> Iterator["Run"]:
        """Record within `with`. `trainer` is taken for the loop's thread until a step shows it."""
        self._trainer = trainer or self._trainer
        path = ("step",) if self._is_trainer() else None
        with self._recorder.recording(self._job), for_batch(None, path):
            try:
                yield self
            except KeyboardInterrupt:
                self.interrupted()
                raise
            finally:
                if os.getpid() == self._process.pid:  # a fork may hold our lock for good
                    guard.attempt(guard.BATCHES, self._finish)

    def interrupted(self) -> None:
        """Note that the loop was cut off, so that the time since its last event is its own."""
        self._was_interrupted = not self.was_cut

    def _finish(self) -> None:
        """End the last steps, and read the machine's load for the last time."""
        with self._lock:
            self._ended = clock.now_ns()
            for log in list(self._logs.values()):
                self._end_step(log, self._ended, None)
            self._machine = self._recorder.load.machine()
            if self._trainer_state:
                self._trainer_state.close()

    def _is_trainer(self) -> bool:
        return threading.get_ident() == self._trainer.ident

    def _stop_at_the_limit(self, count: int) -> None:
        """End the script, from any thread, once `count` has reached the limit."""
        if count >= self._limit:
            self.was_cut = True
            if threading.current_thread() is not threading.main_thread():
                _thread.interrupt_main()
            raise Enough

    # Batches

    def on_request(self, source: Pass, wait: Wait) -> LoaderLog | None:
        return guard.attempt(guard.BATCHES, self._ask, source, wait)

    def on_wait(self, log: LoaderLog, source: Pass, wait: Wait, batch: Any) -> None:
        guard.attempt(guard.BATCHES, self._receive, log, source, wait, batch)
        if self._request is wait:
            self._request = None

    def _ask(self, source: Pass, wait: Wait) -> LoaderLog | None:
        """End the step of the loader's last batch, and begin the wait for its next one."""
        called = clock.now_ns()
        # A loader inside another's dataset is a part of that one's fetch.
        if self._recorder.tracer.thread.path[:1] in (("wait",), ("fetch",)):
            return None
        with self._lock:
            if (number := self._recorder.number_of(source)) is None:
                return None
            if number not in self._logs:
                self._logs[number] = LoaderLog(number, source.settings)
            log, is_trainer = self._logs[number], self._is_trainer()
            self._end_step(log, called - wait.starting, source)
            if is_trainer and self._untrained and not self._step_event:
                self._timeline.end_turn(called)
            self._stop_at_the_limit(self.batches)
            if not (wait.position and log.batches):
                log.notes.update(filter(None, [source.unseen, "" if is_trainer else _THREAD]))
                self._note_process()
            if not is_trainer:
                if not self._timeline.has_begun:
                    self._timeline.event(called)
                return log
            if wait.position < _FIRST_BATCHES and len(log.callers) < _MOST_CALLERS:
                self._note_callers(log)
            # Later starts of an epoch are sampled, as is all outside `next`.
            self._timeline.event(called, 0 if self._timeline.has_begun else wait.starting)
            guard.attempt(guard.GPU, self._gpu.begin_wait)
            self._request = wait
            self._timeline.leave_out(clock.now_ns() - called)
            return log

    def _note_callers(self, log: LoaderLog) -> None:
        """Learn from the stack which functions lie between the loop and this loader."""
        log.callers.update(activities.callers_of_loader(sys._getframe()))
        self._passing |= {one.function for one in log.callers} - self._step_functions
        self._loader_functions |= activities.functions_in([stack_of(threading.get_ident())])

    def _receive(self, log: LoaderLog, source: Pass, wait: Wait, batch: Any) -> None:
        """Add a wait that is over to the loop's timeline, and its batch to the loader's log."""
        is_trainer = self._request is wait
        with self._lock:
            spans = self._recorder.tracer.take(log)
            waited = max(0, wait.end - wait.start - spans.overhead)
            if is_trainer:
                guard.attempt(guard.GPU, self._gpu.end_wait, waited / 1e9)
                self._timeline.leave_out(spans.overhead)
                self._timeline.event(wait.end, waited)
                total = self._waited.ns + waited + wait.starting
                self._waited = Waited(total, self._waited.times + 1)
            if wait.ends_epoch:
                log.end_epoch(waited + wait.starting)
                self._untrained.discard(log)
            if batch is not NO_BATCH:
                # For the loader's report, a wait has the start of its epoch and none of our work.
                start = wait.end - waited - wait.starting
                shown = Wait(wait.position, start, wait.end, restart=not wait.position)
                self._add(log, source, shown, batch, spans, is_trainer)
            if is_trainer:
                self._timeline.leave_out(clock.now_ns() - wait.end)

    def _add(
        self, log: LoaderLog, source: Pass, wait: Wait, batch: Any, spans: SpanLog, is_trainer: bool
    ) -> None:
        """Count a batch that has come, and begin its step."""
        wait.number = log.batches
        with suppress(Exception):  # a strange batch has no size
            settings = log.settings
            wait.items, wait.bytes = size_of(batch, settings.batch_size, settings.default_collate)
        log.add(source, wait, spans, self._waited if is_trainer else Waited())
        self._latest = log
        self._untrained.add(log)
        self.batches += 1

    def _end_step(self, log: LoaderLog, end: int, following: Pass | None) -> None:
        """End the step of a loader's last batch, with the user's own stages that ran in it."""
        stepped = self._recorder.tracer.take()  # the user's own stages
        if self._latest and self._latest.pending:
            self._latest.pending.log.merge(stepped)
        log.end_step(end, following, Waited() if _THREAD in log.notes else self._waited)

    # Steps

    def before_backward(self, loss: Any = None) -> bool:
        """Return whether this is a backward pass of the loop's, and not a nested one."""
        if self._is_in_backward or not self._is_a_step("backward"):
            return False
        if not self.batches:
            self._stop_at_the_limit(self.steps)
        guard.attempt(guard.GPU, self._gpu.follow_backward, loss)
        self._is_in_backward = True
        return True

    def after_backward(self) -> None:
        self._is_in_backward = False
        if self._step_event == "backward":
            self._count_step()

    def after_update(self) -> None:
        """Note the wait for data since the last update, and count a step if updates mark them."""
        if not self._is_a_step("update"):
            return
        with self._lock:
            self._update_waits.add((self._waited.ns - self._waited_at_update) / 1e9)
            self._waited_at_update = self._waited.ns
        if self._step_event == "update":
            self._count_step()
            if not self.batches:
                self._stop_at_the_limit(self.steps)

    def on_stream(self, stream: Any) -> None:
        if self._is_trainer():
            guard.attempt(guard.GPU, self._gpu.follow_stream, stream)

    def on_capture_begin(self, graph: Any) -> None:
        self._steps_at_capture[graph] = self.steps
        self._graphs_with_a_step.discard(graph)

    def on_capture_end(self, graph: Any) -> None:
        if self.steps > self._steps_at_capture.get(graph, 0):
            self._graphs_with_a_step.add(graph)

    def on_replay(self, graph: Any) -> None:
        """Count a step if one was captured in the graph, since Python sees nothing of it now."""
        if self._is_trainer():
            guard.attempt(guard.GPU, self._gpu.follow_replay)
        if graph in self._graphs_with_a_step and self.before_backward():
            self.after_backward()

    def _is_a_step(self, event: str) -> bool:
        """Return whether a backward pass or an update is the training loop's own.

        The first of them shows which thread runs the loop, and which kind of event marks its steps.
        """
        if self._recorder.tracer.thread.path[:1] == ("wait",):
            return False  # a dataset's own
        if not self._step_event:
            with self._lock:
                self._step_event, self._trainer = event, threading.current_thread()
                self._timeline.start_again()
        return self._is_trainer()

    def _count_step(self) -> None:
        """End a turn of the loop, and now and then learn which functions hold the step."""
        with self._lock:
            self._timeline.end_turn(clock.now_ns())
            for log in self._untrained:
                log.trained += 1
            self._untrained.clear()
            if self.steps < _FIRST_STEPS or not self.steps % _STEP_PERIOD:
                self._step_functions |= activities.functions_in([stack_of(threading.get_ident())])
                self._passing -= self._step_functions
                self._note_process()
            self.steps += 1

    def _note_process(self) -> None:
        """Take this process's rank from its process group, once it has joined one."""
        if self._process.is_joined:
            return
        group: Any = sys.modules.get("torch.distributed")
        if group and group.is_available() and group.is_initialized():
            rank, ranks = group.get_rank(), group.get_world_size()
            self._process = replace(self._process, rank=rank, ranks=ranks, is_joined=True)

    def suppose_rank(self, rank: int | None, ranks: int) -> None:
        """Take the rank that the launcher gave, until a process group says otherwise."""
        self._process = replace(self._process, rank=rank, ranks=ranks)

    # Samples

    def on_sample(self, ns: float) -> None:
        if self._request is None and not self._ended:
            self._sample_the_loop(ns)
        if self._memory.is_due() and self._timeline.has_begun:
            self._set_the_pace()
            guard.attempt(guard.MEMORY, self._memory.read, self._recorder.load.workers())

    def _sample_the_loop(self, ns: float) -> None:
        """Add the loop's stack to the timeline, unless it is in a timed wait or in our code."""
        waited = self._waited
        stack = stack_of(self._trainer.ident or 0)
        latest = self._latest
        loader = latest.number if latest and latest in self._untrained else None
        has_waited_meanwhile = self._request is not None or self._waited is not waited
        if has_waited_meanwhile or any(map(_is_bookkeeping, stack)):
            return
        waits_for_ranks = self._waits_for_ranks(stack)
        if helper := helper_of(stack):
            stack += helper.stack
        with self._lock:
            self._note_source(stack)
            self._passing_samples += not self._passing.isdisjoint(map(function_of, stack))
            self._timeline.sample(SampledStack(stack, loader, waits_for_ranks), ns)

    def _set_the_pace(self) -> None:
        """Sample less often where timers, and not samples, measure the wait for data."""
        sampler, turn = self._recorder.sampler, self._timeline.usual_turn
        if self._waited.times and self._passing_samples < _RARELY_PASSING * sampler.ticks:
            sampler.least_pause = min(_TIMED_PAUSE, _TIMED_PAUSE_TURNS * turn)
        else:
            sampler.least_pause = min(_SAMPLED_PAUSE, _SAMPLED_PAUSE_TURNS * turn)

    def _waits_for_ranks(self, stack: Stack) -> bool:
        """Return whether the loop is waiting for other ranks of a job on the CPU.

        There, a backward pass and DDP sleep only while the ranks exchange data.
        """
        if not self._process.is_joined or self._process.ranks < 2 or uses_gpu():
            return False
        if not (stack and stack[-1].module.startswith(("torch.autograd", "torch.nn.parallel"))):
            return False
        if not self._trainer_state:
            self._trainer_state = clock.ThreadState(clock.native_id(self._trainer))
        return bool(self._trainer_state.read()[0])

    def _note_source(self, stack: Stack) -> None:
        """End a turn where a declared source is entered, if no step or loader marks them."""
        if self.sources and not (self._step_event or self._waited.times):
            is_in_source = any(activities.is_source(frame, self.sources) for frame in stack)
            if is_in_source and not self._was_in_source and self._timeline.has_begun:
                self._timeline.end_turn(clock.now_ns())
            elif is_in_source:
                self._timeline.event(clock.now_ns())
            self._was_in_source = is_in_source

    # Results

    def result(self) -> Diagnoses:
        """Work out the account of the loop and the report on each loader, as they stand now."""
        machine = self._machine or self._recorder.load.machine()
        with self._lock:
            logs, seen = list(self._logs.values()), self._timeline.seen
            start, periods = self._timeline.split(self._unfinished())
            known = roles(
                logs,
                seen,
                sampled=joined(periods).samples,
                around_steps=self._step_functions,
                around_loaders=self._loader_functions,
                sources=self.sources,
                uses_gpu=uses_gpu(),
            )
            account = Account(seen, known, start, periods)
            reports = []
            for log in logs:
                wrapper, profile = account.wrapper(log.number)
                validates = log.number in known.untrained
                reports.append(
                    log.report(machine, wrapper / max(1, log.batches), profile, validates)
                )
            trained_on = [log for log in logs if log.batches and log.number not in known.validating]
            loop = account.loop(
                has_steps=bool(self.steps),
                recurring_start=trained_on[0].recurring_start if trained_on else 0,
                idle_share=guard.attempt(guard.GPU, self._gpu.share),
                updates=self._update_waits.count,
                update_waits=list(self._update_waits.recent),
            )
            notes = sorted(self._recorder.notes | set(guard.notes()))
            return Diagnoses(
                loaders=[report for report in reports if report.stages],
                stall=loop.share(DATA) if loop else math.nan,
                machine=machine,
                notes=notes + self._unseen_sources(),
                loop=loop,
                process=self._process,
                growth=guard.attempt(guard.MEMORY, self._memory.growth) or [],
                is_whole=not any(guard.SAMPLES in note for note in notes),
                caches=[use for use in cache_uses() if use not in self._caches],
            )

    def _unfinished(self) -> Period | None:
        """Return the time since the loop's latest event, if it is still going or was stuck."""
        if self._ended and not self._was_interrupted:
            return None
        length = self._timeline.since_event(self._ended or clock.now_ns())
        return Period(length=length, waited=length if self._request else 0)

    def _unseen_sources(self) -> list[str]:
        """Return a note for each declared source that no sample found."""
        frames = {frame for seen in self._timeline.seen for frame in seen.stack}
        return [
            f"The loop was never seen in a function named {name}. "
            "Either it takes very little time, or its name is misspelt."
            for name in sorted(self.sources)
            if not any(activities.is_source(frame, [name]) for frame in frames)
        ]

    @property
    def loaders(self) -> list[Report]:
        return self.result().loaders

    def to_dict(self) -> dict[str, Any]:
        return self.result().to_dict()

    def save(self, path: str | os.PathLike[str]) -> None:
        self.result().save(path)

    def __repr__(self) -> str:
        return repr(self.result())


def _is_bookkeeping(frame: Frame) -> bool:
    """Return whether a frame is our own work before or after a wait."""
    return frame.module == __name__ and frame.function.endswith(("_ask", "_receive"))
