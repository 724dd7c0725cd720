"""All that a benchmark's calls into the library do is its output.

Each row is a module of the library, the body of a benchmark that uses it, and an edit. All edits
are made at once, and judged in one comparison.
"""

import json
import textwrap

import pytest

from loaderbench.gate.instruments import exact
from loaderbench.gate.instruments.output import OutputInstrument
from tests.support.own import OwnProject

ACCOUNT = """
class Account:
    def __init__(self):
        self._cents = 0
    def deposit(self, n):
        self._cents += 100 * n
    @property
    def balance(self):
        return self._cents // 100
"""
CACHED = "import functools\n@functools.cache\ndef"
# The last part is what the answer must say.
STOPPED = {
    "earlier": (
        "def mean(xs): return sum(xs) / len(xs)\ndef top(xs): return max(xs)",
        "lib.mean([1, 2, 3])\nlib.top([1, 2, 3])",
        ("/ len(xs)", "/ 4"),
        "for lib.mean([1, 2, 3]) at benchmarks/earlier.py:3: its result: 2 became 1.5",
    ),
    "late": (
        "def clip(x): return min(x, 100)",
        "for i in range(300):\n    lib.clip(i % 200)",
        ("100)", "50)"),
        "in call 101, its result: 100 became 50",
    ),
    "unpacked": ("def f(): return 1, 2", "a, b = lib.f()", ("1, 2", "1, 9"), "[1]: 2 became 9"),
    "argument": (
        "def median(xs):\n    xs = sorted(xs)\n    return xs[1]",
        "lib.median([3, 1, 2])",
        ("xs = sorted(xs)", "xs.sort()"),
        "argument 1 afterwards[0]: 3 became 1",
    ),
    "state": (
        "class Account:\n    balance = 0\n    def deposit(self, n): self.balance += n",
        "lib.Account().deposit(5)",
        ("+= n", "-= n"),
        "its object afterwards.balance: 5 became -5",
    ),
    "behind_a_property": (ACCOUNT, "lib.Account().deposit(5)", ("100 * n", "10 * n"), "balance"),
    "printed": ("def f(): print('total', 6)", "lib.f()", ("6", "3"), "the printed lines[0]"),
    "written": (
        "def save(path): open(path, 'w').write('1,2')",
        "lib.save('out.csv')",
        ("1,2", "1"),
        "out.csv",
    ),
    "written_unseen": (
        "import os\ndef save(path): os.system(f'echo 12 > {path}')",
        "lib.save('out.txt')",
        ("12", "13"),
        "out.txt",
    ),
    "operator": (
        "class V:\n    def __add__(self, n): return n + 1",
        "lib.V() + 2\npass",
        ("n + 1", "n + 2"),
        "lib.V() + 2",
    ),
    "setter": (
        "class V:\n    def __setitem__(self, key, n): self.last = n + 1",
        "v = lib.V()\nv['a'] = 1",
        ("n + 1", "n + 2"),
        "last: 2 became 3",
    ),
    "items": (
        "def f():\n    yield 1\n    yield 2",
        "import collections\ncollections.deque(lib.f(), 0)",
        ("yield 2", "yield 3"),
        "item 1: 2 became 3",
    ),
    "fewer_items": ("def f(): yield from range(3)", "[*lib.f()]", ("3", "2"), "item 2: it is gone"),
    "mapped": ("def f(x): return x + 1", "any(map(lib.f, [1]))", ("+ 1", "+ 2"), "2 became 3"),
    "protocol": (
        "class V:\n    def __len__(self): return 4",
        "len(lib.V())",
        ("4", "5"),
        "4 became",
    ),
    "in_threads": (
        "def f(x): return x + 1",
        "from concurrent.futures import ThreadPoolExecutor as P\nlist(P(2).map(lib.f, range(4)))",
        ("+ 1", "+ 2"),
        "became",
    ),
    "compiled": (
        "import functools, math\nf = functools.cache(lambda: math.floor(2.5))",
        "lib.f()",
        ("floor", "ceil"),
        "2 became 3",
    ),
    "caught": (
        "def f(): raise KeyError('a')",
        "try: lib.f()\nexcept Exception: pass",
        ("KeyError", "OSError"),
        "it raises OSError, and the base KeyError",
    ),
    "entered": (
        "import contextlib\n@contextlib.contextmanager\ndef f(): yield 4",
        "with lib.f(): pass",
        ("4", "5"),
        "4 became 5",
    ),
    "second_call": (
        "seen = []\ndef f():\n    seen.append(1)\n    return 7 if seen[1:] else 1",
        "lib.f()",
        ("7", "8"),
        "in call 2",
    ),
    "beside_a_clock": (
        "import time\ndef f(): return {'at': time.time_ns(), 'total': 6}",
        "lib.f()",
        ("6", "7"),
        "['total']: 6 became 7",
    ),
    "largest": (
        "def f(): return [float(n) for n in range(40)]",
        "lib.f()",
        ("float(n)", "n * 1.5"),
        "39 of 40 values differ, most at [39]: 39 became 58.5",
    ),
    "by_a_docstring": (
        'def rule():\n    "a"\ndef f(): return rule.__doc__.upper()',
        "lib.f()",
        ('"a"', '"b"'),
        "'A' became 'B'",
    ),
}
COVERED = {
    "private_names": (ACCOUNT, "a = lib.Account()\na.deposit(5)\na.balance", ("_cents", "_all")),
    "private_units": (ACCOUNT, "a = lib.Account()\na.deposit(5)\na.balance", ("100", "1000")),
    "new_attribute": (ACCOUNT, "lib.Account()", ("= 0", "= 0\n        self.owner = None")),
    "now_cached": ("def f(): return 1", "lib.f()", ("def", CACHED)),
    "now_lazy": ("def f(): return [1, 2]", "list(lib.f())", ("[1, 2]", "iter([1, 2])")),
    "rounding": ("def f(): return 0.1 + 0.2 + 0.3", "lib.f()", ("0.2 + 0.3", "(0.2 + 0.3)")),
    "reworded": ("def f(): raise KeyError('a')", "try: lib.f()\nexcept: pass", ("'a'", "'b'")),
    "own_path": ("import os\ndef f(): return __file__, os.getcwd(), 1", "lib.f()", (", 1", ", +1")),
    "hash_of_its_path": (
        "import zlib\ndef f(): return 100\ndef key(): return zlib.crc32(__file__.encode())",
        "lib.f(), lib.key()",
        ("100", "10**2"),
    ),
    "lazy": (
        "import os\nclass Lazy:\n    def __array__(self): os._exit(3)\n    __repr__ = __array__\n"
        "def f(): return Lazy(), 100",
        "lib.f()",
        ("100", "10**2"),
    ),
    "in_a_child": (
        "import multiprocessing as m\ndef g(x): return x + 1\n"
        "def f():\n    with m.Pool(1) as pool: return pool.map(g, [1])",
        "lib.f()",
        ("x + 1", "1 + x"),
    ),
    "frames": (
        "import sys\ndef f(): return sys._getframe(1).f_locals['mine'] + 0",
        "mine = 3\nlib.f()",
        ("+ 0", "- 0"),
    ),
    "tolerated": ("def f(): return 1.0", "lib.f()", ("1.0", "1.0001")),
}  # fmt: skip
UNCOVERED = {
    "varies": ("import os\ndef f(): return os.urandom(8).hex() + 'a'", "lib.f()", ("'a'", "'b'")),
    "never_taken": ("def f(n):\n    n += 1\n    return iter([n])", "lib.f(1)", ("+= 1", "+= 2")),
    "never_called": ("def f(n):\n    n += 1\n    return lambda: n", "lib.f(1)", ("+= 1", "+= 2")),
    "no_call": ("class V:\n    def __bool__(self): return 1 > 0", "not lib.V()", (">", "<")),
}  # fmt: skip
ROWS = STOPPED | COVERED | UNCOVERED


