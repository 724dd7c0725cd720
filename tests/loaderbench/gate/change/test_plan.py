"""Which probes a change gets, and what they cover. The probed code runs in this process."""

import builtins
import inspect
import pickle
import sys
import types

import pytest

from loaderbench.gate import observer
from loaderbench.gate.change import Change, paths
from loaderbench.gate.change.planner import plan_of
from tests.support.checkouts import checkout

LIBRARY = '''"""Words."""
from __future__ import annotations
import math
LIMIT, SPARE = 1, 2
STEP = 3
TWICE = 2 * STEP
UNREAD = 4
RATES = {"food": 0.1, "rest": 0.2}
FORMS = {"square": lambda x: x * x}
def njit(function): return function
@njit
def kernel(): return 5
@njit
def idle_kernel(): return 55
class Base:
    size = 6
    def inherited(self): return self.size
class Other(Base): ...
class Thing(Base):
    def __init__(self):
        self._scale, self._spare = 7, 8
        self._unused = 9
    def scaled(self): return self._scale
    def unscaled(self): return self._unused
def sign(x=10, k=11):
    if x > 1000:
        raise ValueError(x)
    try:
        found = [n + 12 for n in range(0)], 0 < x < 99
    except KeyError:
        found = 13
    return x if x >= 0 else -x * 14 or 15
def idle(): return 16
def main():
    return sign(k=11), TWICE, RATES["food"], FORMS, kernel(), Thing().scaled(), Thing().inherited()
'''
USER = "from .core import STEP as SIZE\ndef wide(): return SIZE"


@pytest.fixture
def outcome(monkeypatch):
    """Gives how far an edit reaches `main`, and what that leaves uncovered."""
    monkeypatch.setattr(builtins, observer.DEFAULT, observer.Default, raising=False)
    monkeypatch.setattr(builtins, observer.BOUND, observer.compare, raising=False)

    def run(old, new, more=()):
        assert old in LIBRARY
        texts = LIBRARY, LIBRARY.replace(old, new)
        sides = [
            checkout(name, {"lib/core.py": text, **dict(more)})
            for name, text in zip("ab", texts, strict=True)
        ]
        plan = plan_of(Change(*sides))
        hits, in_calls, fired = bytearray(len(plan.probes)), set(), set()
        monkeypatch.setattr(builtins, observer.PROBES, hits, raising=False)
        monkeypatch.setattr(observer, "_hits", hits)
        for trees, text in zip(plan.trees, texts, strict=True):
            module = types.ModuleType("core")
            code = pickle.loads(trees["lib/core.py"]) if "lib/core.py" in trees else text
            exec(compile(code, "core.py", "exec", dont_inherit=True), vars(module))
            fired |= {probe for probe, hit in enumerate(hits) if hit}
            hits[:] = bytes(len(hits))
            module.main()
            in_calls |= {probe for probe, hit in enumerate(hits) if hit}
        run.module, run.plan = module, plan
        return plan.extent(fired | in_calls), "\n".join(plan.uncovered(in_calls, fired | in_calls))

    return run


@pytest.mark.parametrize(
    "old, new, extent, gap",
    [
        ("x >= 0", "0 <= x", "runs", ""),
        ("x >= 0", "x > 0", "runs", "core.py:32: no case has a value for which x > 0 and x >= 0"),
        ("x > 1000", "x > 100", "runs", "x > 100 and x > 1000 differ"),
        ("< x < 99", "< x <= 99", "runs", "x <= 99 and x < 99 differ"),
        ("< x < 99", "< x < 10", "runs", ""),
        ("x >= 0", "x >= 11", "runs", ""),
        ("return x if", "return +x if", "runs", ""),
        ("* 14", "* 41", "runs", "core.py:32: no case runs this changed line of sign"),
        ("or 15", "or 51", "runs", "runs this changed line of sign"),
        ("n + 12", "n + 21", "runs", "core.py:29: no case runs this changed line"),
        ("found = 13", "found = 31", "runs", "core.py:31: no case runs this changed line"),
        ("except KeyError", "except OSError", "runs", "core.py:30: no case runs this changed line"),
        ("    if x > 1000:\n        raise ValueError(x)\n", "", "runs", "27 of the base: no"),
        ("x=10", "x=+10", "runs", ""),
        ("k=11):", "k=+11):", "runs", "no case uses the default of k in sign"),
        ("return 16", "return 61", "", "core.py:33: no case runs idle"),
        ("def idle(): return 16\n", "", "loads", "of the base: no case ran idle, which is gone"),
        ("def idle", "def fresh(): return 1\ndef idle", "loads", "no case runs fresh"),
        ("STEP = 3", "STEP = +3", "runs", ""),
        ("UNREAD = 4", "UNREAD = 40", "loads", "no case runs the code that uses UNREAD"),
        ("UNREAD = 4", "UNREAD = 4\nFRESH = [1]", "loads", ""),
        ("UNREAD = 4\n", "", "loads", "no case used UNREAD, which is gone"),
        ("0.2", "20", "runs", "is known to use the changed value in RATES"),
        ("x * x", "x + x", "loads", "core.py:9: no case runs this changed line"),
        ("import math", "import math, os", "loads", ""),
        ("import math\n", "", "loads", ""),
        ("import math", "import math\nmath.floor(1)", "runs", "which runs on import"),
        ("size = 6", "size = +6", "runs", ""),
        ("class Thing(Base)", "class Thing(Other)", "runs", ""),
        ("= 7, 8", "= +7, 8", "runs", ""),
        ("_unused = 9", "_unused = 90", "runs", "no case runs the code that uses _unused"),
        ("return 5\n", "return +5\n", "runs", ""),
        ("return 55", "return 56", "loads", "no case runs idle_kernel"),
        ('"""Words."""', '"""Other words."""', "loads", ""),
        ("def idle():", "def idle() -> int:", "loads", ""),
        ("def idle()", "overload = id\n@overload\ndef idle(x=1): ...\ndef idle()", "loads", ""),
        ("def idle()", "overload = id\n@overload\ndef f(x): x()\ndef idle()", "loads", "runs f"),
        ("def idle(): return 16", "def idle():\n\n    return (16)  # Why.", "", ""),
    ],
)  # fmt: skip
def test_changed_code_is_covered_only_where_it_was_evaluated(outcome, old, new, extent, gap):
    reached, gaps = outcome(old, new)
    assert reached == extent
    assert gap in gaps
    assert bool(gaps) == bool(gap), gaps


