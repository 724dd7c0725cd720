import json
import os
import socket
import subprocess
import sys

import pytest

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
    yield time.sleep(60)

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


def test_it_prints_a_report_where_there_is_no_torch(loaderbench, folder):
    (folder / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
    done = loaderbench("loader", "plain:batches", "--batches", 5, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "5 batches" in done.stdout and "The largest cost is decode" in done.stdout


def test_json_is_all_that_reaches_standard_output(loaderbench, folder):
    options = "--step", "step", "--batches", 5, "--json", "--trace", folder / "trace.json"
    done = loaderbench("loader", folder / "plain.py:batches", *options)
    report = json.loads(done.stdout)
    assert report["bottleneck"] == "decode" and 0 < report["stall"] < 1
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
    done = loaderbench("loader", *arguments.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "RuntimeWarning" not in done.stderr


def test_under_torchrun_rank_0_reports_each_shard_and_the_straggler(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = "-m loaderbench loader train.py:loader --epoch --json --trace trace.json"
    done = subprocess.run(
        [sys.executable, *torchrun.split(), *command.split()],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    timings = [rank["timing"] for rank in result["ranks"]]
    assert [len(timing["batch_times"]) for timing in timings] == [10, 10]
    assert result["straggler"] == 1 and result["ranks"][1]["bottleneck"] == "fetch"
    assert result["items_per_second"] == pytest.approx(sum(t["items_per_second"] for t in timings))
    assert {path.name for path in folder.glob("*.json")} == {"trace-0.json", "trace-1.json"}
