"""Plain asv, in a fresh copy of the repository."""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys

import psutil
import pytest
from filelock import FileLock

from harness import notes
from harness.folders import SUITE
from harness.history.choice import Choice
from harness.history.git import git

INTERVALS = r"--bench=TimeInterval.*False"


@pytest.fixture
def checkout(tmp_path, commit, monkeypatch):
    folder = tmp_path / "fresh checkout"
    for name in ("harness", "benchmarks", "reference"):
        shutil.copytree(SUITE / name, folder / name)
    for name in ("asv.conf.json", ".gitignore", "pyproject.toml"):
        shutil.copy(SUITE / name, folder)
    subprocess.run(["git", "init", "-q", folder], check=True)
    commit(folder)
    monkeypatch.delenv("LOADERBENCH_HOME", raising=False)
    monkeypatch.setenv("LOADERBENCH_SIZE", "smoke")
    monkeypatch.chdir(folder)
    return folder


def asv(*args, exits=0):
    done = subprocess.run(
        [sys.executable, "-m", "asv", *args],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == exits, done.stdout
    return done.stdout


def stored(checkout, commit):
    """Each case's stored value, by its name in the notes."""
    [file] = (checkout / ".asv/results").glob(f"*/{commit[:8]}-*.json")
    found = {}
    for name, (values, params, *_) in json.loads(file.read_text())["results"].items():
        for index, case in enumerate(itertools.product(*params)):
            label = name.rpartition(".")[0] + (f"({', '.join(case)})" if case else "")
            found[label] = values and values[index]
    return found


def test_every_case_gives_a_number_or_the_reason_why_not(checkout):
    assert "No problems found" in asv("check")
    output = asv("run", "--quick")
    head = git(Choice().clone, "rev-parse", "HEAD")
    values = stored(checkout, head)
    reasons = notes.read(notes.path(checkout / ".asv/results", head))
    assert len(values) > 100 and None not in values.values()
    assert {case for case, value in values.items() if math.isnan(value)} == set(reasons)
    assert all("torchcodec" in case or "cold" in case for case in reasons)
    assert "bundled library" in output and "torchcodec does not load here" in output
    assert "quick" in (checkout / ".asv/results").resolve().name
    assert git(checkout, "status", "--porcelain") == ""


def test_continuous_find_and_publish_see_the_planted_slowdown(checkout):
    slow = git(Choice().clone, "rev-parse", "main~4")
    assert "PERFORMANCE DECREASED" in asv("continuous", "main~5", "main~4", INTERVALS, exits=1)
    found = asv("find", "main~7..main~4", "TimeInterval.*False", "--launch-method=forkserver")
    assert f"Greatest regression found: {slow[:8]}" in found
    assert "bundled library" in asv("publish")
    assert "example" in json.loads((checkout / ".asv/html/index.json").read_text())["project"]
    assert git(checkout, "status", "--porcelain") == ""


def test_a_users_clone_gets_its_own_results_and_reasons_and_is_not_changed(
    checkout, clone, commit, loaderbench, monkeypatch
):
    # With a prefix, Python would run the bytecode of the commit before.
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(checkout / ".asv/bytecode"))
    git(clone, "switch", "-c", "trunk")
    wrong, right = git(clone, "rev-parse", "HEAD~4"), git(clone, "rev-parse", "HEAD")
    with (clone / "refanto/interpolators.py").open("a") as file:
        file.write("\nimport absent_package\n")
    broken = commit(clone)
    before = {path: path.stat().st_mtime_ns for path in clone.rglob("*")}
    assert loaderbench("use", clone, cwd=checkout).returncode == 0
    (checkout / ".asv").mkdir()
    (checkout / ".asv/commits").write_text(f"{wrong}\n{broken}\n{right}\n")
    output = asv("run", "HASHFILE:.asv/commits", "--bench=Correctness.*'sequence linear", exits=2)
    case = "against_reference.Correctness('sequence linear')"
    errors = [stored(checkout, commit)[case] for commit in (wrong, broken, right)]
    assert errors[0] > 1 and errors[1:] == [None, 0]
    assert "my clone" in output and "--with absent_package" in output
    assert (checkout / ".asv/results").resolve() != Choice().results()
    assert {path: path.stat().st_mtime_ns for path in clone.rglob("*")} == before
    assert git(checkout, "status", "--porcelain") == ""


HANG = """

def _hang(self, index):
    import os, pathlib, time
    at_start = pathlib.Path("/proc/self/environ").read_bytes()
    pathlib.Path(os.environ["HUNG"], str(os.getpid())).write_bytes(at_start)
    time.sleep(600)


ChunkDataset.__getitem__ = _hang
"""


def test_a_hang_is_a_time_out_that_leaves_no_worker(checkout, clone, commit, home, monkeypatch):
    monkeypatch.setenv("HUNG", str(home))
    with (clone / "refanto/datasets.py").open("a") as file:
        file.write(HANG)
    head = commit(clone)
    Choice(clone).save(checkout)
    output = asv("run", "-e", "--bench=Steady.*'multi_epoch', 2", "-a", "timeout=4", exits=2)
    assert "timed out" in output
    assert stored(checkout, head)["dataloaders.Steady('multi_epoch', 2)"] is None
    workers = [int(file.name) for file in home.glob("[0-9]*")]
    alive = [psutil.Process(pid) for pid in workers if psutil.pid_exists(pid)]
    assert len(workers) == 2 and all(worker.status() == "zombie" for worker in alive)
    # Set any later, it would miss NumPy's pool.
    assert b"OPENBLAS_NUM_THREADS=1\0" in (home / str(workers[0])).read_bytes()


def test_a_second_run_and_a_vanished_clone_are_refused_in_words(checkout, clone):
    os.mkdir(".asv")
    with FileLock(".asv/lock"):
        assert "another asv command is measuring" in asv("run", exits=1)
    Choice(clone).save(checkout)
    shutil.rmtree(clone)
    output = asv("run", exits=1)
    assert "loaderbench use --bundled" in output and "Traceback" not in output
