import os
import subprocess
import sys
import time

import pytest

from loaderbench import clock, undisturbed
from loaderbench.undisturbed import Clocks, UndisturbedClock, read_clocks


def test_a_sleep_counts():
    now = UndisturbedClock()
    start, reading = now(), read_clocks()
    time.sleep(0.05)
    assert now() - start >= 0.05
    assert read_clocks().undisturbed_since(reading) is None


def test_cpu_time_counts_until_the_process_waits(monkeypatch):
    readings = iter([Clocks(0, 0, 0), Clocks(10, 1, 0), Clocks(30, 2, 1)])
    monkeypatch.setattr(undisturbed, "read_clocks", readings.__next__)
    monkeypatch.setattr(undisturbed, "_cpu_clock_works", lambda: True)
    now = UndisturbedClock()
    assert [now(), now()] == [1, 21]


@pytest.mark.slow
def test_another_programs_time_on_the_core_does_not_count():
    if not undisturbed._cpu_clock_works():
        pytest.skip("this system's CPU clock is too coarse")
    script = """
import time
from loaderbench.undisturbed import UndisturbedClock
now = UndisturbedClock()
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
    monkeypatch.setattr(undisturbed, "read_clocks", lambda: Clocks(clock.now(), 1e-9, 0))
    monkeypatch.setattr(undisturbed, "_cpu_clock_works", undisturbed._cpu_clock_works.__wrapped__)
    assert Clocks(2, 1, 0).undisturbed_since(Clocks(0, 0, 0)) is None
