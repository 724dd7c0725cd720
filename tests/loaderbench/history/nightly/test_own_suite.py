"""`nightly` and `publish` on a project's own asv suite, and on a plain class in ours."""

import csv
import json
import shutil

import pytest

from loaderbench.folders import SUITE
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


SCENARIOS = """
    import shapes

    def scenario_sides():
        return {"a square": lambda: shapes.sides("square")}

    def scenario_later():
        raise NotImplementedError("there are no circles yet")
"""
SIDES = "def sides(shape):\n    return 4\n"


@pytest.mark.slow
def test_a_night_finds_the_commits_that_slowed_a_plain_suite_and_changed_a_scenario(own):
    own.write({"shapes.py": LIBRARY + SIDES, "asv_bench/benchmarks/bench.py": BENCHMARKS})
    own.write({"asv_bench/benchmarks/checks.py": SCENARIOS})
    own.commit()
    done = own.run("nightly")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("## First results of 6 cases, with no baseline")
    own.edit("shapes.py", "return 4", "return 5")
    wrong = own.commit()
    own.edit("shapes.py", "    return size", "    time.sleep(0.002)\n    return size")
    slow = own.commit()
    cause = f'commit = "{slow[:7]}"\nkind = "slower"\ncases = "time_area"\ntext = "It sleeps"'
    own.write({"asv_bench/benchmarks/loaderbench.toml": f"[[causes]]\n{cause}"})
    noted = own.commit()
    own.write({"README.md": "Words."})
    own.commit()
    assert own.run("nightly").returncode == 1
    site = own.top / "asv_bench/.asv/loaderbench/html"
    summary = json.loads((site / "nightly.json").read_text())
    assert summary["measured"] == [noted, slow, wrong]
    alarms = {(alarm["case"], alarm["kind"], alarm["head"]) for alarm in summary["alarms"]}
    slower = {(f"bench.Area.time_area({size})", "slower", slow) for size in (2, 3)}
    assert alarms == {*slower, ("checks.sides", "output changed", wrong)}

    with (site / "findings.csv").open(newline="") as file:
        listed = {(row["commit"], row["case"], row["text"]): row for row in csv.DictReader(file)}
    for told in (*summary["alarms"], *summary["findings"]):
        row = listed[told["head"], told["case"], told["reason"]]
        assert float(row["ratio"] or 0) == pytest.approx(told["ratio"] or 0, rel=1e-4)
    assert "It sleeps. " in (site / f"commits/{slow[:8]}.html").read_text()
    page = (site / f"commits/{wrong[:8]}.html").read_text()
    assert "4 became 5" in page
    assert "1 scenario checked its output, and 1 could not run on both commits" in page
    assert (site / "benchmarks/checks.sides.html").exists()

    assert own.run("nightly").returncode == 0
    summary = json.loads((site / "nightly.json").read_text())
    assert (summary["compared"], summary["comparisons_left"]) == (0, 0)
    page = (site / "overview.html").read_text()
    assert "Benchmarks of shapes" in page
    assert "ZeroDivisionError" in page
    assert "reference library" not in page
    assert git(own.top, "status", "--porcelain") == ""


@pytest.mark.slow
def test_a_scenario_that_works_again_is_judged_by_the_last_commit_that_worked(own):
    scenario = "from shapes import sides\ndef scenario_sides():\n    number = sides('square')\n"
    scenario += "    return {'a square': lambda: number}\n"
    own.write({"shapes.py": LIBRARY + SIDES, "asv_bench/benchmarks/bench.py": BENCHMARKS})
    own.write({"asv_bench/benchmarks/checks.py": scenario})
    own.commit()
    options = "nightly", "--bench", "checks", "--bench", r"track_inverse\(2"
    site = own.top / "asv_bench/.asv/loaderbench/html"
    assert own.run(*options).returncode == 0
    for old, new, kind in ("4", "four", "failed"), ("four", "5", "output changed"):
        own.edit("shapes.py", f"return {old}", f"return {new}")
        head = own.commit()
        assert own.run(*options).returncode == 1
        [alarm] = json.loads((site / "nightly.json").read_text())["alarms"]
        assert (alarm["head"], alarm["kind"]) == (head, kind)
    (site.with_name("results") / "evidence.jsonl").unlink()
    assert "could not" not in own.run("confirm").stdout
    assert own.run("publish").returncode == 0
    assert "4 became 5" in (site / f"commits/{head[:8]}.html").read_text()


TRACKED = """
    import os
    import shapes

    def track_accuracy():
        return shapes.accuracy() if os.environ["MODE"] == "new" else 1

    def track_wait():
        return shapes.wait() if os.environ["MODE"] == "old" else 1

    track_wait.unit = "ms"

    if os.environ["MODE"] == "new":
        def track_noise():
            return shapes.noise()

        def track_words():
            return os.environ["MODE"]
"""


@pytest.mark.slow
def test_tracked_values_raise_alarms_under_each_of_the_matrixs_variables(own):
    matrix = '"matrix": {"env": {"MODE": ["old", "new"]}},'
    own.edit("asv_bench/asv.conf.json", '"version": 1,', f'"version": 1, {matrix}')
    library = (
        "import os\ndef accuracy(): return {0}\ndef wait(): return {1}\n"
        "def noise(): return {0} + int.from_bytes(os.urandom(4), 'big')\n"
    ).format
    own.write({"shapes.py": library(0.99, 10), "asv_bench/benchmarks/b.py": TRACKED})
    own.commit()
    assert own.run("nightly").returncode == 0
    own.write({"shapes.py": library(0.1, 30)})
    head = own.commit()
    assert own.run("nightly").returncode == 1

    site = own.top / "asv_bench/.asv/loaderbench/html"
    summary = json.loads((site / "nightly.json").read_text())
    assert {alarm["case"]: alarm["kind"] for alarm in summary["alarms"]} == {
        "b.track_accuracy [MODE=new]": "output changed",
        "b.track_wait [MODE=old]": "slower",
    }
    assert summary["checked"] == 4
    noise, words = (
        summary["unchecked"][f"b.track_{name} [MODE=new]"] for name in ("noise", "words")
    )
    assert "varies from run to run" in noise
    assert "it returned 'new'" in words
    page = (site / f"commits/{head[:8]}.html").read_text()
    assert "0.99 became 0.1" in page
    assert "3.0× slower" in page
    assert "1 case not checked" in page
    assert 'id="unchecked"' in (site / "overview.html").read_text()
    [regression] = json.loads((site / "regressions.json").read_text())["regressions"]
    assert regression[2] == {"env-MODE": "old"}


PLAIN = """
import refanto.interpolators

class Plain:
    repeat, warmup_time, rounds = 2, 0, 1

    def time_it(self):
        refanto.interpolators.Interpolator.__name__
"""


@pytest.mark.slow
def test_a_plain_class_in_our_suite_is_measured_and_compared(home, without_torch, python):
    for package in "harness", "loaderbench", "benchmarks", "reference":
        shutil.copytree(SUITE / package, home / package)
    shutil.copy(SUITE / "asv.conf.json", home)
    (home / "benchmarks/mine.py").write_text(PLAIN)
    done = python("-m", "loaderbench", "nightly", "HEAD~2..", "-b", "^mine", cwd=home, anew=True)
    assert done.returncode == 0, done.stdout + done.stderr
    [evidence] = home.glob(".asv/other-results/*/evidence.jsonl")
    assert "mine.Plain.time_it" in evidence.read_text()
