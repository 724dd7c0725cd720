"""Whole comparisons: every reached case is timed, and the answer comes in time."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.queue import jobs
from tests.support.inline import all_end, announcing

LIBRARY = """
    def area(size):
        return size * size

    def label(size):
        return size + 1

    def border(size):
        if size > 100:
            return wide(size)
        return 4 * size

    def wide(size):
        return size * 4
"""
SUITE = """
    import os, shapes

    def time_area(size):
        shapes.area(size)
    time_area.params = [1, 2, 3]

    def time_label():
        shapes.label(1)

    def time_border():
        shapes.border(int(os.environ.get("SHAPES_SIZE", 500)))
"""
PACKAGE, BENCHMARKS = "shapes.py", "asv_bench/benchmarks/bench.py"
DECLARED = "asv_bench/benchmarks/loaderbench.toml"
SMALL = "[small]\nSHAPES_SIZE = '5'\n"


@pytest.fixture
def shapes(project, only):
    only(OutputInstrument, SamplingInstrument, ResourcesInstrument)
    project.write({PACKAGE: LIBRARY, BENCHMARKS: SUITE, DECLARED: SMALL})
    project.commit()
    return project


def on_the_head(factors):
    """Made-up seconds, by the end of each case's name."""

    def seconds(task):
        factor = factors.get(task.case.name.rpartition(".")[2], 1)
        return factor if task.side.commit.endswith("-dirty") else 1

    return seconds


def test_every_reached_case_is_weighed_and_timed_and_one_goes_on(shapes, made_up_times):
    shapes.edit(PACKAGE, "size * size", "size**2")
    made_up_times(lambda _: 1)
    done = shapes.run("compare", "HEAD")
    first, _, *table = done.stdout.partition("\nThe ratio")[0].strip().splitlines()
    assert first == "Safe: same output and memory, and no slower, in the 3 cases that it reaches."
    assert [" ".join(row.split()) for row in table] == [
        "Checked Cases",
        "Reached by the change 3 of 5",
        "Same output 3",
        "Compared only at the suite's small size 2",
        "No more memory 3",
        "Not over 25 % slower 2",
        "Not over 2 % slower 1",
    ]


@pytest.mark.parametrize("case", ["time_area(1)", "time_area(3)"])
def test_a_slowdown_in_any_one_case_is_confirmed(shapes, made_up_times, case):
    shapes.edit(PACKAGE, "size * size", "size**2")
    made_up_times(on_the_head({case: 1.3}))
    status, result, cases = shapes.compare()
    assert (status, cases[case]["worse"]) == (1, ["time"])
    assert "confirming" in result["spent"]


def test_a_case_may_have_a_threshold_of_its_own(shapes, made_up_times):
    shapes.write({DECLARED: "[[cases]]\npattern = 'area.3'\nthreshold = '50%'"})
    shapes.edit(PACKAGE, "size * size", "size**2")
    made_up_times(on_the_head({"time_area(3)": 1.3}))
    assert shapes.compare()[1]["decision"] == "safe"


def test_the_answer_leads_with_the_largest_gain_and_names_each_case_that_lost(
    shapes, made_up_times
):
    shapes.write({DECLARED: "headline = 'area.2'"})
    shapes.edit(PACKAGE, "size * size", "size**2")
    gains = {"time_area(1)": 1 / 7.5, "time_area(2)": 0.9}
    made_up_times(on_the_head(gains))
    assert shapes.compare()[1]["answer"].startswith(
        "Safe, and faster: bench.time_area(1) is 7.5 times as fast (and 1 more got faster). "
        "In real use, bench.time_area(2) is 1.11 times as fast."
    )
    made_up_times(on_the_head(gains | {"time_area(2)": 2, "time_area(3)": 3}))
    _, result, cases = shapes.compare()
    assert [name for name in cases if cases[name]["worse"]] == ["time_area(2)", "time_area(3)"]
    assert "It gains too: bench.time_area(1) is 7.5 times as fast" in result["answer"]


def test_a_difference_ends_the_comparison_before_the_clock(shapes):
    shapes.edit(PACKAGE, "size * size", "size * size + (size == 2)")
    status, result, cases = shapes.compare()
    assert (status, cases["time_area(2)"]["worse"]) == (1, ["output"])
    assert "timing" not in result["spent"]


def test_code_that_only_the_full_size_runs_is_compared_there(shapes):
    shapes.edit(PACKAGE, "size * 4", "size * 5")
    status, _, cases = shapes.compare("--no-timing")
    assert (status, cases["time_border"]["worse"]) == (1, ["output"])


