"""The state of a process that measures: its imports, threads and children."""

import contextlib
import ctypes
import gc
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from importlib import import_module, metadata

from loaderbench.folders import cache_root

THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "NUMBA", "OPENCV_FOR_THREADS")
THIRD_PARTY = (
    *("numpy", "yaml", "av", "cv2", "scipy.ndimage", "numba", "hydra", "omegaconf"),
    *("torch", "torchvision", "torchcodec.decoders"),
)
# Cases are forked from this process, and share its pages.
FIRST_PID = os.getpid()
_PR_SET_PDEATHSIG = 1


def thread_limits() -> dict[str, str]:
    """Return the variables that give every pool one thread. Set them before the imports."""
    # numba's default threading layer kills a process that is forked after its first kernel.
    return {f"{pool}_NUM_THREADS": "1" for pool in THREAD_COUNTS} | {
        "NUMBA_THREADING_LAYER": "workqueue"
    }


def with_variables(environment: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Add a suite's own variables. If they set the size of a pool, our limits give way.

    A limit on one pool would otherwise override the suite's choice: OpenBLAS reads its own
    variable before OMP_NUM_THREADS.
    """
    limits = {f"{pool}_NUM_THREADS" for pool in THREAD_COUNTS}
    dropped = limits if limits & variables.keys() else set()
    return {name: value for name, value in environment.items() if name not in dropped} | {
        **variables
    }


def clean_environment() -> dict[str, str]:
    """Return this process's variables, without those that would change which code runs."""
    # With a prefix, bytecode outlives the checkout and one commit silently runs another's code.
    dropped = ("PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"LOADERBENCH_CACHE": str(cache_root())}


def installed_packages() -> list[str]:
    """List the packages in this Python, each as its name and its version."""
    return sorted({f"{package.name} {package.version}" for package in metadata.distributions()})


def installed_versions() -> dict[str, str]:
    """Map each package's normalized name to its version. Of two copies, the first counts."""
    packages = reversed([*metadata.distributions()])
    return {re.sub(r"[-_.]+", "-", one.name or "").lower(): one.version for one in packages}


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """Have Linux send this process the signal `by` when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, by)


def end_forks_with_us() -> None:
    """Make each child that the main thread forks from now on end with this process.

    Other threads' children are left alone, since Linux would end them with their thread.
    """
    by_main = [False]

    def before() -> None:
        by_main[0] = threading.current_thread() is threading.main_thread()

    def in_child() -> None:
        if by_main[0]:
            die_with_parent()

    if sys.platform == "linux":
        os.register_at_fork(before=before, after_in_child=in_child)


def preload(packages: Iterable[str] = THIRD_PARTY) -> None:
    """Import the third-party packages once, for every case that is forked from this process."""
    os.environ.update(thread_limits())
    import_for_forks(packages)


def import_for_forks(packages: Iterable[str]) -> None:
    """Import packages for the forks to share, and make the forks end with this process.

    Unlike `preload`, it leaves the environment variables as they are.
    """
    # On a time-out asv kills only its own child, which would leave the loader's workers behind.
    die_with_parent()
    end_forks_with_us()
    warnings.simplefilter("ignore")
    for name in packages:
        with contextlib.suppress(Exception):  # the cases that need it say why it is missing
            import_module(name)
    gc.freeze()  # or the first collection in each fork copies every page
