"""Counts: the bytes that a call allocates and reads, and the functions that it calls."""

from loaderbench import counts
from loaderbench.counts import Work
from loaderbench.gate.worker.case import OpenCase
from loaderbench.operation import Operation


def measure(case: OpenCase, operation: Operation) -> Work | None:
    """None if workers or threads take part, or if a call is too slow to be counted."""
    return counts.work(operation, str(case.side.folder))
