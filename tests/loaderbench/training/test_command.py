import json

import pytest

from tests.support.launching import MADE_UP_TIME, after, rendezvous

PLAIN = """
import argparse, time, harness
argparse.ArgumentParser().parse_args()
print("chatter")

def batches():
    while True:
        with harness.stage("decode"):
            time.sleep(0.01)
        yield b"data"

def step(batch):
    time.sleep(0.001)

def fails():
    yield 1 / 0

def stuck():
    yield time.sleep(600)

empty, number = [], 3
"""

TORCH = """
import os, time, torch

class Items:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.03 * (index >= 20))
        return index

loader = torch.utils.data.DataLoader(Items(), 2)
broken = torch.utils.data.DataLoader(
    range(9), num_workers=1, collate_fn=lambda items: {}["no such key"]
)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    (tmp_path / "train.py").write_text(TORCH)
    (tmp_path / "exits.py").write_text("import sys; sys.exit(0)")
    (tmp_path / "unguarded.py").write_text(
        TORCH + "while True:\n    torch.ones(1, requires_grad=True).backward()\n"
    )
    return tmp_path


def test_it_prints_a_report_where_there_is_no_torch(python, folder):
    (folder / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
    done = python(*after(MADE_UP_TIME, "loader", "plain:batches", "--batches", 5), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "5 batches" in done.stdout
    assert "The largest cost is decode" in done.stdout


def test_json_is_all_that_reaches_standard_output(python, folder):
    options = "--step", "step", "--batches", 5, "--json", "--trace", folder / "trace.json"
    done = python(*after(MADE_UP_TIME, "loader", folder / "plain.py:batches", *options))
    report = json.loads(done.stdout)
    assert report["bottleneck"] == "decode"
    assert report["stall"] == pytest.approx(10 / 11, abs=0.01)
    assert len(report["stages"]["step"]["samples"]) == 5
    assert "chatter" in done.stderr
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("plain.py", "FILE.py:NAME"),
        ("missing.py:loader", "no file missing.py"),
        ("missing:loader", "No module named 'missing'"),
        ("plain.py:nothing", "has no 'nothing'"),
        ("plain.py:number", "Name a loader"),
        ("plain.py:empty", "The loader is empty"),
        ("plain.py:fails", "plain.py:16: ZeroDivisionError"),
        ("plain.py:stuck --timeout 0.1", "no batch for 0.1 s"),
        ("plain.py:batches --step number", "step must be a function"),
        ("plain.py:batches --trace no/trace.json", "no folder no"),
        ("exits.py:loader", "loaderbench run"),
        ("unguarded.py:loader", "loaderbench run"),
        ("train.py:broken", "train.py:14: KeyError: 'no such key'"),
    ],
)
def test_bad_input_is_explained(loaderbench, folder, arguments, message):
    needs_torch = arguments.startswith(("unguarded", "train"))
    done = loaderbench("loader", *arguments.split(), cwd=folder, torch=needs_torch)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "RuntimeWarning" not in done.stderr


def test_under_torchrun_rank_0_reports_each_shard_and_the_straggler(python, folder):
    (folder / "harness.py").write_text(TORCH)  # the name is the user's, so ours is not imported
    variables = rendezvous()
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    command = "-m loaderbench loader harness:loader --epoch --json --trace trace.json"
    arguments = *torchrun.split(), variables["MASTER_PORT"], *command.split()
    done = python(*arguments, cwd=folder, env=variables, torch=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    timings = [rank["timing"] for rank in result["ranks"]]
    assert [len(timing["batch_times"]) for timing in timings] == [10, 10]
    assert result["straggler"] == 1
    assert result["ranks"][1]["bottleneck"] == "fetch"
    assert result["items_per_second"] == pytest.approx(sum(t["items_per_second"] for t in timings))
    assert {path.name for path in folder.glob("*.json")} == {"trace-0.json", "trace-1.json"}


OWN_HARNESS = """
import random, time, torch

class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.005)
        return index + 0 * random.random()  # so that no cache can stand in for workers

def loader(shuffle=False):
    return torch.utils.data.DataLoader(Slow(range(96)), 8, shuffle)
"""
USES_OWN_HARNESS = """
import time, harness

def step(batch):
    time.sleep(0.01)

old, new = harness.loader(), harness.loader(shuffle=True)

if __name__ == "__main__":
    for batch in old:
        step(batch)
    print("the script went on")
"""


@pytest.fixture
def with_own_harness(python, tmp_path):
    """Runs the command on made-up time, beside a user's own module that is called `harness`."""
    (tmp_path / "harness.py").write_text(OWN_HARNESS)
    (tmp_path / "train.py").write_text(USES_OWN_HARNESS)

    def run(arguments):
        done = python(*after(MADE_UP_TIME, *arguments.split()), cwd=tmp_path, torch=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_tune_gives_workers_to_a_loader_that_waits(with_own_harness):
    done = with_own_harness("loader train.py:old --step step --tune --budget 16 --json")
    result = json.loads(done.stdout)
    assert f"num_workers={result['recommended']['num_workers']}," in result["lines"]
    assert result["speedup"][0] == pytest.approx(5, rel=0.02)  # 50 ms a batch, and then 10
    assert result["speedup"][1] > 1


def test_run_tune_prints_the_line_to_change_and_the_gain(with_own_harness):
    done = with_own_harness("run --tune --budget 16 --batches 10 train.py")
    assert done.stdout == ""
    assert "Change harness.py:10, which is\n    return torch" in done.stderr
    assert "num_workers=" in done.stderr
    assert "times as fast" in done.stderr


def test_against_compares_two_loaders_of_one_file(with_own_harness):
    result = json.loads(with_own_harness("loader train.py:old --against new --json").stdout)
    assert result["names"] == ["train.py:old", "train.py:new"]
    assert result["output_changed"]
    assert result["verdict"] == "same"
