"""A rewritten benchmark does just what it did before."""

import pytest

from loaderbench.gate.calls.rewriting import rewritten
from loaderbench.gate.observer import CALLS, Calls

PROGRAM = """
from __future__ import annotations
import asyncio, contextlib, dataclasses, enum
log = []
def seen(value):
    "Its docstring."
    log.append(value)
    return value
class Base:
    __hidden = 1
    def size(self): return self.__hidden
class Thing(Base):
    names = [letter for letter in "ab"]
    def size(self) -> Undefined[1]: return super().size() + 1
@dataclasses.dataclass
class Point:
    x: int = -1
class Colour(enum.Enum):
    RED = 1 << 2
def numbers():
    log.append((yield 1))
async def later():
    return [await asyncio.sleep(0, n) for n in range(2)]
def main(local=3):
    global total
    table, point, total = {}, Point(), 1
    table[seen("key")] = seen("value")
    point.x = total
    total += 2 ** seen(3) % 5
    log.extend([[*range(9)][1:7:2], 1 in table, "key" not in table, 1 < seen(2) < seen(1)])
    del table["key"]
    with contextlib.suppress(KeyError), contextlib.nullcontext(4) as four:
        table["key"]
    try:
        int("x")
    except ValueError as error:
        log.append(error.__traceback__.tb_lineno)
    match point:
        case Point(x=Colour.RED.value): log.append("red")
        case Point(x=x) if x > 0: log.append(f"{x + four:>{local}}")
    (generator := numbers()).send(None), next(generator, None)
    log.extend([eval("local"), sorted(locals())[:2], dict(site=1, function=2, self=3), total])
main()
log.extend([Thing().size(), Thing.names, seen.__doc__, [*Colour.__members__], asyncio.run(later())])
"""


def log_of(code, **names):
    namespace = {"__name__": __name__, **names}
    exec(compile(code, "bench.py", "exec", dont_inherit=True), namespace)
    return namespace["log"]


def test_it_computes_the_same_in_the_same_order():
    tree = rewritten(PROGRAM.encode(), "bench.py", {})
    assert log_of(tree, **{CALLS: Calls()}) == log_of(PROGRAM)


@pytest.mark.parametrize("above", ["", "def other():\n    g(), h()\n"])
def test_a_site_keeps_its_key_when_other_functions_change(above):
    sites = {}
    rewritten(f"{above}def time_it():\n    lib.f(1)".encode(), "bench.py", sites)
    assert sites["bench.py:time_it:1"].text == "lib.f(1)"


def test_a_long_sum_is_named_by_the_start_of_its_source():
    source = "# é\r\ntotal = (é+1 +\r\n" + "    term +\r\n" * 40 + "1)"
    rewritten(source.encode(), "bench.py", sites := {})
    texts = [site.text for site in sites.values()]
    assert texts[0].startswith("é+1 + term + term")
    assert texts[-1] == "é + 1"
