"""Real pairs of processes, on benchmarks whose own timer counts ticks. So every ratio is exact."""

import json

import pytest

from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.queue import timer

LIBRARY = """
    TICKS = [0]

    def work():
        TICKS[0] += 10

    def area(known):
        TICKS[0] += 10
        if known:
            return known[0]
        known.append(4)
        return 4
"""
SUITE = """
    import shapes

    def timer():
        return shapes.TICKS[0] / 1e6

    def time_work():
        shapes.work()

    class Warm:
        number = 4
        known = []
        def teardown(self):
            self.known.clear()
        def time_area(self):
            shapes.area(self.known)

    time_work.timer = Warm.time_area.timer = timer
"""
WORK = "def work():\n    TICKS[0] += 10"


@pytest.fixture
def shapes(project, only, monkeypatch):
    only(OutputInstrument)
    monkeypatch.setattr(timer, "PROFILING", 0)
    project.write({"shapes.py": LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    project.commit()
    return project


def test_a_benchmarks_own_timer_is_used_and_a_slowdown_is_confirmed(shapes):
    shapes.edit("shapes.py", WORK, f"{WORK} + 5")
    status, result, cases = shapes.compare("-b", "work")
    assert status == 1
    assert cases["time_work"]["ratio"] == pytest.approx(1.5)
    assert "confirming" in result["spent"]


def test_a_stall_in_every_tenth_call_is_slower(shapes):
    shapes.edit("shapes.py", WORK, f"{WORK} + 100 * (TICKS[0] % 200 == 90)")
    _, _, cases = shapes.compare("-b", "work", "--accept", "time")  # which spares the confirmation
    assert cases["time_work"]["worse"] == ["time"]


def test_the_calls_after_the_first_count_where_asv_makes_several_in_a_row(shapes):
    shapes.edit("shapes.py", "return known[0]", "TICKS[0] += 40\n        return abs(5)")
    _, _, cases = shapes.compare("-b", "Warm")
    assert cases["time_area"]["worse"] == ["output", "time"]
    assert cases["time_area"]["seconds"] == pytest.approx([10e-6, 40e-6])
    assert cases["time_area"]["functions"]  # whatever the noise, `abs` has grown


def test_what_is_slower_only_in_one_python_blocks_no_merge(shapes):
    """Its forks' parent is the worker at first, and then a Python that the worker started."""
    in_the_worker = "b'worker.server' in open('/proc/self/cmdline', 'rb').read()"
    shapes.edit("shapes.py", WORK, f"BIAS = {in_the_worker}\n{WORK} + 90 * BIAS")
    status, result, cases = shapes.compare("-b", "work")
    assert "confirming" in result["spent"]
    assert (status, cases["time_work"]["worse"]) == (0, [])


def test_bisect_steps_over_a_broken_commit(shapes):
    source = shapes.top / "shapes.py"
    working = source.read_text()
    source.write_text("broken(")
    broken = shapes.commit()
    source.write_text(working)
    shapes.commit()
    shapes.edit("shapes.py", WORK, f"{WORK} + 90")
    slow = shapes.commit()
    found = json.loads(shapes.run("bisect", "HEAD~3", "HEAD", "-b", "work", "--json").stdout)
    assert (found["outcome"], found["commit"], found["broken"]) == ("found", slow, [broken])
    found = json.loads(shapes.run("bisect", "HEAD~3", "HEAD~", "-b", "work", "--json").stdout)
    assert (found["outcome"], found["commit"]) == ("no change", None)
