"""One video trial in each of NumPy's formats."""

from harness.workloads import numpy_loading
from harness.workloads.cases import Timed


class ControlRead(Timed):
    """Opening the file and reading all of it, 60 frames in a row, or 16 scattered frames."""

    revision = 1
    rounds = 1
    params = (
        ["npy", "npy_mmap", "raw_memmap", "npz", "npz_compressed"],
        ["whole", "chunk", "scattered"],
        ["warm", "cold"],
    )
    param_names = ["storage", "rows", "page_cache"]
    workload = numpy_loading.read

    def time_read(self, storage: str, rows: str, page_cache: str) -> None:
        self.run()
