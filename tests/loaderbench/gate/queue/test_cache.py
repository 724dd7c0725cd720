"""Evidence is used again only while all that it depended on is the same."""

import os

from loaderbench.gate import engine
from loaderbench.gate.suites import configuration

LIBRARY = """
    import os, pathlib

    def area(size):
        folder = pathlib.Path({folder!r})
        scale = float((folder / "scale.txt").read_text()) + (folder / "extra.txt").exists()
        return size * size * scale * float(os.environ.get("SHAPES_SCALE", 1))
"""
SUITE = "import shapes\ndef scenario_area(): return {'two': lambda: shapes.area(2)}"


def install(folder):
    (about := folder / "site/plugin-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")


def test_what_a_case_read_ends_its_evidence(project, workers, tmp_path, monkeypatch, runs_of_cases):
    (folder := tmp_path / "data").mkdir()
    (folder / "scale.txt").write_text("1")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    project.write(
        {"shapes.py": LIBRARY.format(folder=str(folder)), "asv_bench/benchmarks/b.py": SUITE}
    )
    project.commit()
    project.edit("shapes.py", "size * size", "size**2")
    monkeypatch.chdir(project.top)
    found = configuration.find(None)

    def sides_that_run():
        runs_of_cases.clear()
        arguments = found.repository(), found.suite(), print, "a key"
        with workers.in_use(), engine.opened(*arguments) as gate:
            assert gate.compare("HEAD", None, gate.cases([])).decision == "safe"
        return len(runs_of_cases)

    assert sides_that_run() == 3  # to find that it is reached, and then on each side
    monkeypatch.setenv("ANOTHER_PROGRAMS", "1")
    assert sides_that_run() == 0
    changes = {
        "a data file": lambda: (folder / "scale.txt").write_text("3"),
        "a file that was absent": (folder / "extra.txt").touch,
        "a variable": lambda: monkeypatch.setenv("SHAPES_SCALE", "2"),
        "a package": lambda: install(folder),
    }
    for name, change in changes.items():
        change()
        assert sides_that_run() >= 2, name
