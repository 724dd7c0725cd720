"""`run --cache`, and the cache across the processes of a job."""

import re

import pytest

from tests.support.launching import on_two_ranks

DATA = """
def load(index):
    return index * 2.0
"""
TRAIN = """
import random, sys, torch
from data import load

class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def square(self, index):
        return index**2

    def __getitem__(self, index):
        return self.read(index) + self.square(index) + torch.rand(1)

if __name__ == "__main__":
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(Rows(load), 4, True, num_workers=1)
    print([batch.tolist() for _ in range(3) for batch in loader], torch.rand(1))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached")
    (folder / "train.py").write_text(TRAIN)
    (folder / "data.py").write_text(DATA)
    (folder / "harness.py").write_text("raise SystemExit('the name is mine')")
    return folder


def test_the_flag_changes_no_number_and_reports_the_hits(python, loaderbench, folder):
    plain = python("train.py", cwd=folder, torch=True)
    done = loaderbench("run", "--cache", "data.py:load,square", "train.py", cwd=folder, torch=True)
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    for name in "load", "Rows.square":
        assert f"The cache of {name} answered 24 of 36 calls, and holds 12 results" in done.stderr


def test_a_wrong_declaration_in_a_worker_is_one_line(loaderbench, folder):
    done = loaderbench("run", "--cache", "Rows.__getitem__", "train.py", cwd=folder, torch=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: Rows.__getitem__ cannot be cached: it draws")


def test_a_name_that_means_nothing_is_an_error_also_beside_a_report(loaderbench, folder):
    arguments = "--cache", "lod", "--cache", "load", "--batches", 8, "train.py"
    done = loaderbench("run", *arguments, cwd=folder, torch=True)
    assert done.returncode == 2
    assert re.findall(r"--cache (\w+) had no effect", done.stderr) == ["lod"]
    assert "The cache of load answered" in done.stderr


SPAWNS = """
import multiprocessing

def load(index):
    return index * 2

class Rows:
    def __init__(self, factor):
        self.factor = factor

    def __getitem__(self, index):
        return load(index) * self.factor

def read(*datasets):
    print([[dataset[index] for index in range(3)] for dataset in datasets], flush=True)

if __name__ == "__main__":
    datasets = Rows(1), Rows(10)
    for given in datasets, datasets[::-1]:
        worker = multiprocessing.get_context("spawn").Process(target=read, args=given)
        worker.start(), worker.join()
"""


def test_spawned_workers_share_the_store(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS)
    done = loaderbench("run", "--cache", "Rows", "--cache", "load", "train.py", cwd=tmp_path)
    assert done.stdout == "[[0, 2, 4], [0, 20, 40]]\n[[0, 20, 40], [0, 2, 4]]\n"
    assert "Rows answered 6 of 12 calls, and holds 6 results" in done.stderr
    assert re.search(r"load answered .* holds 3 results", done.stderr)


RANK = """
import multiprocessing, os, time
from pathlib import Path
import harness
from loaderbench.timing.caches import cache_uses

class Whole:
    def __init__(self, values):
        self.values, self.change = values, lambda value: value

    def __getitem__(self, index):
        return self.change(self.values[index])

class Shard(Whole):
    pass

def meet(name):
    Path(f"{name}{rank}").touch()
    while not Path(f"{name}{1 - rank}").exists():
        time.sleep(0.005)

rank = int(os.environ["LOCAL_RANK"])
whole, shard = harness.cached(Whole([1, 2])), harness.cached(Shard([rank, 5]))
assert (whole[rank], shard[0]) == (rank + 1, rank)
meet("written")
assert (whole[1 - rank], shard[0]) == (2 - rank, rank)
meet("read")
print(sorted((use.name, use.hits, use.entries) for use in cache_uses()))
"""


def test_ranks_share_a_dataset_only_if_it_holds_the_same(python, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    start = "import os, sys; os.execv(sys.executable, [sys.executable, 'rank.py'])"
    done = python(*on_two_ranks(start), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "[('Shard', 2, 2), ('Whole', 2, 2)]\n" * 2


def test_even_sigkill_leaves_no_file(python, tmp_path):
    code = "import os, harness; harness.cached(bin)(10**6); os.kill(os.getpid(), 9)"
    assert python("-c", code, env={"TMPDIR": tmp_path}, anew=True).returncode == -9
    assert not list(tmp_path.iterdir())
