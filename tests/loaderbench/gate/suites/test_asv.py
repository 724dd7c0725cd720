"""`compare`, `bisect` and `profile` on a project's own asv suite, as it is."""

import json
import os
import sys
import tempfile

import psutil
import pytest

from loaderbench.gate import profiling
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from tests.support.inline import all_end, announcing

LIBRARY = """
    import time

    def area(size):
        return size * size

    def corners(count):
        return [(n, n + 1) for n in range(count)]

    def table():
        return {"sides": 4}

    def unused():
        return 0

    class Box:
        def __init__(self):
            self._sides = [1, 2]
"""
SUITE = """
    import functools, pathlib, random
    from asv_runner.benchmarks.mark import SkipNotImplemented, skip_benchmark, skip_for_params
    import shapes

    def time_function():
        shapes.area(3)

    def timeraw_import():
        return "shapes.area(3)", "import shapes"

    def track_area():
        return shapes.area(4)

    def track_chance():
        return shapes.area(random.SystemRandom().random())

    def peakmem_corners():
        shapes.corners(1000)

    def mem_corners():
        return shapes.corners(100)

    def time_box():
        shapes.area(1), shapes.Box()

    def time_nothing():
        assert shapes.area(1) is not None

    def time_gives_up():
        raise SkipNotImplemented("not today")

    @skip_benchmark
    def time_left_out():
        raise ValueError

    class Sized:
        params = [2, 5, 7]
        param_names = ["size"]

        def setup(self, size):
            if size == 7:
                raise NotImplementedError("too large")
            self.__sizes = [size]

        def teardown(self, size):
            assert len(self.__sizes) <= 1

        @skip_for_params([(5,)])
        def time_consumes(self, size):
            for _ in range(1):
                with open(__file__):
                    shapes.area(self.__sizes.pop())

    class Cached:
        number = 3

        def setup_cache(self):
            pathlib.Path("made.txt").open("x").write("here")
            return shapes.table()

        def time_one(self, table):
            table["sides"], pathlib.Path("made.txt").read_text()

        def time_two(self, table):
            result = table["sides"] * 2
"""
PACKAGE, BENCHMARKS = "src/shapes/__init__.py", "asv_bench/benchmarks/bench.py"
OF_AREA = "time_function", "track_area", "time_consumes(2)", "time_box"


@pytest.fixture
def shapes(project):
    project.write({PACKAGE: LIBRARY, BENCHMARKS: SUITE})
    project.commit()
    return project


def worse(cases):
    return {name: case["worse"] for name, case in cases.items() if case["worse"]}


def test_a_tracked_hash_of_the_sides_path_is_no_change(project, only):
    only(OutputInstrument)
    library = "import zlib\ndef key(): return zlib.crc32(__file__.encode()) + 0"
    suite = "import shapes\ndef track_key(): return shapes.key()"
    project.write({PACKAGE: library, BENCHMARKS: suite})
    project.commit()
    project.edit(PACKAGE, "+ 0", "- 0")
    status, result, cases = project.compare("--no-timing")
    assert (status, result["decision"]) == (0, "not verified")
    assert "varies" in cases["track_key"]["why_not_comparable"]


def test_a_harmless_change_passes_and_says_what_was_not_compared(shapes, only):
    only(OutputInstrument, SamplingInstrument)
    shapes.edit(PACKAGE, "size * size", "size**2")
    shapes.edit(PACKAGE, "self._sides = [1, 2]", "self._edges = 1, 2")
    shapes.edit(PACKAGE, "return 0", "return 1")
    shapes.write({"asv_bench/benchmarks/broken.py": "import absent", "tests/test_it.py": "x = 1"})
    status, result, cases = shapes.compare("--no-timing")
    assert (status, worse(cases)) == (0, {})
    assert "time_left_out" not in cases
    reached = {name for name, case in cases.items() if case["reached"]}
    assert reached == {*OF_AREA, "timeraw_import", "track_chance", "time_nothing"}
    compared = {name for name, case in cases.items() if case["output_compared"]}
    assert compared == {*OF_AREA, "time_nothing"}
    assert "varies" in cases["track_chance"]["why_not_comparable"]
    skipped = {name: case["reason"] for name, case in cases.items() if case["verdict"] == "skipped"}
    assert skipped == {
        "time_gives_up": "not today",
        "time_consumes(5)": "the benchmark skips it",
        "time_consumes(7)": "too large",
    }
    gaps = "\n".join(result["not_covered"])
    assert "broken.py cannot be imported: ModuleNotFoundError" in gaps
    assert "no case runs unused" in gaps
    assert "test_it" not in gaps


