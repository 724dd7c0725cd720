"""Running cases side by side in the worker, as far as the cores and the memory allow."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from loaderbench import system
from loaderbench.cases import Case
from loaderbench.gate.change import Checkout
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.instrument import Evidence, Instrument
from loaderbench.gate.instruments.reach import Trace
from loaderbench.gate.queue.cache import EvidenceCache
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.client import Worker
from loaderbench.gate.worker.messages import Call, Failure, Task
from loaderbench.memory import available_memory, total_memory

MOST_AT_ONCE = 8  # processes, however many cores there are, since they share the memory's speed
# So much memory stays free beside cases that run side by side: the larger of these two.
RESERVED_SHARE = 0.1
RESERVED_BYTES = 300_000_000


def reserve() -> int:
    """Return the bytes that must stay free while cases run side by side."""
    return max(RESERVED_BYTES, int(RESERVED_SHARE * total_memory()))


def fit_together(peaks: Collection[int]) -> bool:
    """Tell whether processes with these peaks can be started now."""
    return sum(peaks) + reserve() <= available_memory()


@dataclass
class Job:
    """One run of a case on one side. With no instruments, it only finds the case's reach."""

    task: Task
    checkout: Checkout
    instruments: tuple[type[Instrument[Any]], ...] | None
    then: Callable[[Evidence], object]
    peak: int = 0  # bytes that it is expected to need
    is_alone: bool = False  # it has given way to another for want of memory

    @property
    def call(self) -> Call[Evidence]:
        if self.instruments is None:
            return Call(exact.find)
        return Call(exact.observe, (self.instruments,))


class Jobs:
    """The runs that are under way in the worker, and those that wait for room."""

    def __init__(self, worker: Worker, cache: EvidenceCache | None, cases: Sequence[Case]) -> None:
        self._worker, self._cache = worker, cache
        self._waiting: deque[Job] = deque()
        self._running: dict[int, Job] = {}
        self._numbers = count()
        self._in_module = Counter((case.module, case.variant) for case in cases)
        self._most = min(MOST_AT_ONCE, system.usable_cores())
        worker.call(pool.begin, reserve())

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def keeps_evidence(self) -> bool:
        return self._cache is not None

    @property
    def names(self) -> set[str]:
        """The cases for which a job is running or waiting."""
        return {job.task.case.name for job in (*self._waiting, *self._running.values())}

    @property
    def has_room(self) -> bool:
        return not self._waiting and len(self._running) < self._most

    def loading_for(self, case: Case) -> Call[None] | None:
        """Return the call by which a parent imports a case's module, if other cases share that."""
        return Call(exact.begin) if self._in_module[case.module, case.variant] > 1 else None

    def add(self, job: Job) -> None:
        """Start a job as soon as it has room, unless its evidence was kept."""
        if self._cache and (kept := self._cache.get(job.checkout, job.task, job.instruments)):
            job.then(kept)
            return
        self._waiting.append(job)
        self._start_those_that_fit()

    def finish_one(self) -> None:
        """Wait until a job has ended, and hand its evidence on."""
        number, reply, fired = self._worker.call(pool.wait)
        job = self._running.pop(number)
        if reply is None:
            self._waiting.appendleft(replace(job, is_alone=True))
        self._start_those_that_fit()
        if isinstance(reply, Failure):
            job.then(Evidence(Trace(fired), reply))
        elif reply:
            if self._cache:
                self._cache.put(job.checkout, job.task, job.instruments, reply)
            job.then(reply)

    def _start_those_that_fit(self) -> None:
        while self._waiting and self._fits(self._waiting[0]):
            job, number = self._waiting.popleft(), next(self._numbers)
            self._running[number] = job
            self._worker.call(
                pool.start, number, job.task, job.call, self.loading_for(job.task.case)
            )

    def _fits(self, job: Job) -> bool:
        """Tell whether a job may run beside the others. It shares no folder of a `setup_cache`."""
        others, task = self._running.values(), job.task
        if not others:
            return True
        shares_a_folder = task.case.setup_cache and any(
            (one.task.case.setup_cache, one.task.side) == (task.case.setup_cache, task.side)
            for one in others
        )
        if (
            len(others) >= self._most
            or shares_a_folder
            or any(one.is_alone for one in (job, *others))
        ):
            return False
        return fit_together([one.peak for one in (job, *others)])
