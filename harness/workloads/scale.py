"""The sizes at which labs meet trouble: many trials, and many sessions."""

from harness import synthetic
from harness.library import measured
from harness.workloads import configs, dataloaders
from harness.workloads.data import Data, scratch_view
from loaderbench.operation import Operation

# A video comes with a blank and an image. Small frames keep it to 250 MB.
MANY_TRIALS = synthetic.Size("trials", 64, 18, 32, videos=3334, frames=90, intervals=20)
MANY_SESSIONS = 30


def trials(unit: str) -> Operation:
    """Time "first_open", "open" or "item" on a session of 10,000 trials."""
    library = measured()
    library.module("datasets")
    config = library.config(configs.training())
    folder = scratch_view(synthetic.sessions(1, MANY_TRIALS)[0])
    if unit == "item":
        return dataloaders.items(library.dataset(folder, config))

    def forget() -> None:
        (folder / "screen/combined_meta.json").unlink(missing_ok=True)

    def call() -> int:
        return len(library.dataset(folder, config))

    return Operation(call, output=call, prepare=forget if unit == "first_open" else None)


def first_batch(workers: int) -> Operation:
    """Make a loader over many sessions, and wait for its first batch."""
    return dataloaders.first_batch("multisession", workers, MANY_SESSIONS, data=Data("standard"))


def steady(workers: int) -> Operation:
    """Take one steady batch from a loader over many sessions."""
    return dataloaders.steady("multisession", workers, MANY_SESSIONS, data=Data("standard"))


def memory(workers: int) -> int:
    """Return the peak PSS, in bytes, of a loader over many sessions."""
    return dataloaders.peak_memory(lambda: steady(workers))
