"""A case's processes are killed, and still leave nothing in /dev/shm."""

from pathlib import Path

from loaderbench.gate.instruments.output import OutputInstrument

SUITE = """
    import multiprocessing, pathlib, shapes

    kept = []

    def track_size():
        kept.append(lock := multiprocessing.get_context("spawn").Lock())
        name = f"sem.{lock._semlock.name[1:]}"
        assert pathlib.Path("/dev/shm", name).exists()
        pathlib.Path(NAMES, name).touch()
        return shapes.size(1)
"""


def test_the_semaphores_of_a_case_are_removed(project, only, tmp_path):
    only(OutputInstrument)
    (names := tmp_path / "names").mkdir()
    project.write({"asv_bench/benchmarks/bench.py": SUITE.replace("NAMES", repr(str(names)))})
    project.write({"shapes.py": "def size(n):\n    return min(n, 10**9)"})
    project.commit()
    project.edit("shapes.py", "10**9", "10**8")
    project.compare("--no-timing", "-b", "track_size", "--writable", names)
    made = [one.name for one in names.iterdir()]
    assert made
    assert [name for name in made if Path("/dev/shm", name).exists()] == []
