"""A project's own tests as cases.

Each row is a module of the library, a file of tests, and the edits of a change. All edits are made
at once, and judged in one comparison.
"""

import json
import shutil
from functools import partial

import pytest

from loaderbench.gate import engine
from loaderbench.gate.queue.options import Options
from tests.support.own import OwnProject

ONE = "def f(): return 1"
SAME, OTHER = ("return 1", "return 2 - 1"), ("return 1", "return 2")
CALLS = "def test_it(): lib.f()"
TABLE = """
_made = {}
def f(key):
    _made or _made.update(a=1, b=2)
    return _made[key]
"""
COUNTED = """
def test_it():
    with open(os.environ["COUNTS"] + "/runs", "a") as file:
        runs = file.write(".") + file.tell()
    assert lib.f() and runs > 2
"""
# The last two parts are the kind in which the test `test_it` is worse, and what the answer says.
STOPPED = {
    "unasserted": (ONE, CALLS, [OTHER], "output", "its result: 1 became 2"),
    "asserted": (ONE, "def test_it(): assert lib.f() == 1", [OTHER], "failure", "lib.f() == 1"),
    "cached": (
        TABLE,
        "def test_first(): lib.f('a')\ndef test_it(): lib.f('b')",
        [("b=2", "b=3")],
        *("output", "2 became 3"),
    ),
    "crash": (
        ONE,
        f"{CALLS}\ndef test_next(): pass",
        [("return 1", "import os; os._exit(3)")],
        *("failure", "exited with status 3"),
    ),
    "captured": (
        "def f(): print('one')",
        "def test_it(capsys): lib.f()",
        [("one", "two")],
        *("output", "printed"),
    ),
    "cannot_be_set_up_on_the_base": (
        ONE,
        f"import pytest\n@pytest.fixture(autouse=True)\ndef made(): pass\n{CALLS}",
        [("return 1", "return 2\ndef g(): pass"), ("made(): pass", "made(): lib.g()")],
        *("output", "1 became 2"),
    ),
    "beside_a_new_name": (
        ONE,
        f"{CALLS}\n# more",
        [("return 1", "return 2\ndef g(): pass"), ("# more", "g = lib.g\ndef test_g(): g()")],
        *("output", "1 became 2"),
    ),
    "logged": (
        "def f(log): log.warning('one')",
        "import logging, unittest\ndef test_it():\n    log = logging.getLogger('its')\n"
        "    with unittest.TestCase().assertLogs(log): lib.f(log)",
        [("'one'", "'two'")],
        *("output", "two"),
    ),
    "broken_test": (ONE, CALLS, [("lib.f()", "assert lib.f() == 5")], "failure", "== 5"),
    "unittest": (
        ONE,
        "import unittest\nclass Its(unittest.TestCase):\n    def test_it(self): lib.f()",
        [OTHER],
        *("output", "1 became 2"),
    ),
}
COVERED = {
    "rewritten": (ONE, CALLS, [SAME]),
    "descriptor": (
        "def _one(): return 1\nclass Lookup:\n    def __get__(self, *_): return _one\n"
        "class Its: f = Lookup()",
        "def test_it(): lib.Its().f()",
        [("return _one", "return (_one,)[0]")],
    ),
    "runs_a_script": (
        ONE,
        "import subprocess, sys\ndef test_it(tmp_path):\n"
        "    (script := tmp_path / 'script.py').write_text('pass')\n"
        "    lib.f(), subprocess.run([sys.executable, script], check=True)",
        [SAME],
    ),
    "edited": (ONE, CALLS, [OTHER, ("lib.f()", "assert lib.f()")]),
    "fixed": (ONE, "def test_it(): assert lib.f() == 2", [OTHER]),
    "fixed_by_removing_a_line": (
        "def f():\n    x = 1\n    x += 1\n    return x",
        "def test_it(): assert lib.f() == 1",
        [("    x += 1\n", "")],
    ),
    "added": (
        ONE,
        "# more",
        [("def f", "def g(): return 3\ndef f"), ("# more", "g = lib.g\ndef test_it(): g()")],
    ),
    "run_details": (
        "import os, random, time\ndef f(x): return x\ndef now(): return time.time(), os.getpid()",
        "import random\nfrom unittest import mock\ndef test_it(tmp_path):\n"
        "    lib.f([tmp_path / 'a', random.Random().random(), mock.Mock()]), lib.now()",
        [("return x", "return (x,)[0]")],
    ),
    "address": (
        "def f(x): return x and 1\ndef g(x): return hex(id(x))",
        "def test_it(): lib.f(1), lib.g(object())",
        [("def f(x): return x and 1", "kept = [object()]\ndef f(x): return kept and x and 1")],
    ),
    "logs": (
        "def f(log): log.warning('one')",
        "import logging, unittest\ndef test_it():\n    log = logging.getLogger('its')\n"
        "    with unittest.TestCase().assertLogs(log): lib.f(log)",
        [("log.warning('one')", "\n    log.warning('on' + 'e')")],
    ),
    "logs_to_pytest": (
        "import logging\ndef f(log): log.warning('one')",
        "import logging\ndef test_it(): lib.f(logging.getLogger('its_own'))",
        [("def f(log): log.warning('one')", "def f(log):\n    log.warning('on' + 'e')")],
    ),
    "hash_of_its_path": (
        "import zlib\ndef f(): return 1\ndef key(): return zlib.crc32(__file__.encode())",
        "def test_it(tmp_path): lib.f(), lib.key()",
        [SAME],
    ),
    "partial": (
        "import functools\ndef _add(x, by): return x + by\n"
        "def f(): return functools.partial(_add, by=1)",
        "def test_it(): lib.f()(2)",
        [("by): return x + by", "n): return x + n"), ("by=1", "n=1")],
    ),
    "imports_later": (
        "def f(): return 1.0",
        CALLS,
        [("return 1.0", "import colorsys; return colorsys.rgb_to_hsv(1.0, 0, 0)[1]")],
    ),
    "random_id": (
        ONE,
        "import pytest\n@pytest.mark.parametrize('x', [1], ids=[os.urandom(4).hex()])\n"
        "def test_it(x): lib.f()",
        [SAME],
    ),
}
UNCOVERED = {
    "flaky": (ONE, COUNTED, [SAME]),
    "expected_to_fail": (
        ONE,
        "import pytest\n@pytest.mark.xfail\ndef test_it(): assert lib.f() == 5",
        [SAME],
    ),
    "notices_the_recorder": (
        "def f(): yield 1",
        "import types\ndef test_it(): assert type(lib.f()) is types.GeneratorType",
        [("yield 1", "yield 2 - 1")],
    ),
    "fails_anyway": (ONE, "def test_it(): assert lib.f() == 5", [SAME]),
    "writes": (ONE, "def test_it(): open(os.environ['OWN_FILE'], 'w'), lib.f()", [SAME]),
}
ROWS = STOPPED | COVERED | UNCOVERED
SETTINGS = "[pytest]\naddopts = -x --lf -n 2 --import-mode=importlib"


