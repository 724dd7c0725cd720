import json
import multiprocessing
import os
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import harness
from harness import stage, stages


@pytest.fixture(autouse=True)
def one_clock(request, monkeypatch):
    if "fake_clock" in request.fixturenames:
        seconds = lambda: stages.now() / 1e9  # noqa: E731
        clock = SimpleNamespace(perf_counter=seconds, monotonic=seconds)
        monkeypatch.setattr("harness.timing.compare.time", clock)


class Items:
    def __init__(self, decode=0.01, scale=1.0, noise=np.random.rand):
        self.decode, self.scale, self.noise = decode, scale, noise

    def __len__(self):
        return 64

    def __getitem__(self, index):
        with stage("decode"):
            time.sleep(self.decode)
        return torch.tensor(self.scale * index + self.noise()), index


def loader(batch_size=4, **options):
    return DataLoader(Items(**options), batch_size, shuffle=True)


def test_a_doubled_stage_is_slower_and_named_and_nothing_is_left_changed(fake_clock):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    found = harness.compare(loader(), lambda: loader(decode=0.02))
    assert (found.verdict, found.stage, found.output_changed) == ("slower", "decode", False)
    assert found.low <= found.ratio == pytest.approx(2, rel=0.01) and found.ratio <= found.high
    assert "b is slower than a: it takes 2.00 times as long" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["version"] == 1
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before


def test_other_values_are_a_change_of_output_and_no_change_of_time(fake_clock):
    found = harness.compare(loader, lambda: loader(scale=1.1))
    assert (found.verdict, found.output_changed, found.stage) == ("same", True, None)
    assert "values differ" in str(found)


def test_what_varies_by_itself_is_not_comparable_and_the_rest_still_is(fake_clock):
    def unseeded():
        return loader(noise=np.random.default_rng().random)

    found = harness.compare(loader, unseeded)
    assert (found.output_changed, found.not_comparable) == (False, ["batch[0]"])
    assert harness.compare(unseeded, lambda: DataLoader(unseeded().dataset, 4)).output_changed


def test_other_batch_sizes_are_compared_by_the_item_and_the_step_counts(fake_clock):
    found = harness.compare(loader(4), loader(8), lambda _: time.sleep(0.04))
    assert found.unit == "item" and found.ratio == pytest.approx(0.75, rel=0.01)


def test_the_start_of_an_epoch_counts(fake_clock):
    class Slow(DataLoader):
        def __iter__(self):
            time.sleep(0.64)
            return super().__iter__()

    found = harness.compare(DataLoader(Items(), 4), Slow(Items(), 4))
    assert found.ratio == pytest.approx(2, rel=0.01) and found.stage == "start"


def test_workers_are_compared_and_ended():
    items = Items(0.005, noise=float)
    workers = DataLoader(items, 4, num_workers=2, persistent_workers=True)
    before = multiprocessing.active_children()
    found = harness.compare(DataLoader(items, 4), workers, budget=3)
    assert not found.output_changed and found.memory[1] > 0 and found.pairs >= 3
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize(
    "b, options", [(iter([1]), {}), ([], {}), (3, {}), ([1], {"budget": 0}), ([1], {"step": 1})]
)
def test_bad_arguments_are_refused(b, options):
    with pytest.raises(ValueError, match="only once|no batch|cannot loop|must be"):
        harness.compare([1, 2], b, **options)


def test_the_command_gives_each_file_its_own_neighbours(loaderbench, tmp_path):
    for name in "old", "new":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.py").write_text(f"BATCH = {name!r}")
        (tmp_path / name / "train.py").write_text("from data import BATCH\nloader = [BATCH] * 99")
    arguments = "old/train.py:loader", "--against", "new/train.py:loader", "--budget", 1, "--json"
    found = json.loads(loaderbench("loader", *arguments, cwd=tmp_path).stdout)
    assert found["output_changed"] and found["names"][1] == f"new{os.sep}train.py:loader"
