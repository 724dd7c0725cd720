"""An edit to the logic of a condition is covered only if the edited operand has decided it."""

import builtins
import pickle

import pytest

from loaderbench.gate import observer
from loaderbench.gate.change import Change
from loaderbench.gate.change.planner import plan_of
from tests.support.checkouts import checkout

IF = "def f(a, b, c):\n    if {}:\n        return 1\n    return 0\n"
RETURN = "def f(*given):\n    a, b, c = map(bool, given)\n    return {}\n"


@pytest.fixture
def run(monkeypatch):
    """Calls both versions of `f` with these inputs, and gives what is uncovered and the results."""

    monkeypatch.setattr(builtins, observer.OPERAND, observer.operand, raising=False)

    def run(old, new, inputs):
        sides = checkout("a", {"lib/core.py": old}), checkout("b", {"lib/core.py": new})
        plan, results = plan_of(Change(*sides)), []
        hits = bytearray(len(plan.probes))
        monkeypatch.setattr(builtins, observer.PROBES, hits, raising=False)
        monkeypatch.setattr(observer, "_hits", hits)
        for trees, text in zip(plan.trees, (old, new), strict=True):
            code = pickle.loads(trees["lib/core.py"]) if trees else text
            exec(compile(code, "core.py", "exec"), names := {})
            results.append([names["f"](*one) for one in inputs])
        fired = {probe for probe, hit in enumerate(hits) if hit}
        return list(plan.uncovered(fired, fired)), results

    return run


@pytest.mark.parametrize(
    "old, new, hiding, showing, gap",
    [
        ("a", "a and b", [(1, 1, 0), (0, 0, 0)], (1, 0, 0), "b is false"),
        ("a", "b and a", [(1, 1, 0), (0, 1, 0)], (1, 0, 0), "b is false"),
        ("a", "a or not b", [(1, 1, 0), (0, 1, 0)], (0, 0, 0), "not b is true"),
        ("a and b", "a", [(1, 1, 0), (0, 0, 0)], (1, 0, 0), "b is false"),
        ("a or b", "a or (b and c)", [(1, 0, 0), (0, 1, 1)], (0, 1, 0), "c is false"),
        ("not a", "not a and c", [(0, 0, 1), (1, 0, 0)], (0, 0, 0), "c is false"),
        ("not (a or b)", "not (a or b or c)", [(0, 0, 0)], (0, 0, 1), "c is true"),
        ("a or b", "a and b", [(1, 1, 0), (0, 0, 0)], (1, 0, 0), "b is false"),
        ("a or b", "a and b", [(1, 1, 0), (0, 0, 0)], (0, 1, 0), "b is false"),
        ("a and b", "a or b", [(1, 1, 0), (0, 0, 0)], (0, 1, 0), "b is true"),
    ],
)
@pytest.mark.parametrize("form", [IF, RETURN])
def test_an_operand_that_never_decides_is_not_covered(run, form, old, new, hiding, showing, gap):
    old, new = form.format(old), form.format(new)
    gaps, (before, after) = run(old, new, hiding)
    assert before == after
    [only] = gaps
    assert only.endswith(f"no case has this condition decided because {gap}")
    gaps, (before, after) = run(old, new, [*hiding, showing])
    assert before != after
    assert gaps == []


@pytest.mark.parametrize(
    "new",
    [
        "def f(a, x, c):\n    if a and x:\n        return 1\n    return 0\n",
        "def f(a, b, c):\n    if a:\n        if b:\n            return 1\n    return 0\n",
        "def f(a, b, c):\n    if b and a:\n        return 1\n    return 0\n",
        "def f(a, b, c):\n    if not (not a or not b):\n        return 1\n    return 0\n",
    ],
)
def test_a_rewrite_that_keeps_the_logic_only_has_to_run(run, new):
    gaps, _ = run(IF.format("a and b"), new, [(1, 1, 0), (0, 1, 0)])
    assert gaps == []


@pytest.mark.parametrize(
    "body",
    [
        "return 1 if {} else 0",
        "return len([1 for _ in 'x' if {}])",
        "assert {}; return 1",
        "while {}: return 1",
    ],
)
def test_a_probed_operand_is_asked_for_its_truth_once(run, body):
    class Counting:
        asked = 0

        def __bool__(self):
            self.asked += 1
            return True

    old, new = (f"def f(a, b):\n    {body.format(one)}\n" for one in ("a + 1", "b or a + 1"))
    gaps, results = run(old, new, [(0, 0), (0, operand := Counting())])
    assert gaps == []
    assert results == [[1, 1], [1, 1]]
    assert operand.asked == 1


def test_a_fallback_keeps_its_value_and_only_has_to_run(run):
    old, new = (f"def f(a):\n    return {one}\n" for one in ("a", "a or ()"))
    assert run(old, new, [["x"], [""]]) == ([], [["x", ""], ["x", ()]])
