"""The library's dataset and loaders. A batch has 4 items from one of 2 sessions, unless it says so.

Classes that start workers take all their samples in one round.
"""

from harness.workloads import dataloaders, parts, training
from harness.workloads.cases import Timed, Tracked

LOADERS = ["multi_epoch", "multisession", "concat"]


class Open(Timed):
    """Opening one session as a ChunkDataset."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = dataloaders.opening

    def time_open(self, cache_data: bool) -> None:
        self.run()


class Item(Timed):
    """One item of a ChunkDataset."""

    revision = 1
    params = ([False, True],)
    param_names = ["cache_data"]
    workload = dataloaders.item

    def time_item(self, cache_data: bool) -> None:
        self.run()


class DefaultConfig(Timed):
    """An item and a steady batch of one session, under the commit's own default configuration."""

    revision = 1
    rounds = 1
    params = (["item", "batch"],)
    param_names = ["unit"]
    workload = dataloaders.default_config

    def time_load(self, unit: str) -> None:
        self.run()


class FirstBatch(Timed):
    """Making a loader of one session, and waiting for its first batch."""

    revision = 1
    rounds = 1
    params = (LOADERS, [0, 2])
    param_names = ["loader", "workers"]
    workload = dataloaders.first_batch

    def time_first_batch(self, loader: str, workers: int) -> None:
        self.run()


class Steady(Timed):
    """One batch, once the prefetched ones are used up. Each session has its own workers."""

    revision = 1
    rounds = 1
    params = (LOADERS, [0, 2])
    param_names = ["loader", "workers"]
    workload = dataloaders.steady

    def time_batch(self, loader: str, workers: int) -> None:
        self.run()


class BatchSize(Timed):
    """One steady batch of the multi-session loader, with no workers."""

    revision = 1
    rounds = 1
    params = ([1, 16],)
    param_names = ["batch_size"]
    workload = dataloaders.batch_size

    def time_batch(self, batch_size: int) -> None:
        self.run()


class Sessions(Timed):
    """One steady batch of the multi-session loader, with one worker for each session."""

    revision = 1
    rounds = 1
    params = ([1, 4],)
    param_names = ["sessions"]
    workload = dataloaders.sessions

    def time_batch(self, sessions: int) -> None:
        self.run()


class Cached(Timed):
    """One steady batch of the multi-session loader with cache_data."""

    revision = 1
    rounds = 1
    params = ([0, 2],)
    param_names = ["workers"]
    workload = dataloaders.cached

    def time_batch(self, workers: int) -> None:
        self.run()


class Epoch(Timed):
    """A whole epoch of 8 items a session, with 2 workers."""

    revision = 1
    rounds = 1
    params = (LOADERS,)
    param_names = ["loader"]
    workload = dataloaders.epoch

    def time_epoch(self, loader: str) -> None:
        self.run()


class EpochEnd(Tracked):
    """0 if a plain loop over the loader ends cleanly, and 1 if it does not."""

    revision = 1
    params = (LOADERS,)
    param_names = ["loader"]
    unit = "errors"
    workload = dataloaders.epoch_end
    check = dataloaders.plain_loop

    def track_errors(self, loader: str) -> object:
        return self.value


class Memory(Tracked):
    """Peak PSS of the process and its 2 workers a session."""

    revision = 1
    params = (["multisession", "concat"], [False, True])
    param_names = ["loader", "cache_data"]
    unit = "bytes"
    workload = dataloaders.memory

    def track_peak(self, loader: str, cache_data: bool) -> object:
        return self.value


class Stages(Tracked):
    """Each stage of a batch from one worker, while a model trains. fetch is the rest of an item."""

    revision = 1
    params = (
        ["read", "transform", "fetch", "batchify", "handover", "wait", "forward", "backward"],
    )
    param_names = ["stage"]
    unit = "seconds"
    workload = training.stage

    def track_stage(self, stage: str) -> object:
        return self.value


class BatchParts(Tracked):
    """Each part of a batch, over all workers, under the measured commit's default configuration."""

    revision = 1
    params = ([*parts.STAGES, "rest"], ["measured", "reference"])
    param_names = ["part", "library"]
    unit = "seconds"
    workload = parts.part

    def track_part(self, part: str, library: str) -> object:
        return self.value


class Threaded(Timed):
    """One steady batch of harness.ThreadedDataLoader, with the dataset declared thread-safe."""

    revision = 1
    rounds = 1
    params = ([1, 2],)
    param_names = ["threads"]
    workload = dataloaders.threaded

    def time_batch(self, threads: int) -> None:
        self.run()


class ThreadedMemory(Tracked):
    """Peak PSS of harness.ThreadedDataLoader with 2 threads."""

    revision = 1
    unit = "bytes"
    workload = dataloaders.threaded_memory

    def track_peak(self) -> object:
        return self.value


class Reusing(Timed):
    """One steady batch of harness.DataLoader over the library's dataset."""

    revision = 1
    rounds = 1
    params = ([1, 2],)
    param_names = ["workers"]
    workload = dataloaders.reusing

    def time_batch(self, workers: int) -> None:
        self.run()


class ReusingMemory(Tracked):
    """Peak PSS of harness.DataLoader with 2 workers."""

    revision = 1
    unit = "bytes"
    workload = dataloaders.reusing_memory

    def track_peak(self) -> object:
        return self.value


class Split(Timed):
    """One batch of a loader over the library's dataset that harness.split_dataloader divided."""

    revision = 1
    rounds = 1
    params = ([1, 2, 4],)
    param_names = ["shards"]
    workload = dataloaders.split

    def time_batch(self, shards: int) -> None:
        self.run()
