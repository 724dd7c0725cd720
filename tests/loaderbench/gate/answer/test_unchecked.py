"""A case that did not run shows nothing, in whichever way it was stopped."""

import pytest

from loaderbench.gate.instruments.output import OutputInstrument

LIBRARY = """
    import os, time

    def size(n):
        return min(n, 10**9)

    def load(name):
        if name == "slow":
            time.sleep(600)
        if name == "broken":
            raise KeyError(name)
        return name
"""
SUITE = """
    import os, time, shapes

    def time_small():
        shapes.size(1)

    class Full:
        def setup(self):
            with open("/dev/full", "w") as file:
                file.write("data")
        def time_full(self):
            shapes.size(1000)

    def time_refused():
        open(os.path.join(os.environ["ASV_CONF_DIR"], "dataset.cache"), "w").close()
        shapes.size(1000)

    def time_hangs():
        time.sleep(600)
        shapes.size(1000)
    time_hangs.timeout = 0.3

    def scenario_saving():
        def save():
            with open("/dev/full", "w") as file:
                file.write("data")
            return shapes.size(1000)
        return {"a small size": lambda: shapes.size(1), "a saved size": save}

    def time_skips():
        shapes.size(1000)
    time_skips.skip_params = [()]
"""
FIXES = """
    import pathlib, shapes

    def time_slow():
        shapes.load("slow")
    time_slow.timeout = 0.3

    def time_broken():
        shapes.load("broken")

    def time_flaky():
        mark = pathlib.Path(MARKS, "ran")
        if not mark.exists():
            mark.touch()
            raise ConnectionError("the server is not up yet")
        shapes.load("other")
"""


@pytest.fixture
def shapes(project, only, tmp_path):
    only(OutputInstrument)
    project.write({"shapes.py": LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    project.write(
        {"asv_bench/benchmarks/fixes.py": FIXES.replace("MARKS", repr(f"{tmp_path}/marks"))}
    )
    project.commit()
    return project


def states(cases):
    return {name: case["state"] for name, case in cases.items()}


def test_a_case_that_is_stopped_on_both_sides_is_unchecked(shapes):
    shapes.edit("shapes.py", "10**9", "255")
    status, result, cases = shapes.compare("--no-timing", "--strict", "-b", r"bench\.")
    assert (status, result["decision"]) == (2, "not verified")
    assert states(cases) == {
        **dict.fromkeys(["time_full", "time_refused", "time_hangs", "saving"], "unchecked"),
        "time_small": "checked",
        "time_skips": "skipped",
    }
    assert "No space left" in cases["time_full"]["why_unchecked"]
    assert "No space left" in cases["saving"]["why_unchecked"]
    assert "dataset.cache" in cases["time_refused"]["why_unchecked"]
    assert "hung" in cases["time_hangs"]["why_unchecked"]
    assert len(result["not_covered"]) == 4
    assert result["answer"].endswith("--bench left out 3 cases.")


def test_a_case_that_always_fails_can_be_left_out(shapes):
    shapes.edit("shapes.py", "10**9", "10**8")
    options = "--no-timing", "--strict", "-b", r"^bench\..*small", "-b", r"^bench\.Full"
    status, result, cases = shapes.compare(*options, "--accept", "failure:Full")
    assert (status, result["decision"]) == (0, "safe")
    assert states(cases) == {"time_small": "checked", "time_full": "accepted"}
    assert "left out 4 cases, and all cases in 1 file that it did not import" in result["answer"]


def test_only_an_error_that_recurs_on_the_base_is_fixed(shapes, tmp_path):
    (marks := tmp_path / "marks").mkdir()
    shapes.edit("shapes.py", "time.sleep(600)", "pass")
    shapes.edit("shapes.py", "raise KeyError(name)", "pass")
    options = "--no-timing", "-b", "fixes", "--writable", marks
    _, result, cases = shapes.compare(*options)
    assert [name for name, case in cases.items() if case["verdict"] == "fixed"] == ["time_broken"]
    assert "on base: it hung" in cases["time_slow"]["why_unchecked"]
    assert "not in every run" in cases["time_flaky"]["why_unchecked"]
    assert result["decision"] == "not verified"


def test_a_parameter_that_the_head_drops_is_unchecked(project):
    suite = "import shapes\ndef track_it(kind): return shapes.kinds()[0]\n"
    project.write({"asv_bench/benchmarks/bench.py": suite + "track_it.params = shapes.kinds()"})
    project.write({"shapes.py": "def kinds():\n    return [1, 2]"})
    project.commit()
    project.edit("shapes.py", "[1, 2]", "[1]")
    _, _, cases = project.compare("--no-timing")
    assert states(cases) == {"track_it(1)": "checked", "track_it(2)": "unchecked"}
