"""Each side runs its own revision, though the project is installed or has to be built."""

import json

import pytest

from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.git import git

PACKAGE, BENCHMARKS = "src/shapes/__init__.py", "asv_bench/benchmarks/bench.py"
LIBRARY = "def area(size): return size * size"


def worse(cases):
    return {name: case["worse"] for name, case in cases.items() if case["worse"]}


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
        version = os.environ["SETUPTOOLS_SCM_PRETEND_VERSION"]
        with zipfile.ZipFile(f"{folder}/shapes-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("shapes/_tag.py", f"TAG = {version!r}")
            wheel.writestr("shapes/_version.py", f"VERSION = {os.getenv('FLAVOUR', 1)}")
            wheel.writestr("shapes-1.dist-info/METADATA", "Name: shapes\\nVersion: 1")
            for source in pathlib.Path("src/shapes").glob("*.c"):
                headers = sysconfig.get_path("include")
                subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source], check=True)
                wheel.write("a.out", f"shapes/{source.stem}.so")
        return f"shapes-{version}-py3-none-any.whl"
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


def test_the_version_of_a_new_tag_needs_no_cover(project, building, tmp_path):
    library = "from ._tag import TAG\ndef two(): return 2"
    suite = "import shapes\ndef track_two(): return shapes.two()"
    project.write({PACKAGE: library, BENCHMARKS: suite})
    project.commit()
    git(project.top, "tag", "v1.0")
    project.edit(PACKAGE, "return 2", "return 1 + 1")
    project.commit()
    git(project.top, "tag", "v2.0")
    options = "--json", "--no-timing", "--writable", tmp_path / "log"
    done = project.run("compare", "v1.0", "v2.0", *options)
    assert json.loads(done.stdout)["not_covered"] == []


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
