"""Preparing the process from which asv forks our cases, and how long each may take."""

import contextlib
import gc

import numpy as np

from harness import library, synthetic
from loaderbench.timing.timeouts import within


def case_timeout(seconds: int) -> int:
    """How long to wait for a case: so many seconds, or 20 minutes at the large size."""
    return 1200 if synthetic.chosen_size().name == "large" else seconds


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
