"""Threads that run tasks in order, and end when told to."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

import torch

GRACE = 2.0  # seconds to wait for a task in progress; Python cannot interrupt a thread


class ThreadPool:
    """Unlike ThreadPoolExecutor's, these threads cannot hold up exit when a read is stuck."""

    def __init__(self, size: int, cuda_device: int | None) -> None:
        self.stopped = False
        self._ready = threading.Semaphore(0)
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, args=[cuda_device], name=f"loader-{n}", daemon=True)
            for n in range(size)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()
            # One at a time: after a fork, torch crashes if two threads set up its pool at once.
            self._ready.acquire()

    def submit(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def stop(self, grace: float = GRACE) -> None:
        """Drop the tasks that have not begun, and wait for those that have."""
        self.stopped = True
        for _ in self._threads:
            self._tasks.put(None)
        # The garbage collector may call this on one of our threads, with a batch's lock held.
        if threading.current_thread() not in self._threads:
            deadline = time.monotonic() + grace
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self, cuda_device: int | None) -> None:
        try:
            _keep_torch_on_this_thread()
        finally:
            self._ready.release()
        if cuda_device is not None:
            torch.cuda.set_device(cuda_device)  # or pinning opens a context on GPU 0
        while task := self._tasks.get():
            if not self.stopped:
                task()
            del task  # an idle thread must not keep a batch alive


def _keep_torch_on_this_thread() -> None:
    """As in a worker process. `torch.set_num_threads` would change the trainer's threads too."""
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo ours
    with contextlib.suppress(AttributeError, OSError, TypeError):  # a build without OpenMP
        ctypes.CDLL(None).omp_set_num_threads(1)
