"""Each kind of device. A query asks for one training chunk: 60 times at 30 Hz."""

from harness.workloads import interpolators
from harness.workloads.cases import Timed


class Sequence(Timed):
    """A neural recording, memory-mapped or read whole from .npy."""

    revision = 1
    params = (["nearest", "linear"], ["memmap", "npy"])
    param_names = ["mode", "storage"]
    workload = interpolators.sequence

    def time_interpolate(self, mode: str, storage: str) -> None:
        self.run()


class PhaseShifted(Sequence):
    """A neural recording in which each neuron is sampled at its own offset."""

    revision = 1
    workload = interpolators.phase_shifted


class FortranOrder(Timed):
    """A neural recording in a .npy file that holds one neuron after another, as np.save(x.T)."""

    revision = 1
    params = (["sequence", "phase_shifted"], ["nearest", "linear"])
    param_names = ["device", "mode"]
    workload = interpolators.fortran_order

    def time_interpolate(self, device: str, mode: str) -> None:
        self.run()


class Screen(Timed):
    """Frames of one video trial."""

    revision = 1
    params = (["none", "same_size", "quarter"], [False, True])
    param_names = ["rescale", "cache_data"]
    workload = interpolators.screen

    def time_interpolate(self, rescale: str, cache_data: bool) -> None:
        self.run()


class ImageTrials(Timed):
    """Frames of images and blanks, which take turns every half second."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = interpolators.image_trials

    def time_interpolate(self, cache_data: bool) -> None:
        self.run()


class TimeInterval(Timed):
    """Which of three labels are on."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = interpolators.time_interval

    def time_interpolate(self, cache_data: bool) -> None:
        self.run()


class Spikes(Timed):
    """Spike counts of every neuron."""

    revision = 1
    workload = interpolators.spikes

    def time_interpolate(self) -> None:
        self.run()


class Experiment(Timed):
    """A session's four devices at once."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = interpolators.experiment

    def time_interpolate(self, cache_data: bool) -> None:
        self.run()


class Open(Timed):
    """Opening a device. A new screen is one that the library has not yet indexed."""

    revision = 1
    params = (
        [
            *("sequence", "phase_shifted", "screen", "new_screen"),
            *("time_interval", "spikes", "experiment"),
        ],
    )
    param_names = ["device"]
    workload = interpolators.opening

    def time_open(self, device: str) -> None:
        self.run()


class Import(Timed):
    """A new Python process that imports the interpolators."""

    revision = 1
    rounds = 1
    workload = interpolators.cold_import

    def time_import(self) -> None:
        self.run()
