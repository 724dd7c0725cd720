"""The gate calls a benchmark as asv does, and reads a `track_` value by its unit."""

import json
import re
from collections import defaultdict

import pytest

from loaderbench.errors import UserError
from loaderbench.gate.instruments import timing
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.suites.configuration import Configuration, find
from loaderbench.gate.worker.messages import Task
from loaderbench.process import thread_limits
from loaderbench.project.own import OwnSuite

BENCHMARKS, CONFIGURATION = "asv_bench/benchmarks/bench.py", "asv_bench/asv.conf.json"
# Each process notes its variables, and then a letter for each hook and call.
NOTING_SUITE = """
    import json, os, sys
    sys.path.append(os.path.dirname(os.environ["ASV_CONF_DIR"]))
    import shapes
    warmup_time, repeat, rounds, logs = 0, 3, 1, {}

    def note(name, letter):
        if os.getpid() not in logs:
            file = logs[os.getpid()] = open(f"{os.environ['LOGS']}/{os.getpid()}", "a", 1)
            entries = open("/proc/self/environ").read().split("\\0")[:-1]
            start = dict(entry.split("=", 1) for entry in entries)
            print(json.dumps([name, dict(os.environ), start]), file=file)
        print(letter, file=logs[os.getpid()])

    class _Base:
        def note(self, letter):
            note(type(self).__name__, letter)
        def teardown(self):
            self.note("t")
        def call(self):
            self.note("c")
            return shapes.area(2)

    class _SetUp(_Base):
        def setup(self):
            self.note("s")

    class Plain(_SetUp):
        time_it = _Base.call

    class Numbered(_SetUp):
        number, time_it = 4, _Base.call

    class OnlyTeardown(_Base):
        number, time_it = 2, _Base.call

    class Tracked(_SetUp):
        track_it = _Base.call

    class Measured(_SetUp):
        unit, track_it = "bytes", _Base.call

    class Peak(_SetUp):
        peakmem_it = _Base.call

    class Raw(_SetUp):
        def timeraw_it(self):
            self.call()
            return "pass"
"""
MATRIX = {
    "matrix": {"env": {"COMMON": "yes"}, "env_nobuild": {"BACKEND": ["plain", "never", None]}},
    "exclude": [{"env_nobuild": {"BACKEND": "nev.*"}}],
}


def configure(project, **settings):
    content = {"version": 1, "project": "shapes", "repo": "..", **settings}
    project.write({CONFIGURATION: json.dumps(content)})


def read_logs(folder):
    """For each benchmark and backend: the orders of calls, and the variables of one process."""
    orders, variables = defaultdict(set), {}
    for file in folder.iterdir():
        first, *letters = file.read_text().splitlines()
        name, environment, at_the_start = json.loads(first)
        key = name, environment.get("BACKEND")
        assert at_the_start.get("BACKEND") == key[1]
        orders[key].add("".join(letters))
        variables[key] = environment
    return orders, variables


def rounds_in(orders):
    """The distinct stretches from one teardown to the next. Each process must end with one."""
    assert all(order.endswith("t") for order in orders)
    found = {stretch for order in orders for stretch in re.findall("[sc]*t", order)}
    return {re.sub("c{3,}", "c+", stretch) for stretch in found}


def test_the_order_of_calls_and_the_variables_are_those_of_real_asv(
    project, tmp_path, python, monkeypatch
):
    folders = {"env_dir": str(tmp_path / "env"), "results_dir": str(tmp_path / "results")}
    commands = {f"{step}_command": [] for step in ("build", "install", "uninstall")}
    here = {"plugins": [".here"], "environment_type": "here", "branches": ["HEAD"]}
    configure(project, **MATRIX, **folders, **commands, **here)
    # asv drops the matrix for an existing Python, and a virtualenv would need the network.
    plugin = """
        import sys
        from asv.environment import Environment
        class Here(Environment):
            tool_name, _executable = "here", sys.executable
            matches = classmethod(lambda cls, python: True)
            def __init__(self, conf, python, requirements, variables):
                self._python, self._requirements = python, {}
                super().__init__(conf, python, requirements, variables)
            def _setup(self): pass
            def find_executable(self, name): return sys.executable
            def run(self, args, **more): return self.run_executable("python", args, **more)
    """
    project.write({"shapes.py": "def area(size): return size * size", BENCHMARKS: NOTING_SUITE})
    project.write({"asv_bench/here.py": plugin})
    commit = project.commit()
    for name in "asv", "gate":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOGS", str(tmp_path / "asv"))
    for arguments in ["machine", "--yes"], ["run", "HEAD^!", "-e", "--launch-method", "forkserver"]:
        done = python("-m", "asv", *arguments, cwd=project.top / "asv_bench")
        assert done.returncode == 0, done.stdout + done.stderr
    project.edit("shapes.py", "size * size", "size**2")
    head = project.commit()
    monkeypatch.setenv("LOGS", str(tmp_path / "gate"))
    monkeypatch.chdir(project.top)
    with (
        OwnSuite(find(None), [tmp_path / "gate"]).gate() as gate,
        gate.sides(commit, head) as sides,
    ):
        names = gate.cases([], revisions=[commit, head])
        result = gate.compare(commit, head, names, timing=False, thorough=True)
        assert all(case.checked for case in result.cases)
        # One timed pair shows the order, which does not depend on the variables.
        for case in gate.listed.values():
            if case.timed and "plain" in case.variant:
                tasks = [Task(gate.suite, side, case) for side in sides]
                assert isinstance(gate.worker.call(timing.block, tasks, None), timing.TimedPair)

    their_orders, theirs = read_logs(tmp_path / "asv")
    our_orders, ours = read_logs(tmp_path / "gate")
    assert len(theirs) == len(names) == 14
    assert ours.keys() == theirs.keys()
    of_the_gate = {"LOADERBENCH_CACHE", "NUMBA_CACHE_DIR", "PYTHONHASHSEED", "PYTHONPATH", "TMPDIR"}
    of_the_place = {"ASV_ENV_DIR", "ASV_ENV_NAME", "ASV_ENV_TYPE", "PATH", "LOGS"}
    # asv sets these only for the environment into which it has just installed the commit.
    after_a_build = {"ASV_BUILD_DIR", "ASV_BUILD_CACHE_DIR", "ASV_COMMIT"}
    free = {*of_the_gate, *after_a_build, *thread_limits(), "PYTHONDONTWRITEBYTECODE"}
    for key in theirs:
        if key[0] == "Raw":  # each sample is one call, and it is set up once for all of them
            assert all(re.fullmatch("sc+t", order) for order in their_orders[key] | our_orders[key])
        else:
            assert rounds_in(our_orders[key]) == rounds_in(their_orders[key]), key
        assert ours[key].keys() - free == theirs[key].keys() - free
        assert {
            name for name in theirs[key].keys() - free if ours[key][name] != theirs[key][name]
        } <= of_the_place
        assert ours[key]["ASV_COMMIT"] in (commit, head)


