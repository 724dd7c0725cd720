"""A clock for tests, in which time passes only when they say so. The sampler runs on it too."""

import os
import sys
import threading
import time
from collections import defaultdict
from multiprocessing.queues import Queue
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple

import pytest

from loaderbench import clock

_real_sleep = time.sleep


class FakeClock:
    """Time passes only in `sleep` and `compute`, and by a microsecond at each reading.

    The thread that lets time pass also makes the ticks that fall due. They find it at the line
    that called, so the same samples are taken however busy the machine is.
    """

    def __init__(self):
        self.ns = 0
        self._scheduled = defaultdict(lambda: (0.0, 0.0))
        self._start_process()

    def _start_process(self):
        """A fork has none of its parent's threads."""
        self._pid, self._lock = os.getpid(), threading.RLock()
        self.due = {}  # the ns of each ticker's next tick
        self.states = {}  # by native id: whether asleep, and the share in line for a core
        self._callers = {}  # by ident: the frame that lets time pass

    def adopt_fork(self):
        if self._pid != os.getpid():
            self._start_process()

    def now(self):
        """Read the clock, in ns."""
        self.ns += 1000
        return self.ns

    def seconds(self):
        return self.now() / 1e9

    def sleep(self, seconds):
        self.let_pass(seconds, sys._getframe(1))

    def compute(self, seconds, queued=0.0):
        """Run on a core for `seconds`, and stand in line for it for `queued` seconds more."""
        thread = threading.get_native_id()
        running, waiting = self._scheduled[thread]
        self._scheduled[thread] = running + seconds, waiting + queued
        self.let_pass(seconds + queued, sys._getframe(1), (False, queued / (seconds + queued)))

    def let_pass(self, seconds, caller, state=(True, 0.0)):
        self.adopt_fork()
        self._callers[threading.get_ident()] = caller
        self.states[threading.get_native_id()] = state
        try:
            with self._lock:
                end = self.ns + round(seconds * 1e9)
                while self.due and self.due[ticker := min(self.due, key=self.due.get)] <= end:
                    self.ns = max(self.ns, self.due[ticker])
                    ticker.tick()
                self.ns = max(self.ns, end)
        finally:
            del self._callers[threading.get_ident()], self.states[threading.get_native_id()]

    def frames(self):
        return sys._current_frames() | self._callers

    def scheduled(self, thread):
        return self._scheduled[thread]

    def ticker(self, tick):
        return _FakeTicker(self, tick)

    def thread_state(self, native_id):
        return _FakeThreadState(self, native_id)


class _FakeTicker:
    def __init__(self, fake, tick):
        self._fake, self._tick = fake, tick

    def start(self):
        self._fake.adopt_fork()
        self.tick()

    def tick(self):
        self._fake.due.pop(self, None)
        if (pause := self._tick()) is not None:
            self._fake.due[self] = self._fake.ns + round(pause * 1e9)

    def wake(self):
        if self in self._fake.due:
            self._fake.due[self] = self._fake.ns

    def stop(self):
        with self._fake._lock:
            self._fake.due.pop(self, None)


class _FakeThreadState:
    def __init__(self, fake, native_id):
        self._fake, self._native_id = fake, native_id

    def read(self):
        return self._fake.states.get(self._native_id, (True, 0.0))

    def close(self):
        pass


@pytest.fixture
def fake_clock(monkeypatch):
    """Replace `loaderbench.clock` and `time.sleep`, on a machine where nothing else runs.

    A forked process goes on with a copy of its own.
    """
    fake = FakeClock()
    monkeypatch.setattr(clock, "now_ns", fake.now)
    monkeypatch.setattr(clock, "now", fake.seconds)
    monkeypatch.setattr(clock, "monotonic", fake.seconds)
    monkeypatch.setattr(clock, "sleep", fake.sleep)
    monkeypatch.setattr(clock, "frames", fake.frames)
    monkeypatch.setattr(clock, "Ticker", fake.ticker)
    monkeypatch.setattr(clock, "ThreadState", fake.thread_state)
    monkeypatch.setattr("loaderbench.system.scheduled", fake.scheduled)
    monkeypatch.setattr(time, "sleep", fake.sleep)
    return fake


class _Message(NamedTuple):
    sender: int
    sent: int  # ns
    batch: int | None  # its number, if it is a batch from one of torch's own workers
    content: bytes


@pytest.fixture
def fake_workers(fake_clock, monkeypatch):
    """Keep the fake clocks of a DataLoader and its workers in step, as if each had its own core.

    No message arrives before the time at which it was sent, and batches arrive in their order.
    """
    consumer, real_put, real_get = os.getpid(), Queue.put, Queue.get

    def put(queue, value, *args):
        is_a_batch = os.getpid() != consumer and type(value) is tuple and type(value[0]) is int
        content = bytes(ForkingPickler.dumps(value))
        message = _Message(os.getpid(), fake_clock.ns, value[0] if is_a_batch else None, content)
        real_put(queue, message, *args)

    def next_message(queue, wanted, *args, **options):
        early = vars(queue).setdefault("early", {})
        while wanted not in early:
            message = real_get(queue, *args, **options)
            if message.batch is None:  # from a worker, this says that it begins a new epoch
                queue.early = {n: one for n, one in early.items() if one.sender != message.sender}
                return message
            early[message.batch] = message
        return early.pop(wanted)

    def get(queue, *args, **options):
        caller = sys._getframe(1)
        iterators = (frame.f_locals.get("self") for frame in (caller, caller.f_back))
        wanted = next((one._rcvd_idx for one in iterators if hasattr(one, "_rcvd_idx")), None)
        message = next_message(queue, wanted, *args, **options)
        fake_clock.let_pass(max(0, message.sent - fake_clock.ns) / 1e9, caller)
        return ForkingPickler.loads(message.content)

    monkeypatch.setattr(Queue, "put", put)
    monkeypatch.setattr(Queue, "get", get)
    return fake_clock


def until_waiting(thread):
    """Return once a thread waits for a queue, a future or an event, and has not been woken."""
    while thread.is_alive():
        frame = sys._current_frames().get(thread.ident)
        if frame and frame.f_code is threading.Condition.wait.__code__:
            names = frame.f_locals
            if names.get("waiter") in names["self"]._waiters:
                return
        _real_sleep(1e-4)
