import os
import subprocess
import sys
import time

import pytest

from loaderbench import system


def test_a_sleep_counts():
    now = system.UndisturbedClock()
    start, reading = now(), system.read_clocks()
    time.sleep(0.05)
    assert now() - start >= 0.05 and system.read_clocks().undisturbed_since(reading) is None


@pytest.mark.skipif(not system._cpu_clock_works(), reason="this system's CPU clock is too coarse")
def test_another_programs_time_on_the_core_does_not_count():
    script = """
import time
from loaderbench import system
now = system.UndisturbedClock()
start, wall, end = now(), time.perf_counter(), time.thread_time() + 0.1
while time.thread_time() < end:
    pass
print(now() - start, time.perf_counter() - wall)
"""

    def one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    with subprocess.Popen([sys.executable, "-c", "while 1: pass"], preexec_fn=one_core) as other:
        try:
            said = subprocess.check_output([sys.executable, "-c", script], preexec_fn=one_core)
        finally:
            other.kill()
    own, wall = map(float, said.split())
    assert 0.1 <= own < 0.8 * wall


def test_a_system_that_counts_no_waits_gets_the_wall_clock(monkeypatch):
    monkeypatch.setattr(system, "read_clocks", lambda: system.Clocks(time.perf_counter(), 1e-9, 0))
    monkeypatch.setattr(system, "_cpu_clock_works", system._cpu_clock_works.__wrapped__)
    assert system.Clocks(2, 1, 0).undisturbed_since(system.Clocks(0, 0, 0)) is None
