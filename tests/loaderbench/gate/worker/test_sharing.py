"""A heavy dependency is imported once, unless it imports the project."""

import pytest


@pytest.mark.parametrize(
    "start, differs", [("area = int", False), ("from shapes import area", True)]
)
def test_a_dependency_that_imports_the_project_gets_each_sides_own(own, tmp_path, start, differs):
    (site := tmp_path / "site").mkdir()
    (site / "h5py.py").write_text(f"import os\nPID = os.getpid()\n{start}")
    (site / "shapes.py").write_text("def area(): return 4")
    shared = "" if differs else "\n    assert h5py.PID == os.getppid()"
    suite = f"import os, h5py, shapes\ndef track_it():{shared}\n    return h5py.area()"
    own.write({"shapes.py": "def area(): return 4", "asv_bench/benchmarks/bench.py": suite})
    own.commit()
    own.edit("shapes.py", "4", "5")
    _, _, cases = own.compare("--no-timing", env={"PYTHONPATH": str(site)})
    assert cases["track_it"]["state"] == ("checked" if differs else "not reached")
    assert cases["track_it"]["output_changed"] == differs