def test_a_default_with_a_probe_looks_and_works_as_before(outcome):
    outcome("x=10, k=11", "x=20, k=11")
    assert str(inspect.signature(outcome.module.sign)) == "(x=20, k=11)"
    assert outcome.module.sign() == 20


def test_a_constant_is_followed_into_other_files_and_under_other_names(outcome):
    other = "STEP = 9\ndef unrelated(): return STEP"
    outcome("STEP = 3", "STEP = 4", {"lib/user.py": USER, "lib/other.py": other})
    assert {one.name for one in outcome.plan.functions(range(len(outcome.plan.probes)))} == {
        "main",
        "wide",
    }


def test_a_data_file_is_covered_only_by_a_call_that_reads_it():
    sides = [checkout(name, {"lib/__init__.py": "", "lib/rates.json": name}) for name in "ab"]
    plan = plan_of(Change(*sides))
    opened = plan.files[1]["lib/rates.json"]
    assert (plan.extent([]), plan.extent(opened)) == ("loads", "runs")
    assert [*plan.uncovered([], opened)] == ["lib/rates.json: no case reads this file in a call"]
    assert [*plan.uncovered(opened, opened)] == []


def test_large_real_modules_compile_with_a_probe_in_every_unit():
    files = {
        f"lib/{name}.py": inspect.getsource(__import__(name)) for name in ("enum", "dataclasses")
    }
    plan = plan_of(Change(checkout("a", {}), checkout("b", files)))
    assert plan.trees[1].keys() == files.keys()
    for tree in plan.trees[1].values():
        assert compile(pickle.loads(tree), "file", "exec", optimize=sys.flags.optimize)


@pytest.mark.parametrize(
    "path, kind",
    [
        *((path, "prose") for path in ("README.md", "docs/a/b.rst", ".github/workflows/ci.yml")),
        *((path, "prose") for path in ("doc/conf.py", "news/12.txt", "LICENSE", "lib/README.md")),
        *((path, "beside") for path in ("docs/a.csv", "lib/tests/a.py", ".env", "examples/a.py")),
        *((path, "beside") for path in ("Makefile", "tox.ini", "benchmarks/parsing.py")),
        *((path, "library") for path in ("lib/prompt.md", "lib/test/client.py", "lib/docs/a.py")),
    ],
)  # fmt: skip
def test_which_files_are_the_librarys(path, kind):
    assert (paths.is_prose(path), paths.is_the_librarys(path)) == (
        kind == "prose",
        kind == "library",
    )


@pytest.mark.parametrize(
    ("body", "is_a_gap"),
    [
        ("import json\n    return json.dumps(1)", False),
        ("if x: import json\n    return json.dumps(1)", True),
        ("return json.dumps(1)", True),
    ],
)
def test_an_import_may_move_into_the_function_that_uses_it(body, is_a_gap):
    texts = "import json\ndef f(x):\n    return json.dumps(1)", f"def f(x):\n    {body}"
    sides = (checkout(str(at), {"lib/core.py": text}) for at, text in enumerate(texts))
    plan = plan_of(Change(*sides))
    every = set(range(len(plan.probes)))
    assert any("json, which is gone" in gap for gap in plan.uncovered(every, every)) == is_a_gap