def test_each_combination_of_variables_is_a_case(project, only):
    only(OutputInstrument)
    configure(
        project, matrix={"env_nobuild": {"BACKEND": ["plain", "fast"], "OMP_NUM_THREADS": "3"}}
    )
    library = """
        import os
        KIND = os.environ["BACKEND"]
        def make():
            return {"plain": 1, "fast": 100}[KIND]
    """
    suite = """
        import os, shapes
        class Made:
            params = range(5)
            def setup_cache(self):
                return shapes.make()
            def track_it(self, made, _):
                assert "OPENBLAS_NUM_THREADS" not in os.environ
                return made
    """
    project.write({"shapes.py": library, BENCHMARKS: suite})
    project.commit()
    project.edit("shapes.py", "100", "200")
    status, _, cases = project.compare("--no-timing")
    assert status == 1
    assert {name: case["worse"] for name, case in cases.items()} == {
        f"track_it({n}) [BACKEND={kind}]": ["output"] * (kind == "fast")
        for n in range(5)
        for kind in ("plain", "fast")
    }


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"matrix": {"env": {"A": "1"}, "numpy": []}}, "Unknown keys"),
        ({"matrix": {"env": ["A"]}}, "cannot expand the matrix"),
        ({"include": [{"env": {"A": "1"}}]}, "Python version"),
        ({"matrix": {"env": {"A=B": "1"}}}, "no environment variable can be"),
        ({"matrix": {"env": {f"V{n}": ["0", "1"] for n in range(40)}}}, "over 32 combinations"),
    ],
)
def test_a_matrix_that_cannot_be_used_is_refused(tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        _ = Configuration(tmp_path / "asv.conf.json", settings).variables


def test_requirements_and_pythons_add_no_combination(tmp_path):
    settings = {
        "pythons": ["3.11", "3.12"],
        "matrix": {"req": {"numpy": ["1", "2"]}, "env": {"A": [1]}},
        "include": [{"python": "3.13", "env_nobuild": {"B": "2"}}],
    }
    assert Configuration(tmp_path, settings).variables == [{"A": "1"}, {"B": "2"}]


def test_a_tracked_time_or_size_is_a_measure_where_lower_is_better(project, first_proof):
    library = "def cost(kind):\n    return {'rises': 10, 'falls': 30, 'stays': 20, 'zero': 0}[kind]"
    suite = """
        import shapes
        class _Cost:
            params = ["rises", "falls", "stays", "zero"]
            def track_it(self, kind):
                return shapes.cost(kind)
        class Time(_Cost):
            unit = "ms"
        class Size(_Cost):
            unit, type = "MiB", "memory"
        class Score(_Cost):
            unit = "points"
    """
    project.write({"shapes.py": library, BENCHMARKS: suite})
    project.commit()
    project.edit("shapes.py", "'rises': 10, 'falls': 30", "'rises': 12, 'falls': 15")
    _, result, _ = project.compare("--thorough")
    assert {case["name"]: case["worse"] for case in result["cases"] if case["worse"]} == {
        "bench.Time.track_it('rises')": ["time"],
        "bench.Size.track_it('rises')": ["memory"],
        "bench.Score.track_it('rises')": ["output"],
        "bench.Score.track_it('falls')": ["output"],
    }
    assert {case["state"] for case in result["cases"]} == {"checked"}
    assert "the size that it reports rose from 10 MB to 13 MB" in result["answer"]