@pytest.fixture(scope="module")
def judged(tmp_path_factory, commit, inline):
    folder = tmp_path_factory.mktemp("calls")
    project = OwnProject(folder / "shapes", commit, inline)
    for name, (library, body, *_) in ROWS.items():
        benchmark = f"import shapes.{name} as lib\ndef time_it():\n{textwrap.indent(body, '    ')}"
        project.write({f"shapes/{name}.py": library, f"asv_bench/benchmarks/{name}.py": benchmark})
    declared = "[[cases]]\npattern = '^tolerated'\ntolerance = 1e-3"
    project.write({"shapes/__init__.py": "", "asv_bench/benchmarks/loaderbench.toml": declared})
    project.commit()
    project.write({f"shapes/{name}.py": row[0].replace(*row[2]) for name, row in ROWS.items()})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "INSTRUMENTS", [OutputInstrument])
        patch.setenv("LOADERBENCH_CACHE", str(folder.parent / "cache of all projects"))
        done = project.run("compare", "HEAD", "--json", "--no-timing", "--thorough")
    result = json.loads(done.stdout)
    cases = {case["name"].partition(".")[0]: case for case in result["cases"]}
    return cases, "\n".join(result["not_covered"])


@pytest.mark.parametrize("name", STOPPED)
def test_what_a_caller_can_see_is_output(judged, name):
    case = judged[0][name]
    assert case["worse"] == ["output"], case
    assert STOPPED[name][3] in case["output_difference"]


@pytest.mark.parametrize("name", COVERED)
def test_the_inside_of_a_library_may_change_freely(judged, name):
    cases, gaps = judged
    assert (cases[name]["worse"], cases[name]["state"]) == ([], "checked"), cases[name]
    assert f"shapes/{name}.py" not in gaps


@pytest.mark.parametrize("name", UNCOVERED)
def test_what_was_not_compared_covers_nothing(judged, name):
    cases, gaps = judged
    assert (cases[name]["worse"], cases[name]["state"]) == ([], "checked"), cases[name]
    assert f"shapes/{name}.py" in gaps