def without_a_suite(top, commit, inline):
    project = OwnProject(top, commit, inline)
    shutil.rmtree(top / "asv_bench")
    return project


@pytest.fixture(scope="module")
def judged(tmp_path_factory, commit, inline):
    folder = tmp_path_factory.mktemp("pytest")
    project, files = without_a_suite(folder / "shapes", commit, inline), {}
    (folder / "counts").mkdir()
    for name, (library, tests, *_) in ROWS.items():
        tests = tests.replace('os.environ["COUNTS"]', repr(str(folder / "counts")))
        tests = tests.replace("os.environ['OWN_FILE']", repr(str(project.top / "pytest.ini")))
        files[f"shapes/{name}.py"] = library
        files[f"tests/test_{name}.py"] = f"import os, shapes.{name} as lib\n{tests}"
    project.write(files | {"shapes/__init__.py": "", "pytest.ini": SETTINGS})
    project.write({"tests/test_unreached.py": "def test_it(): pass"})
    project.write({"tests/test_lacks_a_package.py": "def test_it(): import not_installed"})
    project.commit()
    for name, (_, _, edits, *_) in ROWS.items():
        for old, new in edits:
            is_the_librarys = old in files[f"shapes/{name}.py"]
            project.edit(
                f"shapes/{name}.py" if is_the_librarys else f"tests/test_{name}.py", old, new
            )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOADERBENCH_CACHE", str(folder.parent / "cache of all projects"))
        patch.setenv("LOADERBENCH_HOME", str(folder))
        patch.setattr(engine, "Options", partial(Options, enough=len(ROWS)))
        options = "--json", "--no-timing", "--writable", folder / "counts"
        done = project.run("compare", "HEAD", *options)
    assert done.stdout, done.stderr
    result = json.loads(done.stdout)
    return {case["name"]: case for case in result["cases"]}, "\n".join(result["not_covered"])


def its_test(cases, name, test="test_it"):
    [case] = [cases[one] for one in cases if f"/test_{name}.py" in one and f"::{test}" in one]
    return case


@pytest.mark.parametrize("name", STOPPED)
def test_a_new_failure_or_other_output_stops_the_merge(judged, name):
    case, (*_, kind, words) = its_test(judged[0], name), STOPPED[name]
    assert case["worse"] == [kind], case
    assert words in case["output_difference"] + case["reason"]


@pytest.mark.parametrize("name", COVERED)
def test_what_is_harmless_or_meant_covers_its_code(judged, name):
    case = its_test(judged[0], name)
    assert (case["worse"], case["state"]) == ([], "checked"), case
    assert f"shapes/{name}.py" not in judged[1]


