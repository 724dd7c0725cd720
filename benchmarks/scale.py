"""Many trials and many sessions. These are in the suite only at LOADERBENCH_SIZE=large."""

from harness import synthetic
from harness.workloads import scale
from harness.workloads.cases import Timed, Tracked

if synthetic.chosen_size().name == "large":

    class ManyTrials(Timed):
        """A ChunkDataset over 10,000 trials. The first opening also indexes them."""

        revision = 1
        rounds = 1
        params = (["first_open", "open", "item"],)
        param_names = ["unit"]
        workload = scale.trials

        def time_dataset(self, unit: str) -> None:
            self.run()

    class ManySessionsFirstBatch(Timed):
        """Making a multi-session loader over 30 standard sessions, up to its first batch."""

        revision = 1
        rounds = 1
        params = ([0, 1],)
        param_names = ["workers"]
        workload = scale.first_batch

        def time_first_batch(self, workers: int) -> None:
            self.run()

    class ManySessionsSteady(Timed):
        """One steady batch of that loader."""

        revision = 1
        rounds = 1
        params = ([0, 1],)
        param_names = ["workers"]
        workload = scale.steady

        def time_batch(self, workers: int) -> None:
            self.run()

    class ManySessionsMemory(Tracked):
        """Peak PSS of that loader."""

        revision = 1
        params = ([0, 1],)
        param_names = ["workers"]
        unit = "bytes"
        workload = scale.memory

        def track_peak(self, workers: int) -> object:
            return self.value
