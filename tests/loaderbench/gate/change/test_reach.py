"""What a change reaches. It must never leave out a case whose output or work changes."""

import ast
import copy
import random
import subprocess
import sys

import pytest

from loaderbench.gate.change import Change, Checkout
from loaderbench.gate.instruments import exact, gathering, reach
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.sides import Side
from loaderbench.gate.tracer import LOG
from loaderbench.gate.worker.messages import Call, Task

LIBRARY = '''"""Words."""
import functools, inspect, multiprocessing, pathlib, subprocess, sys, threading, warnings
LIMIT = 1
def njit(function):  # stands for a compiler: the function's own lines never run
    return lambda: 0
class Base:
    def inherited(self): return 2
    def idle(self): return 3
class Other: ...
class Thing(Base):
    @functools.cache
    def used(self, default=4): return self.inherited()
@njit
def kernel(): return inner()
@njit
def inner(): return 5
def in_thread(): return 6
def in_worker(): return 7
def in_child(): return 8
def idle(): return 9
def registered(function): return function
@registered
def decorated(): return 11
def hashed(): return 12
def inspected(size=13): return 14
def refuses(size=15): return 16
def generator(): yield 10
def main():
    Thing().used(), kernel(), generator(), warnings.warn("which quotes this file")
    hash(hashed.__code__), inspect.signature(getattr(sys.modules[__name__], "insp" + "ected"))
    try: refuses(1, 2)
    except TypeError: ...
    (pathlib.Path(__file__).parents[1] / "configs/used.yaml").read_text()
    for runner, target in (threading.Thread, in_thread), (multiprocessing.Process, in_worker):
        (started := runner(target=target)).start(), started.join()
    subprocess.run([sys.executable, "-c", "import lib; getattr(lib, 'in_' + 'child')()"])
'''


def checkout_of(folder, package):
    return Checkout(Side(folder, (folder,), only_package=package))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return checkout_of(folder, "lib")


def traced(folder, code="import lib; lib.main()"):
    log = folder.with_name("scratch") / LOG
    log.parent.mkdir(parents=True)
    start = f"import loaderbench.gate.tracer as t; t.start_everywhere('{folder}', '{log}')"
    environment = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", f"{start}; {code}"], env=environment, check=True)
    return reach.read(folder.with_name("scratch"))


FILES = {"lib/__init__.py": LIBRARY, "configs/used.yaml": "a: 1", "docs/page.md": "A page."}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reach") / "base"
    return write(folder, FILES), traced(folder)


@pytest.mark.parametrize(
    ("old", "new", "reached"),
    [
        ("LIMIT = 1", "LIMIT = 0", True),
        ("default=4", "default=0", True),
        ("    @functools.cache\n", "", True),
        ("Thing(Base)", "Thing(Other)", True),
        ("class Thing(Base):", "class Thing(Base):\n    def inherited(self): ...", True),
        ("yield 10", "return 10", True),
        ("def idle():", "def idle(x=print()):", True),
        ("def idle():", "def getattr():", True),
        *((f"return {number}", "return 0", True) for number in (2, 5, 6, 7, 8, 12)),
        ("size=13", "size=0", True),
        ("size=15", "size=15, more=0", True),
        *((f"return {number}", "return 0", False) for number in (11, 14, 16)),
        ("a: 1", "a: 2", True),
        ("return 9", "return (", True),
        ("return 3", "return 0", False),
        ("return 9", "return 0", False),
        ('"""Words."""', '"""Other words."""\n\n\n# and a comment', False),
        ("def in_thread(): return 6", 'def in_thread():\n    "Why."\n    return (6)', False),
        ("A page.", "Another.", False),
    ],
)
def test_each_kind_of_change(base, tmp_path, old, new, reached):
    checkout, trace = base
    files = {name: text.replace(old, new) for name, text in FILES.items()}
    assert files != FILES
    assert not trace.blind
    assert bool(Change(checkout, write(tmp_path, files)).reached(trace)) == reached


def test_a_program_that_cannot_be_followed_reaches_everything(tmp_path):
    checkout = write(tmp_path / "base", FILES)
    trace = traced(checkout.side.folder, "import os; os.system('true')")
    idle = FILES | {"lib/__init__.py": LIBRARY.replace("return 9", "return 0")}
    assert Change(checkout, write(tmp_path / "head", idle)).reached(trace)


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
    return write(folder, {name: text.decode() for name, text in checkout.files.items()}).side.folder


def test_no_mutant_that_changes_a_case_leaves_it_unreached(gate, tmp_path):
    """Each case runs with all of the mutants that are said not to reach it, at once."""

    def evidence(folders):
        sides = [Side(folder, (folder,)) for folder in folders]
        tasks = [Task(gate.suite, s, gate.listed[n]) for n, s in zip(names, sides, strict=True)]
        found = gate.worker.call(gathering.gather, tasks, "Checking", observe)
        return [found[index] for index in sorted(found)]

    observe = Call(exact.observe, ([OutputInstrument, CountsInstrument],))
    names = gate.cases([CASES])
    with gate.sides("HEAD") as [side]:
        original = side.folder
        base = checkout_of(original, "refanto")
        every = [
            (file, index)
            for file in sorted(name for name in base.files if name.endswith(".py"))
            for index, node in enumerate(ast.walk(ast.parse(base.files[file])))
            if mutation(node)
        ]
        before, unreached = evidence([original] * len(names)), [[] for _ in names]
        for mutant in random.Random(0).sample(every, min(MUTANTS, len(every))):
            change = Change(base, mutated(base, [mutant]))
            for mutants, found in zip(unreached, before, strict=True):
                if not change.reached(found.trace):
                    mutants.append(mutant)
        after = evidence(
            written(mutated(base, m), tmp_path / str(n)) for n, m in enumerate(unreached)
        )
    assert len(names) == 8
    assert min(map(len, unreached)) > MUTANTS / 10
    for name, old, new in zip(names, before, after, strict=True):
        assert (old.failure, new.failure) == (None, None), name
        assert new.of(OutputInstrument) == old.of(OutputInstrument), name
        if work := old.of(CountsInstrument):
            new_work = new.of(CountsInstrument)
            assert vars(new_work) == pytest.approx(vars(work), rel=0.01, abs=4096), name
            assert new_work.calls == pytest.approx(work.calls, rel=0.01), name
