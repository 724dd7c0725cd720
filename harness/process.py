"""The state of a process that measures: its imports, threads and children."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import warnings
from importlib import import_module

import numpy as np

from harness import library, synthetic
from harness.timing.timeouts import within

THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMBA", "OPENCV_FOR_THREADS")
THIRD_PARTY = (
    *("numpy", "yaml", "av", "cv2", "scipy.ndimage", "numba", "hydra", "omegaconf"),
    *("torch", "torchvision", "torchcodec.decoders"),
)
# Cases are forked from this process, and share its pages.
FIRST_PID = os.getpid()


def thread_limits() -> dict[str, str]:
    """Environment variables for one thread in every pool. They must be set before the imports."""
    # numba's default threading layer kills a process that is forked after its first kernel.
    return {f"{pool}_NUM_THREADS": "1" for pool in THREAD_COUNTS} | {
        "NUMBA_THREADING_LAYER": "workqueue"
    }


def case_timeout(seconds: int) -> int:
    """How long to wait for a case: so many seconds, or 20 minutes at the large size."""
    return 1200 if synthetic.chosen_size().name == "large" else seconds


def die_with_parent(by: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, by)  # PR_SET_PDEATHSIG


def end_forks_with_us() -> None:
    """Only those of the main thread: Linux ends a child when the thread that forked it ends."""
    by_main = [False]

    def before() -> None:
        by_main[0] = threading.current_thread() is threading.main_thread()

    def in_child() -> None:
        if by_main[0]:
            die_with_parent()

    if sys.platform == "linux":
        os.register_at_fork(before=before, after_in_child=in_child)


def preload() -> None:
    """Import the third-party packages once, for every case that is forked from this process."""
    os.environ.update(thread_limits())
    # On a time-out asv kills only its own child, which would leave the loader's workers behind.
    die_with_parent()
    os.register_at_fork(after_in_child=die_with_parent)
    warnings.simplefilter("ignore")
    for name in THIRD_PARTY:
        with contextlib.suppress(Exception):  # the cases that need it say why it is missing
            import_module(name)
    gc.freeze()  # or the first collection in each fork copies every page


def preload_library(compile_kernels: bool) -> None:
    """Import the measured library too. What goes wrong here is left for the cases to report."""
    measured = library.measured()

    def load() -> None:
        for name in library.MODULES:
            with contextlib.suppress(Exception):
                measured.module(name)
        if compile_kernels:  # a spike query compiles for seconds, anew in each process
            measured.require("spikes")
            spikes = measured.interpolator(synthetic.cached(synthetic.Spikes(4, 4)))
            spikes.interpolate(np.arange(1.0, 3.0))

    with contextlib.suppress(BaseException):
        within(60, load)
    gc.freeze()
