"""What a change reaches. It must never leave out a case whose output or work changes."""

import ast
import copy
import random

import pytest

from loaderbench.gate.change import Change, Checkout
from loaderbench.gate.change.plan import HEAD
from loaderbench.gate.change.planner import plan_of
from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.sides import Side
from loaderbench.gate.worker import pool
from loaderbench.gate.worker.messages import Call, Task

LIBRARY = """
    import inspect, multiprocessing, os, pathlib, runpy, subprocess, sys, threading, warnings
    import numba
    def in_thread(): return 0
    def in_worker(): return 0
    def in_child(): return 0
    def idle(): return 0
    def kernel(): return 0
    def started(runner, target):
        (one := runner(target=target)).start(), one.join()
    HERE = pathlib.Path(__file__).parent
    WAYS = {
        "thread": lambda: started(threading.Thread, in_thread),
        "worker": lambda: started(multiprocessing.Process, in_worker),
        "child": lambda: subprocess.call([sys.executable, "-c", "import shapes;shapes.in_child()"]),
        "program": lambda: os.system("true"),
        "compiler": lambda: numba.compiled(kernel)(),
        "source": lambda: bool(inspect.getsource(idle)),
        "run_path": lambda: bool(runpy.run_path(str(HERE / "script.py"))),
        "data": lambda: (HERE / "tests/used.yaml").read_text()[0],
        "warning": lambda: warnings.warn("which quotes this file"),
    }
"""
COMPILER = """
    def compiled(function):
        assert not function.__code__.co_names, "it can compile only constants"
        return lambda: 0
"""
SUITE = """
    import shapes
    def track_it(way): shapes.WAYS[way]()
    track_it.params = list(shapes.WAYS)
"""


def test_probes_fire_in_threads_and_children_and_what_has_none_counts_as_reached(project, only):
    only(OutputInstrument)
    files = {"shapes/script.py": "def f(): return 0", "shapes/tests/used.yaml": "a: 0"}
    files |= {"shapes/__init__.py": LIBRARY, "numba.py": COMPILER}
    project.write(files | {"asv_bench/benchmarks/bench.py": SUITE})
    project.commit()
    project.write({name: text.replace(" 0", " +0") for name, text in files.items() if "/" in name})
    _, result, cases = project.compare("--no-timing")
    assert [name for name, case in cases.items() if not case["reached"]] == ["track_it('warning')"]
    assert {case["state"] for case in cases.values()} == {"checked", "not reached"}
    uncovered = {gap.rpartition(" ")[2] for gap in result["not_covered"]}
    assert uncovered == {"idle", "kernel", "f"}


def checkout_of(folder, package):
    return Checkout(Side(folder, (folder,), only_package=package))


MUTANTS = 120
CASES = (
    r"Sequence.time.*'linear', 'memmap'|PhaseShifted.time.*'nearest', 'memmap'|Spikes.time_interp"
    r"|Screen.time.*'quarter', False|TimeInterval.*True|Item.time_item.False"
    r"|Steady.*'multi_epoch', 2|Steady.*'concat', 0"
)
OTHER = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}


def mutation(node):
    """A field of the node and another value for it, or None."""
    match node:
        case ast.Constant(value=bool(value)):
            return "value", not value
        case ast.Constant(value=int(value) | float(value)):
            return "value", value + 1
        case ast.Constant(value=str(value)) if not value.endswith("."):  # no docstring
            return "value", value + "x"
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in OTHER:
            return "op", OTHER[type(op)]()
        case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
            return "test", ast.UnaryOp(ast.Not(), test)
        case ast.FunctionDef(decorator_list=[_, *rest]):
            return "decorator_list", rest
        case ast.FunctionDef(name=name):
            return "name", f"{name}_gone"
        case ast.ClassDef(bases=[_]):
            return "bases", []
        case ast.Assign() | ast.Return():
            return "value", ast.Constant(None)
    return None


def mutated(base, mutants):
    """The checkout with these mutants in it. Only its copy in memory has them."""
    head = copy.copy(base)
    head.files = dict(base.files)
    for file in {file for file, _ in mutants}:
        nodes = list(ast.walk(tree := ast.parse(base.files[file])))
        for node in (nodes[index] for name, index in mutants if name == file):
            setattr(node, *mutation(node))
        head.files[file] = ast.unparse(tree).encode()
    return head


def written(checkout, folder):
    for name, content in checkout.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return Side(folder, (folder,))


def test_no_mutant_that_changes_a_case_leaves_it_unreached(gate, tmp_path):
    """Each case runs with all of the mutants that are said not to reach it, at once."""

    def evidence(sides, call, probes=""):
        cases = (gate.listed[name] for name in names)
        tasks = [
            Task(gate.suite, s, case, probes=probes) for case, s in zip(cases, sides, strict=True)
        ]
        return gate.worker.call(pool.each, tasks, call)

    observe = Call(exact.observe, ([OutputInstrument, CountsInstrument],))
    names = gate.cases([CASES])
    with gate.sides("HEAD") as [side]:
        base = checkout_of(side.folder, "refanto")
        every = [
            (file, index)
            for file in sorted(name for name in base.files if name.endswith(".py"))
            for index, node in enumerate(ast.walk(ast.parse(base.files[file])))
            if mutation(node)
        ]
        # A probe at the start of every function shows which of them each case runs.
        empty = copy.copy(base)
        empty.files = dict.fromkeys(base.files, b"")
        whole = plan_of(Change(empty, base))
        before = evidence([side] * len(names), observe, whole.write(HEAD, tmp_path))
        ran = [{one[:2] for one in whole.functions(found.trace.fired)} for found in before]
        unreached = [[] for _ in names]
        for mutant in random.Random(0).sample(every, min(MUTANTS, len(every))):
            plan = plan_of(Change(base, mutated(base, [mutant])))
            if not (plan.everywhere or any(one.extent == "loads" for one in plan.probes)):
                probed = {one[:2] for one in plan.functions(range(len(plan.probes)))}
                for mutants, functions in zip(unreached, ran, strict=True):
                    mutants += [mutant] if probed.isdisjoint(functions) else []
        sides = [written(mutated(base, one), tmp_path / str(n)) for n, one in enumerate(unreached)]
        after = evidence(sides, observe)
    assert len(names) == 8
    assert min(map(len, unreached)) > MUTANTS / 10
    for name, old, new in zip(names, before, after, strict=True):
        assert new.of(OutputInstrument).checks == old.of(OutputInstrument).checks, name
        if work := old.of(CountsInstrument):
            new_work = new.of(CountsInstrument)
            assert vars(new_work) == pytest.approx(vars(work), rel=0.01, abs=4096), name
            assert new_work.calls == pytest.approx(work.calls, rel=0.01), name
