import gc
import json
import multiprocessing
import sys
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import harness
from harness import ThreadedDataLoader
from loaderbench.timing.watch import memory


class Items:
    def __init__(self, seconds=0.0, count=24):
        self.seconds, self.count, self.transform = seconds, count, abs

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.randn(3) + np.random.rand() + self.transform(index)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_training_gives_the_same_weights(options):
    def train():
        torch.manual_seed(0)
        np.random.seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(Items(), 4, shuffle=True, **options)
        for _ in range(3):
            for batch in loader:
                assert loader.dataset.transform is abs
                model(batch).square().mean().backward()
                optimizer.step()
        return model[1].weight.tolist()

    before = multiprocessing.active_children()
    with harness.watch() as run:
        watched = train()
    assert watched == train()
    assert multiprocessing.active_children() == before
    [report] = run.loaders
    assert report.batches == 18
    assert len(report.timing.restart_times) == 2
    assert {"fetch", "transform", "step"} <= set(report.stages)


def steps(batches, seconds):
    for _ in batches:
        time.sleep(seconds)


def test_training_and_validation_are_told_apart(fake_clock, tmp_path):
    validation = DataLoader(Items(0.03, 8))
    with harness.watch() as run:
        for _ in range(3):
            steps(DataLoader(Items(0.01)), 0.03)  # built anew, and still one loader
            time.sleep(5)  # a checkpoint
            steps(validation, 0.01)
    assert [report.stall for report in run.loaders] == pytest.approx([0.25, 0.75], abs=0.01)
    run.save(tmp_path / "run.json")
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["version"] == saved["loaders"][0]["version"] == 1
    assert saved["stall"] == pytest.approx(1.44 / 18.84, abs=0.01)  # of the whole loop
    assert saved["loaders"][1]["settings"][0]["length"] == 8
    assert saved["machine"]["cores"] > 0


def test_loaders_that_take_turns_do_not_each_keep_up(fake_clock):
    with harness.watch() as run:
        for batches in zip(*(DataLoader(Items(0.01)) for _ in range(12)), strict=True):
            time.sleep(0.005 * len(batches))
    assert run.result().stall == pytest.approx(2 / 3, abs=0.02)
    assert not any("keeps up" in report.verdict for report in run.loaders)
    assert str(run).startswith("The loop waits for data 67% of the time.")


def test_a_peek_and_a_break_do_not_make_the_step_longer(fake_clock):
    loader = DataLoader(Items(0.02))
    with harness.watch() as run:
        next(iter(loader))
        time.sleep(9)
        for _ in range(2):
            steps(zip(range(20), loader, strict=False), 0.02)
            time.sleep(9)
    assert run.loaders[0].stall == pytest.approx(0.5, abs=0.03)


def test_a_new_iterator_for_every_step_is_diagnosed(fake_clock):
    loader = DataLoader(Items(0.03))
    with harness.watch() as run:
        steps((next(iter(loader)) for _ in range(40)), 0.01)
    assert run.loaders[0].stall == pytest.approx(0.75, abs=0.02)
    assert run.loaders[0].bottleneck == "fetch"


def test_time_in_a_wrapper_is_waiting_and_not_the_step(fake_clock):
    class Mixing(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                time.sleep(0.06)  # planted
                yield batch

    with harness.watch() as run:
        steps(Mixing(Items()), 0.003)
    [report] = run.loaders
    assert report.bottleneck == "wrapper"
    assert report.stall > 0.9
    assert "planted" in report.profile.lines[0].code


def test_threaded_and_running_loaders_are_watched_and_work_afterwards():
    running = DataLoader(Items(), 4, num_workers=1, persistent_workers=True)
    started = DataLoader(Items(), 4, num_workers=1, persistent_workers=True)
    list(running)
    with harness.watch() as run:
        for loader in ThreadedDataLoader(Items(0.001), 4, thread_safe=True), running, started:
            list(loader)
    assert ["fetch" in report.stages for report in run.loaders] == [True, False, True]
    assert "had started before" in run.loaders[1].notes[0]
    assert all(type(batch) is torch.Tensor for batch in [*running, *started])


def test_memory_is_bounded(fake_clock, monkeypatch):
    """It allows 25 bytes a batch, over so many that the timeline's cycle of 10 kB does not matter.

    Real samples would fall on ever new lines of torch, and fill the cache of frames. Readings of
    memory are kept for each child, and the servers that other tests share are children too.
    """
    monkeypatch.setattr(memory.family, "members", lambda: [psutil.Process()])
    monkeypatch.setattr("loaderbench.timing.watch.loaders.WINDOW", 20)

    def after(epochs):
        for _ in range(epochs):
            steps(DataLoader(range(10)), 0.01)
        gc.collect()
        sys._clear_type_cache()  # which holds on to the names that were looked up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with harness.watch() as run:
            early, late = after(60), after(200)
    finally:
        tracemalloc.stop()
    assert late - early < 50_000
    assert run.loaders[0].batches == 2600
    assert run.result().loop.samples > 100


def test_a_loader_whose_workers_start_once_is_not_told_to_keep_them(fake_workers):
    class MultiEpochs(DataLoader):
        def __init__(self):
            super().__init__(range(8), num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
            self.iterator = super().__iter__()

        def __iter__(self):
            for _ in range(8):
                yield next(self.iterator)

    with harness.watch() as run:
        list(MultiEpochs())
    assert "keeps its iterator" in run.loaders[0].remedy
    assert "persistent_workers" not in str(run)
