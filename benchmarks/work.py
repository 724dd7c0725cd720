"""The work in one call, counted without the clock, so it is flat where the code is the same.

No class repeats a timed class's name, so a pattern for `asv find` still matches one benchmark.
"""

from benchmarks import dataloaders, interpolators
from harness.workloads.cases import Counted


class _Counts(Counted):
    def track_allocated(self, *params: object) -> float:
        """Bytes allocated by Python and NumPy, but not by torch."""
        return self.work.allocated

    def track_read(self, *params: object) -> float:
        """Bytes read from files. What is read through a memory map is not counted."""
        return self.work.read

    def track_calls(self, *params: object) -> float:
        """Calls of functions, in Python or from it."""
        return self.work.calls

    vars(track_allocated)["unit"] = vars(track_read)["unit"] = "bytes"
    vars(track_calls)["unit"] = "calls"


class Signals(_Counts):
    """A chunk of a neural recording."""

    timed = interpolators.Sequence


class ShiftedSignals(_Counts):
    """A chunk of a neural recording in which each neuron is sampled at its own offset."""

    timed = interpolators.PhaseShifted


class Frames(_Counts):
    """A chunk of frames from one video trial."""

    timed = interpolators.Screen


class Labels(_Counts):
    """Which of three labels are on during a chunk."""

    timed = interpolators.TimeInterval


class Events(_Counts):
    """A chunk of spike counts of every neuron."""

    timed = interpolators.Spikes


class AllDevices(_Counts):
    """A chunk of a session's four devices at once."""

    timed = interpolators.Experiment


class NewDevice(_Counts):
    """Opening a device. Spikes are left out: counting their calls takes too long."""

    timed = interpolators.Open
    params = ([device for device in timed.params[0] if device != "spikes"],)


class NewDataset(_Counts):
    """Opening one session as a ChunkDataset."""

    timed = dataloaders.Open


class Sample(_Counts):
    """One item of a ChunkDataset."""

    timed = dataloaders.Item
