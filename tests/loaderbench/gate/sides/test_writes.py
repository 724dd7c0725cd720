"""No revision changes a file of the user's, whichever means of protection the kernel offers."""

import json
import os
import sqlite3
import tempfile
from pathlib import Path

import pytest
import torch

from loaderbench.folders import LARGEST_COPY
from loaderbench.gate.sides import read_only
from loaderbench.gate.sides.export import DATA_FOLDER, with_data
from loaderbench.git import git
from tests.support.prepared import WITHOUT_TORCH, command_after

BOTH = "mounts", "landlock"
ATTEMPTS = """
import ctypes, os, subprocess, sys
from pathlib import Path
from loaderbench.gate.sides.read_only import Protection

mechanism, theirs, ours = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
file, link = theirs / "file", ours / "link"
link.symlink_to(file)
Protection((mechanism,), (ours,)).enforce()
attempts = [
    lambda: link.write_text("new"),
    lambda: os.truncate(link, 0),
    lambda: os.open(link, os.O_RDONLY | os.O_TRUNC),
    lambda: os.link(file, ours / "hard"),
    lambda: file.rename(ours / "moved"),
    lambda: file.unlink(),
    lambda: (theirs / "new").mkdir(),
    lambda: subprocess.run(["sh", "-c", 'echo new > "$0"', link], check=True),
    *([lambda: link.chmod(0o600), lambda: os.utime(link)] if mechanism == "mounts" else []),
]
for number, attempt in enumerate(attempts):
    try:
        attempt()
    except (OSError, subprocess.CalledProcessError):
        continue
    sys.exit(f"attempt {number} went through")
assert link.read_text() == "mine"
(ours / "sub").mkdir()
(ours / "new").write_text("new")
(ours / "new").rename(ours / "sub/new")
Path("/dev/null").write_text("new")
import multiprocessing
multiprocessing.Lock()
"""
TRAIN = """
import os, sqlite3, numpy as np
{top}
def make():
    return [np.full(4, n / SCALE) for n in range(16)]
"""


def require(mechanism):
    if mechanism not in read_only.available():
        pytest.skip(f"this kernel does not offer {mechanism}")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, hash(path.read_bytes())) for path in files}


@pytest.mark.parametrize(
    "mechanism, place", [("mounts", None), ("mounts", "/dev/shm"), ("landlock", None)]
)
def test_the_kernel_refuses_every_kind_of_write(python, tmp_path, mechanism, place):
    require(mechanism)
    (ours := tmp_path / "ours").mkdir()
    with tempfile.TemporaryDirectory(dir=place or tmp_path) as theirs:
        Path(theirs, "file").write_text("mine")
        before = contents(Path(theirs))
        done = python("-c", ATTEMPTS, mechanism, theirs, ours, anew=True)  # it has one thread
        assert done.returncode == 0, done.stderr
        assert contents(Path(theirs)) == before


@pytest.fixture
def project(tmp_path, commit, loaderbench, python, kernel_without):
    """Commits an old and a new head of train.py, and runs a command on the two."""
    top = tmp_path / "user/repository"
    top.mkdir(parents=True)
    git(top, "init", "--quiet")
    (top / ".gitignore").write_text("*.pt\n*.db\n*.bin\n")

    def run(old, new, *options, command="compare", without=()):
        uses_torch = "torch" in old
        for code in old, new:
            (top / "train.py").write_text(TRAIN.format(top="import torch\n" * uses_torch + code))
            commit(top)
        arguments = "HEAD~1", "HEAD", "--loader", "train.py:make", "--no-timing", *options
        before = contents(top.parent)
        start = loaderbench if uses_torch else command_after(python, WITHOUT_TORCH)
        done = start(command, *arguments, cwd=top, env=without and kernel_without(*without))
        done.untouched = contents(top.parent) == before
        return done

    run.top = top
    return run


@pytest.mark.parametrize("size, without", [(1, ()), (LARGEST_COPY + 1, ["mounts"])])
def test_what_the_old_revision_saves_stays_in_its_checkout(project, size, without):
    require("landlock" if without else "mounts")
    torch.save({"scale": 128, "more": torch.zeros(size, dtype=torch.uint8)}, project.top / "s.pt")
    load = "SCALE = torch.load('s.pt')['scale']"
    done = project(f"torch.save({{'scale': 255}}, 's.pt')\n{load}", load, "--json", without=without)
    assert done.untouched
    assert done.returncode == 1
    assert json.loads(done.stdout)["cases"][0]["output_changed"]


def test_bisect_follows_what_compiled_code_writes_into_a_small_file(project):
    with sqlite3.connect(project.top / "stats.db") as database:
        database.execute("create table stats as select 128 as scale")
    connect = "database = sqlite3.connect('stats.db', isolation_level=None)\n"
    load = "[(SCALE,)] = database.execute('select scale from stats')"
    update = "database.execute('update stats set scale = 255')\n"
    done = project(connect + update + load, connect + load, "--json", command="bisect")
    assert done.untouched
    assert json.loads(done.stdout)["outcome"] == "found"


@pytest.mark.parametrize(
    "code, named",
    [
        ("torch.save(1, '{top}/stats.pt')", "repository/stats.pt"),
        ("np.memmap('../data/large.bin')[0] = 1", "../data/large.bin"),
        ("sqlite3.connect('../data/new.db').execute('create table t (x)')", "../data/new.db"),
    ],
)
def test_a_refused_write_names_the_file_and_is_no_verdict(project, code, named):
    torch.save(0, project.top / "stats.pt")
    (project.top.parent / "data").mkdir()
    (project.top.parent / "data/large.bin").write_bytes(bytes(LARGEST_COPY + 1))
    done = project(f"{code.format(top=project.top)}\nSCALE = 1", "SCALE = 2")
    assert done.untouched
    assert done.returncode == 2
    assert named in done.stderr
    assert "--writable" in done.stderr


def test_an_error_on_a_file_that_may_be_written_is_the_revisions_own(project):
    as_hdf5_does = "raise PermissionError(13, 'Permission denied', os.path.abspath('open.h5'))"
    done = project("SCALE = 1", as_hdf5_does)
    assert done.returncode == 1
    assert "open.h5" in done.stdout
    assert "--writable" not in done.stdout + done.stderr


def test_a_folder_can_be_made_writable(project, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    lock = f"open('{cache}/lock', 'w').close()\n"
    done = project(lock + "SCALE = 1", lock + "SCALE = 2", "--writable", cache)
    assert done.returncode == 1
    assert os.listdir(cache) == ["lock"]


def test_nothing_runs_where_the_kernel_offers_no_protection(project):
    write = f"open('{project.top}/stats.pt', 'w').close()\nSCALE = 1"
    done = project(write, "SCALE = 2", without=BOTH)
    assert done.untouched
    assert done.returncode == 2
    assert "--writable /" in done.stderr
    assert project("SCALE = 1", "SCALE = 2", "--writable", "/", without=BOTH).returncode == 1


def test_data_is_linked_and_small_files_are_copied(project, commit, tmp_path):
    top = project.top
    (top / "train.py").touch()
    commit(top)
    (top / "small.pt").write_bytes(b"small")
    (top / "large.bin").write_bytes(bytes(LARGEST_COPY + 1))
    (top / ".git/info/exclude").write_text("items/\n")
    (top / "items").mkdir()
    for number in range(DATA_FOLDER + 1):
        (top / f"items/{number}").touch()
    with_data(top, "HEAD", checkout := tmp_path / "side", with_new_data=True)
    linked = [(checkout / name).is_symlink() for name in ("small.pt", "large.bin", "items/0")]
    assert linked == [False, True, True]
