"""Counts: the bytes that a call allocates and reads, and the functions that it calls."""

from harness.workloads import counts
from harness.workloads.counts import Work
from harness.workloads.operation import Operation
from loaderbench.gate.worker.case import OpenCase


def measure(case: OpenCase, operation: Operation) -> Work | None:
    """None if workers or threads take part, or if a call is too slow to be counted."""
    return counts.work(operation, str(case.side.folder))
