"""`run --fast` and `run --tune`."""

import time

import pytest

from loaderbench.training import stand_in
from loaderbench.training.stand_in import StandIn, StepTimes, usual_steps

TRAIN = """
import hashlib, random, numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0), random.seed(0), np.random.seed(0), torch.set_num_threads(1)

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


def test_fast_changes_no_number_and_says_what_it_changed(python, loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    plain = python("train.py", cwd=tmp_path, torch=True)
    assert plain.returncode == 0, plain.stderr
    done = loaderbench("run", "--fast", "train.py", cwd=tmp_path, torch=True)
    said = " ".join(done.stderr.split())
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    assert "train.py:16: its workers hand their batches over in memory that is used again." in said
    assert "train.py:17: the rows of a batch are gathered in one call." in said
    assert "nothing in the loader of train.py:18, as it has no workers" in said
    assert "train.py:25: its workers send their small batches without a file" in said
    assert said.count("gathered") == 1  # batches of 4 are not


def test_the_stand_in_leaves_out_the_first_steps_and_a_checkpoint():
    compiling, usual = StepTimes(0.9, 0.9, 0.9), StepTimes(0.01, 0.01, 0.01)
    waiting_for_the_gpu, saving = StepTimes(0.5, 0, 0), StepTimes(30, 1, 1)
    steps = [*[compiling] * 5, *[usual] * 9, waiting_for_the_gpu, saving]
    assert usual_steps(steps) == [*[usual] * 9, waiting_for_the_gpu]


@pytest.mark.parametrize("in_all_threads, threads", [(0.021, 1), (0.038, 2)])
def test_the_stand_in_takes_as_many_cores_as_the_step(monkeypatch, in_all_threads, threads):
    monkeypatch.setattr(stand_in, "usable_cores", lambda: 4)
    step, began = StandIn.of([StepTimes(0.02, 0.02, in_all_threads)]), time.process_time()
    step(None)
    assert step.threads == threads
    assert time.process_time() - began >= 0.02 * threads
