"""The commands that run a user's own code leave the module name `harness` to that code."""

import json

import pytest

TRAIN = """
    import harness

    def make():
        import torch
        return torch.utils.data.DataLoader(harness.items(), 4)

    if __name__ == "__main__":
        print(sum(1 for _ in make()), "batches of mine")
"""


@pytest.fixture
def mine(own):
    suite = "import harness\ndef track_it(): return len(harness.items())"
    own.write({"train.py": TRAIN, "asv_bench/benchmarks/bench.py": suite})
    own.write({"harness.py": "def items():\n    return range(40)"})
    own.commit()
    return own


def test_run_and_its_options(mine, loaderbench):
    for options in [], ["--fast"]:
        done = loaderbench("run", *options, "train.py", cwd=mine.top, torch=True)
        assert (done.returncode, done.stdout) == (0, "10 batches of mine\n")


def test_loader(mine, loaderbench):
    done = loaderbench("loader", "train.py:make", "--epoch", "--json", cwd=mine.top, torch=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stages"]


@pytest.mark.parametrize("options", [(), ("--loader", "train.py:make")])
def test_compare(mine, options):
    mine.edit("harness.py", "range(40)", "range(1, 44)")
    status, _, cases = mine.compare("--no-timing", *options)
    assert status == 1
    assert [case["worse"] for case in cases.values()] == [["output"]]
