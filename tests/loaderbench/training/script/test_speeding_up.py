"""`run --fast` and `run --tune`."""

import subprocess
import sys

TRAIN = """
import hashlib, random, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0), random.seed(0), np.random.seed(0)

class Clips:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (torch.rand(100_000, 4) + random.random() + np.random.rand(),)

class Mine(DataLoader):
    pass

clips = Mine(Clips(), 3, shuffle=True, num_workers=1)
rows = DataLoader(TensorDataset(torch.randn(64, 4)), 16, shuffle=True)
plain = DataLoader(Clips(), 3)

class Curious(torch.utils.data.Sampler):
    def __iter__(self):
        print(type(sampled.dataset), sampled.collate_fn.__name__, sampled.multiprocessing_context)
        yield from range(8)

sampled = DataLoader(rows.dataset, 4, sampler=Curious(), num_workers=1)
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
kept = []
for _ in range(2):
    for loader in clips, rows, plain, sampled:
        for (batch,) in loader:
            model(batch).square().mean().backward()
            kept.append(batch[-1].view(-1))
print(model[1].weight.grad.tolist(), hashlib.sha256(torch.cat(kept, 0).numpy()).hexdigest())
print(torch.rand(1).item(), type(rows.dataset), clips.multiprocessing_context)
"""


def test_fast_changes_no_number_and_says_what_it_changed(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    plain = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    done = loaderbench("run", "--fast", "train.py", cwd=tmp_path)
    said = " ".join(done.stderr.split())
    assert (done.returncode, done.stdout) == (0, plain)
    assert "train.py:16 load as harness.DataLoader does: its workers" in said
    assert "train.py:17 load as harness.DataLoader does: the rows" in said
    assert "train.py:18 alone, as it has no workers" in said
    assert "used again, and the rows of a batch of 16 or more are gathered" in said


SLEEPY = """
import time, torch

class Items:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(0.02)
        return index

for batch in torch.utils.data.DataLoader(Items()):
    time.sleep(0.01)
print("the script went on")
"""


def test_tune_prints_the_line_to_change_and_the_gain(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(SLEEPY)
    done = loaderbench("run", "--tune", "--batches", 10, "--budget", 30, "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    assert "Change train.py:12, which is\n    for batch in torch" in done.stderr
    assert "num_workers=" in done.stderr
    assert "times as fast" in done.stderr
