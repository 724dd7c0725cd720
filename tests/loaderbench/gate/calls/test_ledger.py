"""The ledger's memory and time do not grow with the calls or with the objects that they get."""

import tracemalloc

from loaderbench.gate.calls import ledger
from loaderbench.gate.calls.ledger import Ledger
from loaderbench.gate.calls.rewriting import Site

SITES = {"site": Site("f()", "bench.py:1", "call")}


def new():
    return Ledger(SITES, lambda _: False, ())


def test_memory_stays_flat():
    book = new()

    def held_after(calls):
        for call in range(calls):
            book.add("site", [call], [], {"argument 1": [call]})
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(100) + held_after(5000) < 5000
    finally:
        tracemalloc.stop()


def test_a_large_object_is_read_only_now_and_then_and_at_the_end(monkeypatch):
    monkeypatch.setitem(ledger.ALLOWANCE, "state", (10_000, 10))
    readings = []

    class Growing(list):
        def __hash__(self):
            return 0

    def digest(last):
        book, items = new(), Growing()
        take = book._camera.take
        book._camera.take = lambda value: readings.append(value) or take(value)
        for item in [*range(2000), last]:
            items.append(item)
            book.add("site", None, [], {"its object": items})
        return book.close()["site"].digest

    assert digest(1) == digest(1)
    assert digest(1) != digest(2)
    assert sum(value is not None for value in readings) < 4 * 100
