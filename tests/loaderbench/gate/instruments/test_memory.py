import pytest

# In a process of its own, since the heap's books are read only where there is one thread.
GROWTH = """
from loaderbench.operation import Operation
from loaderbench.gate.instruments import memory

kept, things = [], [type("Thing", (), {{}})() for _ in range(2000)]
turns = iter(things)
def call():
    names = ["_".join(["a", "name"]) for _ in range(30)]
    for name in names:
        hasattr(next(turns), name)
    kept.extend(names[:{leaked}])

memory.WINDOW_CALLS, memory.WINDOW_SECONDS = 20, 3600
print(memory.usage(Operation(call), [], 0, 1).growth)
"""


@pytest.mark.parametrize("leaked", [0, 30])
def test_names_that_python_caches_are_no_leak(python, leaked):
    done = python("-c", GROWTH.format(leaked=leaked))
    assert (float(done.stdout) > 0) == bool(leaked)


TEMPORARIES = """
import numpy as np
from loaderbench import counts
from loaderbench.operation import Operation

x = np.ones(10**5)
def call():
    for _ in range({}):
        y = x + 1
        del y
print(counts.work(Operation(call), "<string>").allocated)
"""


@pytest.mark.parametrize("count", [1, 6])
def test_temporaries_between_two_calls_are_counted(python, count):
    done = python("-c", TEMPORARIES.format(count))
    assert float(done.stdout) == pytest.approx(count * 800_000, rel=0.01)
