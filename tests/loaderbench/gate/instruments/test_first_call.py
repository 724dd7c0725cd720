"""The first call in a process is timed without its imports, and without other programs' share."""

import sys
from importlib import import_module
from types import SimpleNamespace

from loaderbench.gate.instruments import timing
from loaderbench.operation import Operation


def test_a_busy_machine_does_not_lengthen_a_first_call_that_imports(tmp_path, monkeypatch):
    def turn_on_a_busy_machine(case, calls):
        import_module("imported_late")
        del sys.modules["imported_late"]
        return timing.Turn(wall=100, undisturbed=10)

    (tmp_path / "imported_late.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(timing, "turn", turn_on_a_busy_machine)
    monkeypatch.setattr(timing, "HELP", float("inf"))
    monkeypatch.setattr(timing, "_has_children", lambda: False)
    monkeypatch.setattr(timing, "os", SimpleNamespace(times=timing.os.times, listdir=lambda _: []))
    assert 9 < timing.first_turn(SimpleNamespace(operation=Operation(print))) < 10
