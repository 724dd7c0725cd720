"""Plain asv with our plugin."""

import csv
import json
import os
import shutil

import psutil
import pytest
from filelock import FileLock

from loaderbench.folders import SUITE
from loaderbench.git import git
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary
from tests.support.history import asv, forked, stored, without_torch  # noqa: F401

INTERVALS = r"--bench=TimeInterval.*False"


@pytest.fixture
def folder(home, commit, monkeypatch):
    """The current folder, with only asv's configuration and some of the benchmarks."""
    (home / "benchmarks").mkdir()
    benchmarks = "__init__.py", "interpolators.py", "against_reference.py", "dataloaders.py"
    for name in (*benchmarks, "first_versions.json", "loaderbench.toml"):
        shutil.copy(SUITE / "benchmarks" / name, home / "benchmarks")
    for name in "asv.conf.json", ".gitignore":
        shutil.copy(SUITE / name, home)
    git(home, "init", "--quiet")
    commit(home)
    monkeypatch.chdir(home)
    return home


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_continuous_find_and_publish_see_the_planted_slowdown(folder):
    slow = git(ChosenLibrary().clone, "rev-parse", "main~4")
    # With the few samples that a busy machine gives, one outlier is within asv's interval.
    compared = asv("continuous", "main~5", "main~4", INTERVALS, "--attribute=repeat=15", exits=1)
    assert "PERFORMANCE DECREASED" in compared
    found = asv("find", "main~7..main~4", "TimeInterval.*False", "--launch-method=forkserver")
    assert f"Greatest regression found: {slow[:8]}" in found
    assert "bundled library" in asv("publish")
    assert "example" in json.loads((folder / ".asv/html/index.json").read_text())["project"]
    assert git(folder, "status", "--porcelain") == ""


@pytest.mark.usefixtures("without_torch")
def test_a_users_clone_gets_its_own_results_and_reasons_and_is_not_changed(
    folder, clone, commit, loaderbench, monkeypatch
):
    git(clone, "switch", "-c", "trunk")
    wrong, right = git(clone, "rev-parse", "HEAD~4"), git(clone, "rev-parse", "HEAD")
    with (clone / "refanto/interpolators.py").open("a") as file:
        file.write("\nimport absent_package\n")
    broken = commit(clone)
    before = {path: path.stat().st_mtime_ns for path in clone.rglob("*")}
    assert loaderbench("use", clone, cwd=folder).returncode == 0
    (folder / ".asv").mkdir()
    (folder / ".asv/commits").write_text(f"{wrong}\n{broken}\n{right}\n")
    # With a prefix, Python would run the bytecode of the commit before.
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(folder / ".asv/bytecode"))
    output = asv("run", "HASHFILE:.asv/commits", "--bench=Correctness.*'sequence linear", exits=2)
    case = "against_reference.Correctness('sequence linear')"
    errors = [stored(folder, commit)[case] for commit in (wrong, broken, right)]
    assert errors[0] > 1
    assert errors[1:] == [None, 0]
    assert "my clone" in output
    assert "--with absent_package" in output
    assert (folder / ".asv/results").resolve() != ChosenLibrary().results()
    assert {path: path.stat().st_mtime_ns for path in clone.rglob("*")} == before
    assert git(folder, "status", "--porcelain") == ""


HANG = """

def _hang(self, index):
    import os, pathlib, time
    at_start = pathlib.Path("/proc/self/environ").read_bytes()
    pathlib.Path(os.environ["HUNG"], str(os.getpid())).write_bytes(at_start)
    time.sleep(600)


ChunkDataset.__getitem__ = _hang
"""


