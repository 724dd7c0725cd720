"""The asv suite. A class whose name starts with Control never calls the measured library."""

import sys

from harness.workloads.preload import preload_library
from loaderbench import process

# The first argument of asv's runner says what it does. Listing the suite needs no heavy imports.
if sys.argv[1:2] in (["run"], ["run_server"]) and sys.argv[0].endswith("benchmark.py"):
    process.preload()
    preload_library(compile_kernels=sys.argv[1] == "run_server")
