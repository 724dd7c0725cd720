"""The measured library beside the reference library."""

from harness.workloads import against_reference
from harness.workloads.cases import Tracked

INTERPOLATORS = [
    *("sequence nearest", "sequence linear", "phase_shifted nearest", "phase_shifted linear"),
    *("screen", "screen same_size", "screen quarter", "time_interval", "spikes", "experiment"),
]


class Correctness(Tracked):
    """The largest difference from the reference's values. Anything above 0 is wrong output."""

    revision = 1
    params = (INTERPOLATORS,)
    param_names = ["operation"]
    unit = "error"
    workload = against_reference.error
    check = against_reference.checked

    def track_error(self, operation: str) -> object:
        return self.value


class Headroom(Tracked):
    """The library's time over the reference's for the same output, measured in turns."""

    revision = 1
    params = ([*INTERPOLATORS, "item", "batch"],)
    param_names = ["operation"]
    unit = "times the floor"
    workload = against_reference.headroom

    def track_ratio(self, operation: str) -> object:
        return self.value
