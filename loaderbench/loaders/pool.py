"""Threads that run tasks in order, and end when told to."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

from loaderbench import clock, system

GRACE = 2.0  # seconds to wait for a task in progress; Python cannot interrupt a thread


class ThreadPool:
    """Runs tasks on daemon threads, which cannot hold up exit when a read is stuck.

    ThreadPoolExecutor joins its threads at exit, so it does not fit.
    """

    def __init__(self, count: int, cuda_device: int | None) -> None:
        self.stopped, self._cuda_device = False, cuda_device
        self._ready: SimpleQueue[BaseException | None] = SimpleQueue()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name=f"loader-{number}", daemon=True)
            for number in range(count)
        ]
        self._since = [0.0, 0.0, 0.0]

    def start(self) -> None:
        """Start the threads, and raise any error that one meets as it sets itself up."""
        for thread in self._threads:
            thread.start()
            # One at a time: after a fork, torch crashes if two threads set up its pool at once.
            if error := self._ready.get():
                raise error

    def clocks(self) -> list[float]:
        """Return the seconds since the last call: elapsed, on a core, and in line for a core.

        The last two are sums over the threads.
        """
        each = [system.scheduled(thread.native_id or 0) for thread in self._threads]
        running, queued = map(sum, zip(*each, strict=True))
        before, self._since = self._since, [clock.now(), running, queued]
        return [now - then for now, then in zip(self._since, before, strict=True)]

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def stop(self, grace: float = GRACE) -> None:
        """Drop the tasks that have not begun, and wait for those that have."""
        self.stopped = True
        for _ in self._threads:
            self._tasks.put(None)
        # The garbage collector may call this on one of our threads, with a batch's lock held.
        if threading.current_thread() not in self._threads:
            deadline = clock.monotonic() + grace
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(max(0.0, deadline - clock.monotonic()))

    def _work(self) -> None:
        """Set this thread up, report that to `start`, and run tasks until `stop`."""
        try:
            _keep_torch_on_this_thread()
            if self._cuda_device is not None:
                torch.cuda.set_device(self._cuda_device)  # or pinning opens a context on GPU 0
        except BaseException as error:
            return self._ready.put(error)
        self._ready.put(None)
        while task := self._tasks.get():
            if not self.stopped:
                task()
            del task  # an idle thread must not keep a batch alive


def _keep_torch_on_this_thread() -> None:
    """Stop torch from spreading this thread's operations over cores, as in a worker process.

    `torch.set_num_threads` would change the trainer's threads too.
    """
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours
    with contextlib.suppress(AttributeError, OSError, TypeError):  # a build without OpenMP
        ctypes.CDLL(None).omp_set_num_threads(1)
    with contextlib.suppress(AttributeError, OSError):  # or without MKL, which counts for itself
        ctypes.CDLL(torch._C.__file__).MKL_Set_Num_Threads_Local(1)