@pytest.mark.parametrize("name", UNCOVERED)
def test_a_test_that_cannot_be_compared_raises_no_alarm(judged, name):
    case = its_test(judged[0], name)
    assert case["worse"] == [], case
    assert (f"shapes/{name}.py" in judged[1]) == (name != "flaky")


def test_an_edited_test_has_its_changed_output_listed(judged):
    assert "1 became 2" in its_test(judged[0], "edited")["output_difference"]


def test_a_crash_costs_only_its_own_test(judged):
    assert its_test(judged[0], "crash", "test_next")["state"] != "unchecked"


def test_a_failure_on_both_sides_is_a_gap_only_if_changed_code_ran(judged):
    assert its_test(judged[0], "fails_anyway")["state"] == "unchecked"
    assert its_test(judged[0], "lacks_a_package")["state"] == "skipped"


def test_a_test_cannot_write_the_users_files(judged):
    assert "--writable" in its_test(judged[0], "writes")["reason"]


def test_tests_are_used_for_what_no_benchmark_covers(project):
    project.write(
        {
            "shapes.py": "def f(): return 1\ndef g(): return 3",
            "asv_bench/benchmarks/bench.py": "import shapes\ndef track_f(): return shapes.f()",
            "tests/test_g.py": "import shapes\ndef test_g(): shapes.g()\ndef test_other(): pass",
            "tests/test_a.py": "import pytest\ndef test_skips(): pytest.skip('not here')",
        }
    )
    project.commit()
    project.edit("shapes.py", "return 1\ndef g(): return 3", "return 2 - 1\ndef g(): return 4 - 1")
    _, result, _ = project.compare("--no-timing")
    assert "--tests" in result["answer"]
    _, result, _ = project.compare("--no-timing", "--tests")
    assert result["decision"] == "safe"
    states = [case["state"] for case in result["cases"]]
    assert states == ["checked", "skipped", "checked", "not reached"]


def test_bisect_follows_a_test(project, home):
    shutil.rmtree(project.top / "asv_bench")
    project.write({"test_f.py": "import shapes\ndef test_f(): shapes.f()"})
    commits = []
    for value in "1", "2", "1 + 1":
        project.write({"shapes.py": f"def f(): return {value}"})
        commits.append(project.commit())
    done = project.run("bisect", commits[0], "HEAD", "-b", "test_f", "--no-timing", "--json")
    assert json.loads(done.stdout)["commit"] == commits[1]


@pytest.mark.slow
def test_only_the_calls_into_the_library_are_timed(project, home):
    shutil.rmtree(project.top / "asv_bench")
    test = "import shapes\ndef test_f():\n    sum(range(10**6))\n    shapes.f()"
    project.write({"shapes.py": "def f(): sum(range(10_000))", "test_f.py": test})
    project.commit()
    project.edit("shapes.py", "10_000", "30_000")
    _, result, _ = project.compare()
    assert result["cases"][0]["worse"] == ["time"]


@pytest.mark.slow
def test_a_slowdown_is_confirmed_in_a_test_that_needs_an_earlier_one(project, home):
    shutil.rmtree(project.top / "asv_bench")
    tests = (
        "import shapes\nleft = []\ndef test_first(): shapes.f(0), left.append(1)\n"
        "def test_f(): shapes.f(left[0] * 100_000)"
    )
    project.write({"shapes.py": "def f(n): sum(range(n))", "test_f.py": tests})
    project.commit()
    project.edit("shapes.py", "range(n)", "range(3 * n)")
    _, result, _ = project.compare()
    assert result["cases"][1]["worse"] == ["time"]


def test_the_settings_of_tools_and_a_file_that_only_a_test_reads_raise_no_alarm(
    tmp_path, commit, inline, home
):
    project = without_a_suite(tmp_path / "shapes", commit, inline)
    tests = "import pathlib, shapes\ndef test_it(): shapes.f(), pathlib.Path('tox.ini').read_text()"
    settings = "[project]\nname = 'shapes'\nversion = '1'\n[tool.ruff]\nline-length = 80\n"
    settings += "[tool.poetry]\ndescription = 'Circles'\n"
    project.write({"shapes.py": ONE, "tests/test_it.py": tests, "pyproject.toml": settings})
    project.write({"tox.ini": "[old]"})
    project.commit()
    project.edit("shapes.py", *SAME)
    project.edit("pyproject.toml", "'1'\n[tool.ruff]\nline-length = 80", "'2'\n[tool.mypy]")
    project.edit("pyproject.toml", "Circles", "Squares")
    project.write({"tox.ini": "[new]"})
    assert project.run("compare", "HEAD", "--no-timing").stdout.startswith("Safe")
