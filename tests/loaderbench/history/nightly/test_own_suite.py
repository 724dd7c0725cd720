"""`nightly` and `publish` on a project's own asv suite, and on a plain class in ours."""

import json
import shutil
import subprocess
import sys

import pytest

from harness.folders import SUITE
from loaderbench.git import git

LIBRARY = "import time\ndef area(size):\n    return size * size\n"
BENCHMARKS = """
    import shapes

    class Area:
        params = [2, 3]
        repeat, warmup_time, rounds = 2, 0, 1

        def setup(self, size):
            self.size = size

        def time_area(self, size):
            shapes.area(self.size)

        def track_inverse(self, size):
            return 1 / (shapes.area(size) - 9)
"""


def test_a_night_finds_the_commit_that_slowed_a_plain_suite(own):
    own.write({"shapes.py": LIBRARY, "asv_bench/benchmarks/bench.py": BENCHMARKS})
    own.commit()
    done = own.run("nightly")
    assert done.returncode == 0, done.stdout + done.stderr
    own.edit("shapes.py", "    return", "    time.sleep(0.002)\n    return")
    slow = own.commit()
    own.write({"README.md": "Words."})
    own.commit()
    assert own.run("nightly").returncode == 1
    site = own.top / "asv_bench/.asv/loaderbench/html"
    summary = json.loads((site / "nightly.json").read_text())
    assert summary["measured"] == [slow]
    alarms = {(alarm["case"], alarm["kind"], alarm["head"]) for alarm in summary["alarms"]}
    assert alarms == {(f"bench.Area.time_area({size})", "slower", slow) for size in (2, 3)}
    assert own.run("publish").returncode == 0
    page = (site / "overview.html").read_text()
    assert "Benchmarks of shapes" in page
    assert "ZeroDivisionError" in page
    assert "reference library" not in page
    assert git(own.top, "status", "--porcelain") == ""


PLAIN = """
import refanto.interpolators

class Plain:
    repeat, warmup_time, rounds = 2, 0, 1

    def time_it(self):
        refanto.interpolators.Interpolator.__name__
"""


@pytest.mark.slow
def test_a_plain_class_in_our_suite_is_measured_and_compared(home):
    for package in "harness", "loaderbench", "benchmarks", "reference":
        shutil.copytree(SUITE / package, home / package)
    shutil.copy(SUITE / "asv.conf.json", home)
    (home / "benchmarks/mine.py").write_text(PLAIN)
    command = [sys.executable, "-m", "loaderbench", "nightly", "HEAD~2..", "--bench", "^mine"]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [evidence] = home.glob(".asv/other-results/*/evidence.jsonl")
    assert "mine.Plain.time_it" in evidence.read_text()
