import subprocess
import sys

import pytest

# In a process of its own, since the heap's books are read only where there is one thread.
GROWTH = """
from harness.workloads.operation import Operation
from loaderbench.gate.instruments import usage

kept, things = [], [type("Thing", (), {{}})() for _ in range(2000)]
turns = iter(things)
def call():
    names = ["_".join(["a", "name"]) for _ in range(30)]
    for name in names:
        hasattr(next(turns), name)
    kept.extend(names[:{leaked}])

usage.WINDOW_CALLS = 20
print(usage.usage(Operation(call), [], 0, 1).growth)
"""


@pytest.mark.parametrize("leaked", [0, 30])
def test_names_that_python_caches_are_no_leak(leaked):
    code = GROWTH.format(leaked=leaked)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert (float(done.stdout) > 0) == bool(leaked)