def test_changed_output_and_memory_are_found_with_no_edit_to_the_benchmarks(shapes):
    shapes.edit(PACKAGE, "size * size", "size + size + 1")
    shapes.edit(PACKAGE, '"sides": 4', '"sides": 5')
    shapes.edit(PACKAGE, "    return [(n", "    b'x' * (count * 50_000)\n    return [(n")
    status, _, cases = shapes.compare("--no-timing")
    assert status == 1
    assert worse(cases) == {
        **dict.fromkeys([*OF_AREA, "time_one", "time_two", "time_nothing"], ["output"]),
        "peakmem_corners": ["memory"],
    }
    assert "9 became 7" in cases["time_function"]["output_difference"]


def test_a_larger_object_is_worse(shapes):
    shapes.edit(
        PACKAGE, "[(n, n + 1) for n in range(count)]", "[*zip(range(count), range(1, count + 1))]"
    )
    shapes.commit()
    shapes.edit(PACKAGE, "[*zip(range(count), range(1, count + 1))]", "Roomy(count)")
    roomy = """
def Roomy(count):
    found = type("Corners", (list,), {"__copy__": lambda self: Roomy(count)})()
    found.extend((n, n + 1) for n in range(count))
    found.room = bytearray(5000)
    return found
"""
    shapes.edit(PACKAGE, "import time\n", roomy)
    status, result, cases = shapes.compare("--no-timing", "-b", r"\.mem_")
    assert (status, worse(cases)) == (1, {"mem_corners": ["memory"]})
    assert "its object grew" in result["answer"]


@pytest.mark.slow
def test_a_slowdown_in_a_new_process_is_measured(shapes, first_proof):
    shapes.edit(PACKAGE, "    return size * size", "    time.sleep(0.01)\n    return size * size")
    status, _, cases = shapes.compare("-b", "timeraw_import")
    assert (status, worse(cases)) == (1, {"timeraw_import": ["time"]})
    assert cases["timeraw_import"]["seconds"][1] >= 0.01


def test_a_benchmark_file_that_head_breaks_fails_alone_and_a_time_out_holds(shapes, only):
    only(OutputInstrument)
    more = "asv_bench/benchmarks/more/"
    shapes.write(
        {
            f"{more}__init__.py": "def time_own(): 1",
            f"{more}a.py": "from shapes import unused\ndef time_a(): 1",
        }
    )
    shapes.write(
        {f"{more}b.py": "import shapes\ndef time_b(): shapes.area(1)\ntime_b.timeout = 0.3"}
    )
    shapes.edit(PACKAGE, "def unused", "def renamed")
    shapes.edit(PACKAGE, "return size * size", "time.sleep(600)")
    status, _, cases = shapes.compare("--no-timing", "-b", "more")
    assert (status, worse(cases)) == (1, {"time_a": ["failure"], "time_b": ["failure"]})
    assert "ImportError" in cases["time_a"]["reason"]
    assert "hung" in cases["time_b"]["reason"]
    assert "time_own" in cases


def test_a_suite_may_declare_tags_checks_and_an_oracle(project, loaderbench, only):
    only(OutputInstrument)
    suite = """
        import os, shapes
        area = (lambda size: size * size) if os.getenv("PLAIN") else shapes.area

        class Area:
            def time_it(self):
                area(2)

            def output_checks(self):
                return {"a negative size": lambda: area(-3)}

        def time_idle():
            sum(range(9))
    """
    declared = "tags.control.names = ['idle']\noracle.PLAIN = 'yes'"
    project.write({PACKAGE: "def area(size): return 2 * size", BENCHMARKS: suite})
    project.write({"asv_bench/benchmarks/loaderbench.toml": declared})
    project.commit()
    project.edit(PACKAGE, "2 * size", "size**2")
    status, _, cases = project.compare("--no-timing")
    assert (status, list(cases), cases["time_it"]["right"]) == (0, ["time_it"], "head")
    assert "a negative size" in cases["time_it"]["output_difference"]
    project.write({"asv_bench/benchmarks/loaderbench.toml": "tags.controls.names = []"})
    done = loaderbench("compare", "HEAD", cwd=project.top)  # this process has read the file
    assert done.returncode == 2
    assert "loaderbench.toml: tags.controls" in done.stderr


