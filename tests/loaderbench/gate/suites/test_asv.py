"""`compare`, `bisect` and `profile` on a project's own asv suite, as it is."""

import json
import os
import sys
import tempfile

import psutil
import pytest

from loaderbench.gate import profiling
from loaderbench.gate.instruments.counts import CountsInstrument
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
    assert compared == set(OF_AREA) - {"time_box"}
    assert "the output of 4 was not compared" in result["answer"]
    assert "varies" in cases["track_chance"]["why_not_comparable"]
    assert "private" in cases["time_box"]["why_not_comparable"]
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
        **dict.fromkeys([*OF_AREA, "time_one", "time_two"], ["output"]),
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
def test_a_slowdown_in_a_new_process_is_measured(shapes):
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


@pytest.mark.parametrize("install", ["copy", "path", "finder"])
def test_each_side_imports_its_own_revision_though_the_project_is_installed(
    project, tmp_path, install, only
):
    only(OutputInstrument, CountsInstrument)
    track = "import shapes\ndef track_it(): return shapes.area(3)\n"
    raw = "def timeraw_it(): return 'import shapes; assert shapes.area(3) == 9'"
    project.write({"shapes/__init__.py": LIBRARY, BENCHMARKS: track + raw})
    project.commit()
    (site := tmp_path / "site").mkdir()
    if install == "copy":
        (site / "shapes.py").write_text("def area(size): return 9")
    elif install == "finder":
        file = str(project.top / "shapes/__init__.py")
        spec = f"importlib.util.spec_from_file_location(n, {file!r})"
        (site / "sitecustomize.py").write_text(
            "import importlib.util, sys, types\n"
            f"find = lambda n, *_: {spec} if n == 'shapes' else None\n"
            "sys.meta_path.append(types.SimpleNamespace(find_spec=find))"
        )
    project.edit("shapes/__init__.py", "size * size", "size + size")
    path = project.top if install == "path" else site
    _, _, cases = project.compare("--no-timing", env={"PYTHONPATH": str(path)})
    assert worse(cases) == {"track_it": ["output"], "timeraw_it": ["failure"]}


BACKEND = """
    import os, pathlib, subprocess, sysconfig, zipfile

    def build_wheel(folder, *_, **__):
        with open(LOG, "a") as log:
            print("built", file=log)
        with zipfile.ZipFile(f"{folder}/shapes-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("shapes/_version.py", f"VERSION = {os.getenv('FLAVOUR', 1)}")
            wheel.writestr("shapes-1.dist-info/METADATA", "Name: shapes\\nVersion: 1")
            for source in pathlib.Path("src/shapes").glob("*.c"):
                headers = sysconfig.get_path("include")
                subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source], check=True)
                wheel.write("a.out", f"shapes/{source.stem}.so")
        return "shapes-1-py3-none-any.whl"
"""
PYPROJECT = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
EXTENSION = """
    #include <Python.h>
    static PyObject *sides(PyObject *self, PyObject *args) { return PyLong_FromLong(4); }
    static PyMethodDef methods[] = {{"sides", sides, METH_NOARGS, 0}, {0}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME", 0, -1, methods};
    PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&module); }
"""


@pytest.fixture
def building(project, tmp_path, only):
    """Runs `compare` on a project that has to be built, and counts the builds so far."""
    only(OutputInstrument)
    project.write({"backend.py": BACKEND.replace("LOG", repr(f"{tmp_path}/log/builds"))})
    project.write({"pyproject.toml": PYPROJECT})
    (log := tmp_path / "log/builds").parent.mkdir()

    def run():
        options = "--no-timing", "--writable", log.parent
        return *project.compare(*options), len(log.read_text().split())

    return run


def test_a_generated_version_file_is_built_and_reaches_nothing(project, building):
    library = "from ._version import VERSION\ndef one(): return VERSION\ndef two(): return 2"
    suite = "import shapes\ndef track_one(): return shapes.one()\ndef track_two(): shapes.two()"
    project.write({PACKAGE: library, BENCHMARKS: suite})
    project.commit()
    project.edit(PACKAGE, "return 2", "return 3")
    status, _, cases, _ = building()
    assert (status, worse(cases)) == (1, {"track_two": ["output"]})
    assert not cases["track_one"]["reached"]


def test_a_case_that_needs_another_build_is_unchecked(project, building):
    library = "from ._version import VERSION\ndef one(): return VERSION + 1"
    project.write(
        {PACKAGE: library, BENCHMARKS: "import shapes\ndef track_it(): return shapes.one()"}
    )
    project.edit(
        "asv_bench/asv.conf.json", '"repo"', '"matrix": {"env": {"FLAVOUR": [5, 7]}}, "repo"'
    )
    project.commit()
    project.edit(PACKAGE, "+ 1", "+ 2")
    _, _, cases, _ = building()
    assert "6 became 7" in cases["track_it [FLAVOUR=5]"]["output_difference"]
    assert "a build with another FLAVOUR" in cases["track_it [FLAVOUR=7]"]["why_unchecked"]


def test_compiled_code_is_built_once_and_reaches_the_cases_that_load_it(project, building, program):
    program("cc")
    for name in "square", "other":
        project.write({f"src/shapes/{name}.c": EXTENSION.replace("NAME", name)})
        suite = f"from shapes import {name}\ndef time_{name}(): {name}.sides()"
        project.write({f"asv_bench/benchmarks/{name}.py": suite})
    project.write({PACKAGE: "", "src/shapes/square.so": "left by an earlier build"})
    project.commit()
    project.edit("src/shapes/square.c", "FromLong(4)", "FromLong(5)")
    for _ in range(2):
        status, result, cases, builds = building()
        assert (status, worse(cases), builds) == (1, {"time_square": ["output"]}, 2)
        assert not cases["time_other"]["reached"]
        assert result["not_covered"] == []
    project.edit("src/shapes/square.c", "FromLong(5)", "FromLong(")
    status, _, cases, _ = building()
    assert status == 1
    assert "cannot be built" in cases["time_square"]["reason"]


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