def test_more_memory_in_any_one_case_is_found(shapes):
    shapes.edit(PACKAGE, "size * size", "bool(b'x' * (5 * 10**7 * (size == 3))) * 0 + size * size")
    status, _, cases = shapes.compare("--no-timing")
    assert (status, cases["time_area(3)"]["worse"]) == (1, ["memory"])


def test_a_docstring_is_compared_and_not_timed_and_needs_no_cover(shapes):
    shapes.edit(PACKAGE, "def wide(size):", 'def wide(size):\n    "Words."')
    _, result, cases = shapes.compare()
    assert result["decision"] == "safe"
    assert {(case["output_compared"], case["blocks"]) for case in cases.values()} == {(True, 0)}


def test_documentation_and_workflows_are_answered_without_a_case(shapes):
    shapes.write({BENCHMARKS: "1 / 0"})
    shapes.commit()
    shapes.write({"size.ipynb": "{}", "docs/range.md": "Words.", ".github/workflows/ci.yml": ""})
    for arguments in ["HEAD"], [f"{shapes.commit()}~", "HEAD"]:
        shapes.write({"docs/range.md": "Other words."})
        done = shapes.run("compare", *arguments, "--strict")
        assert done.returncode == 0
        assert done.stdout.startswith("Safe: only documentation and workflows change")


def test_cases_that_do_not_fit_in_memory_together_run_one_after_the_other(
    shapes, tmp_path, monkeypatch
):
    (marks := tmp_path / "marks").mkdir()
    alone = f"""
        import fcntl, shapes
        def time_it(size):
            global held
            if "held" not in globals():
                fcntl.flock(held := open({f"{marks}/lock"!r}, "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shapes.area(size)
        time_it.params = [1, 2]
    """
    shapes.write({BENCHMARKS: alone})
    shapes.edit(PACKAGE, "size * size", "size**2")
    monkeypatch.setattr(jobs, "RESERVED_SHARE", 1)
    _, _, cases = shapes.compare("--writable", marks, "--threshold", "900%")
    assert [case["reason"] for case in cases.values() if not case["blocks"]] == []
    assert {case["verdict"] for case in cases.values()} <= {"same", "inconclusive"}


def test_at_the_deadline_what_is_left_is_unchecked_and_a_log_has_had_its_lines(own, tmp_path):
    own.write({PACKAGE: LIBRARY, BENCHMARKS: SUITE})
    own.commit()
    own.edit(PACKAGE, "return size + 1", "return __import__('time').sleep(600)")
    own.edit(PACKAGE, "size * size", "size**2")
    code = "from loaderbench import cli, progress; progress.LOG_SECONDS = 0.2; cli.main()"
    command = [sys.executable, "-P", "-c", code, "compare", "HEAD", "--json", "--deadline", "1"]
    done = subprocess.run(command, cwd=own.top, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (result["decision"], result["stopped"]) == ("not verified", "the deadline came")
    assert "the deadline came" in result["answer"]
    assert " s] " in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_run_that_is_stopped_gives_its_answer_so_far_and_leaves_no_process(own, tmp_path, ending):
    own.write({PACKAGE: LIBRARY, BENCHMARKS: SUITE})
    own.commit()
    with announcing(tmp_path) as (line, wait):
        own.edit(
            PACKAGE, "return size + 1", f"__import__('subprocess').Popen(['sleep', '600']); {line}"
        )
        command = [sys.executable, "-P", "-m", "loaderbench", "compare", "HEAD"]
        command += ["--writable", tmp_path / "pipes"]
        with psutil.Popen(
            command, cwd=own.top, env=os.environ, stdout=subprocess.PIPE, text=True
        ) as run:
            wait(run)
            family = run.children(recursive=True)
            run.send_signal(ending)
            answer = run.communicate()[0]
    assert run.returncode == 128 + ending
    assert answer.startswith("Not verified: nothing was found to be worse, but it was stopped with")
    assert "of 5 cases unchecked" in answer
    assert all_end(family)


@pytest.mark.parametrize(
    "declared, words",
    [
        ("pattern = '('", "not a regular expression"),
        ("pattern = 'a'\ntolerance = -1", "write a tolerance from 0"),
        ("pattern = 'a'\nthreshold = 1.1", "could mean 1.1% or 10%"),
        ("pattern = 'a'\ntreshold = '5%'", "cases.0.treshold"),
    ],
)
def test_a_wrong_allowance_is_refused(shapes, declared, words):
    shapes.write({DECLARED: f"[[cases]]\n{declared}"})
    done = shapes.run("compare", "HEAD")
    assert done.returncode == 2
    assert words in done.stderr
