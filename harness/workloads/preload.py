"""Preparing the process from which asv forks our cases, and how long each may take."""

import contextlib
import gc

import numpy as np

from harness import library, synthetic
from loaderbench.timing.timeouts import within

LARGE_TIMEOUT = 1200  # seconds for a case at the large size, which may first write its data
PRELOAD_TIMEOUT = 60  # seconds. An import that hangs is then left for the cases to meet


def case_timeout(seconds: int) -> int:
    """Return how long to wait for a case: so many seconds, or longer at the large size."""
    return LARGE_TIMEOUT if synthetic.chosen_size().name == "large" else seconds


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
        within(PRELOAD_TIMEOUT, load)
    gc.freeze()
