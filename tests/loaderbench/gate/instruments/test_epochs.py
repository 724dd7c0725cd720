"""`compare --loader` speaks of whole epochs, or says which part it saw."""

import pytest

from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.queue import sequential

TRAIN = """
    import os, time, torch

    class Items:
        def __len__(self):
            return 403

        def __getitem__(self, index):
            assert index >= 0
            return {"price": 1e6 + index, "rate": torch.tensor([1e6 * index, index / 1000])}

    class Loader(torch.utils.data.DataLoader):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            return super().__iter__()

    def make():
        return Loader(Items(), 4)
"""
LOADER = "--loader", "train.py:make"


@pytest.fixture
def project(project, only):
    only(BatchesInstrument)
    project.write({"train.py": TRAIN})
    project.commit()
    return project


def compare(project, *options):
    status, result, cases = project.compare(*LOADER, *options)
    return status, result["answer"], *cases.values()


@pytest.mark.parametrize(
    "old, new, where",
    [
        ("1e6 + index", "1e6 + index % 402", "batch 100 of epoch 1: batch['price']: 1 of 3 values"),
        ("index / 1000", "0", "batch 0 of epoch 1: batch['rate']: 3 of 8 values differ"),
        (
            "return super().__iter__()",
            "return iter([*super().__iter__()][self.epochs - 1 :])",
            "batch 0 of epoch 2",
        ),
        ("Items(), 4", "Items(), 4, drop_last=True", "batch 100 of epoch 1: head has come to"),
    ],
    ids=["the last item", "a small channel", "the second epoch", "a shorter epoch"],
)
def test_a_change_anywhere_in_two_epochs_is_found(project, old, new, where):
    project.edit("train.py", old, new)
    status, _, case = compare(project, "--no-timing")
    assert status == 1
    assert where in case["output_difference"]


def test_noise_that_cannot_be_seeded_does_not_hide_another_scale(project):
    project.edit("train.py", "1e6 + index", "(index + os.urandom(1)[0] / 255)")
    project.commit()
    project.edit("train.py", '"price": (', '"price": 255 * (')
    status, _, case = compare(project, "--no-timing")
    assert status == 1
    assert "it is random, but its mean went from" in case["output_difference"]


@pytest.mark.parametrize(
    "old, new",
    [
        ("assert index >= 0", "index > 400 and time.sleep(0.1)"),
        ("self.epochs += 1", "time.sleep(0.2)"),
    ],
    ids=["its end", "its start"],
)
@pytest.mark.slow
def test_all_of_an_epoch_is_timed(project, old, new, monkeypatch):
    monkeypatch.setattr(sequential, "MOST_FOR_A_SIZE", 0)  # its size may stay rough
    project.edit("train.py", old, new)
    status, _, case = compare(project)
    assert (status, case["worse"]) == (1, ["time"])
    assert case["time_seen"] == {"how": "whole", "batches": 101, "of": 101}


def test_a_long_epoch_is_sampled_to_its_end_and_the_share_is_said(project):
    project.edit("train.py", "return 403", "return 400_000")
    project.edit("train.py", "return Loader(", "return torch.utils.data.DataLoader(")
    project.commit()
    project.edit("train.py", "1e6 + index", "index + 1e6")
    status, answer, case = compare(project, "--no-timing", "--budget", 2)
    assert (status, case["output_seen"]["how"]) == (0, "sampled")
    assert "of 100,000 batches" in answer
    project.edit("train.py", "index + 1e6", "index % 390_000 + 1e6")
    assert compare(project, "--no-timing", "--budget", 2)[0] == 1


def test_a_new_file_that_the_loader_looks_for_is_a_change(project):
    project.edit("train.py", "1e6 + index", "os.path.exists('scale.json') + index")
    project.commit()
    project.write({"scale.json": "{}"})
    assert compare(project, "--no-timing")[2]["worse"] == ["output"]