@pytest.mark.slow
def test_a_hang_is_a_time_out_that_leaves_no_worker(folder, clone, commit, monkeypatch):
    monkeypatch.setenv("HUNG", str(folder))
    with (clone / "refanto/datasets.py").open("a") as file:
        file.write(HANG)
    head = commit(clone)
    ChosenLibrary(clone).save(folder)
    output = asv("run", "-e", "--bench=Steady.*'multi_epoch', 2", "-a", "timeout=10", exits=2)
    assert "timed out" in output
    assert stored(folder, head)["dataloaders.Steady('multi_epoch', 2)"] is None
    workers = [int(file.name) for file in folder.glob("[0-9]*")]
    alive = [psutil.Process(pid) for pid in workers if psutil.pid_exists(pid)]
    assert len(workers) == 2
    assert all(worker.status() == "zombie" for worker in alive)
    # Set any later, it would miss NumPy's pool.
    assert b"OPENBLAS_NUM_THREADS=1\0" in (folder / str(workers[0])).read_bytes()


def test_a_second_run_and_a_vanished_clone_are_refused_in_words(folder, clone):
    os.mkdir(".asv")
    with FileLock(".asv/lock"):
        assert "another asv command is measuring" in asv("run", exits=1)
    ChosenLibrary(clone).save(folder)
    shutil.rmtree(clone)
    output = asv("run", exits=1)
    assert "loaderbench use --bundled" in output
    assert "Traceback" not in output


def test_asv_and_nightly_take_one_lock(folder):
    results = ChosenLibrary().results()
    with Store(results).locked():
        assert "another run is writing" in asv("run", INTERVALS, exits=1)
        assert "another run is writing" in forked("-m", "loaderbench", "nightly").stderr
    assert not list(results.rglob("*.json"))


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_other_hardware_and_fewer_cores_overwrite_nothing(folder, monkeypatch):
    def machines():
        files = (folder / ".asv/results").glob("*/machine.json")
        return {file.parent.name: json.loads(file.read_text())["num_cpu"] for file in files}

    asv("run", INTERVALS, "--machine=box")
    file = folder / ".asv/results/box/machine.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"cpu": "an older one"}))
    before = {each: each.read_bytes() for each in file.parent.iterdir()}
    asv("run", INTERVALS, "--machine=box")
    assert before == {each: each.read_bytes() for each in file.parent.iterdir()}
    assert [name.partition("-")[0] for name in machines()] == ["box", "box"]

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        asv("run", INTERVALS, anew=True)  # a fork would have its server's cores
    finally:
        os.sched_setaffinity(0, cores)
    assert [count for name, count in machines().items() if name.endswith("-1cores")] == ["1"]


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_a_new_revision_keeps_the_earlier_results_and_publishing_says_where(folder):
    asv("run", "main~2..main", INTERVALS)
    file = folder / "benchmarks/interpolators.py"
    file.write_text(file.read_text().replace("revision = 1", "revision = 2"))
    asv("run", INTERVALS)
    said = " ".join(asv("publish").split())
    assert "2 stored results of an earlier revision" in said
    assert "results.csv" in said
    assert "2 stored results of an earlier" in (folder / ".asv/html/overview.html").read_text()
    rows = list(csv.DictReader((folder / ".asv/html/results.csv").read_text().splitlines()))
    assert sorted(row["benchmark_version"] == "r2-smoke" for row in rows) == [False, False, True]


@pytest.mark.usefixtures("without_torch")
def test_an_existing_python_measures_the_chosen_library_and_keeps_out_of_the_history(
    folder, clone, commit, monkeypatch
):
    monkeypatch.setenv("LOADERBENCH_SIZE", "standard")
    git(clone, "mv", "refanto", "experanto")
    working = commit(clone)
    with (clone / "experanto/interpolators.py").open("a") as file:
        file.write("\nraise ValueError('the edit in the working tree')\n")
    ChosenLibrary(clone, "experanto").save(folder)
    before = {path: path.stat().st_mtime_ns for path in clone.rglob("*")}
    said = asv("run", "--python=same", "--show-stderr", INTERVALS, exits=2)
    assert "the edit in the working tree" in said
    asv("run", "--python=same", "--set-commit-hash", working, INTERVALS)
    assert stored(folder, working)["interpolators.TimeInterval(False)"] > 0
    assert not (folder / "results").exists()
    assert {path: path.stat().st_mtime_ns for path in clone.rglob("*")} == before