def test_bisect_and_profile_take_a_plain_suite(shapes, tmp_path, only, monkeypatch):
    only(OutputInstrument)
    monkeypatch.setattr(profiling, "_draw", lambda _: True)  # which test_profiling.py covers
    monkeypatch.setattr(profiling, "SECONDS", 0)
    first = shapes.commit()
    shapes.edit(PACKAGE, "size * size", "size**2")
    shapes.commit()
    shapes.edit(PACKAGE, "size**2", "size**3")
    culprit = shapes.commit()
    shapes.commit()
    done = shapes.run("bisect", first, "HEAD", "-b", "time_function", "--no-timing", "--json")
    assert json.loads(done.stdout)["commit"] == culprit
    done = shapes.run("profile", "-b", "time_function|Cached", "--out", tmp_path / "out")
    assert done.returncode == 0
    assert "shapes/__init__.py:area" in done.stdout
    assert len(list((tmp_path / "out").rglob("*.pstats"))) == 3


def test_the_suite_is_found_or_named(shapes, tmp_path, home):
    def listed(*options):
        done = shapes.run("compare", "--list", "-b", "time_function", *options)
        return done.stdout.strip() or done.stderr

    assert listed() == "bench.time_function"
    (shapes.top / "other").mkdir()
    (shapes.top / "other/asv.conf.json").write_text('{"version": 1, "repo": ".."}')
    assert "several asv suites" in listed()
    assert "Check benchmark_dir" in listed("--suite", "other")
    assert "no asv.conf.json" in listed("--suite", "src")
    shapes.edit("asv_bench/asv.conf.json", '"repo"', '"default_benchmark_timeout": NaN, "repo"')
    assert "is nan. Write seconds" in listed("--suite", "asv_bench")
    shapes.edit("asv_bench/asv.conf.json", "NaN", "60")
    (shapes.top / "asv_bench").rename(tmp_path / "elsewhere")
    (shapes.top / "other/asv.conf.json").unlink()
    assert "has no asv.conf.json" in listed()
    assert listed("--suite", tmp_path / "elsewhere/asv.conf.json") == "bench.time_function"


@pytest.mark.parametrize(
    "pattern, imported",
    [
        (r"^quick\.", False),
        ("^qui", False),
        ("quick", True),
        ("^quick|slow", True),
        ("^q?s?l?o?w?.*it", True),
    ],
)
def test_a_module_that_a_pattern_rules_out_is_not_imported(project, pattern, imported):
    folder = "asv_bench/benchmarks"
    project.write({f"{folder}/quick.py": "def time_it(): 1", f"{folder}/slow.py": "1 / 0"})
    project.commit()
    done = project.run("compare", "--list", "-b", pattern)
    assert done.stdout.split() == ["quick.time_it"]
    assert ("slow.py cannot be imported" in done.stderr) == imported


def test_our_files_are_no_memory_of_a_case_when_tmpdir_is_in_shared_memory(own):
    suite = "import shapes\ndef time_it(): open(shapes.__path__[0] + '/table.txt').read(1)"
    own.write({PACKAGE: "", "src/shapes/table.txt": "a", BENCHMARKS: suite})
    own.commit()
    (own.top / "src/shapes/table.txt").write_text("a" * 31_000_000)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        status, _, cases = own.compare("--no-timing", env={"TMPDIR": folder})
    before, after = cases["time_it"]["memory"]
    assert status == 0
    assert after - before < 5e6


def test_what_a_killed_run_leaves_goes_with_the_next(own, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    (scratch / "loaderbench-mine").mkdir()
    environment = {"TMPDIR": str(scratch)}
    own.write({PACKAGE: "", BENCHMARKS: "import shapes\ndef time_it(): 1"})
    own.commit()
    with announcing(tmp_path) as (line, wait):
        own.write({PACKAGE: line})
        command = [
            sys.executable,
            "-m",
            "loaderbench",
            "compare",
            "HEAD",
            "--writable",
            tmp_path / "pipes",
        ]
        with psutil.Popen(command, cwd=own.top, env=os.environ | environment) as first:
            try:
                wait(first)
                running, family = set(os.listdir(scratch)), first.children(recursive=True)
                own.write({PACKAGE: ""})
                own.run("compare", "--list", env=environment)
                assert len(running) == 4
                assert set(os.listdir(scratch)) >= running
            finally:
                first.kill()
    assert all_end(family)
    own.run("compare", "--list", env=environment)
    assert os.listdir(scratch) == ["loaderbench-mine"]
