"""A fault in any hook costs a part of the report, and never the training."""

import signal
import time
from functools import cache

import pytest
import torch
from torch.utils.data import DataLoader

import harness
from loaderbench.timing import guard

HOOKS = [
    "patches._adopting",
    "iterators.settings_of",
    "recorder.current",
    "recorder.Recorder.number_of",
    "workers.Probes.__init__",
    "workers.Probes.__enter__",
    "workers.reads_in_bulk",
    "workers._Fetch._note_items",
    "evidence.fetched",
    "lines.Sampler._may_load",
    "load.psutil.cpu_times",
    "patches.import_module",
    "watch.run.Run._receive",
    "watch.run.Run.before_backward",
    "watch.run.Run.after_backward",
    "watch.run.Run.after_update",
    "watch.run.Run._finish",
    "watch.run.helper_of",
    "watch.loaders.LoaderLog.end_step",
    "watch.device.IdleTime.begin_wait",
    "watch.device.IdleTime.end_wait",
    "watch.device.IdleTime.follow_backward",
    "watch.memory.Memory.read",
]
IN_WORKERS = ["workers._WorkerRecord.__init__", "evidence.fetched", "evidence.VitalsCheck.read"]


class Items:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.randn(3)


def train(workers=0):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for batch in DataLoader(Items(), 4, shuffle=True, num_workers=workers):
            model(batch).square().mean().backward()
            optimizer.step()
            time.sleep(0.01)
    return model.weight.tolist()


@cache
def unwatched(workers):
    return train(workers)


def fail(*_, **__):
    raise OSError("planted\n\x1b[31m")


@pytest.mark.parametrize(
    "hook, workers", [(hook, 0) for hook in HOOKS] + [(hook, 2) for hook in IN_WORKERS]
)
def test_training_goes_on_after_a_fault(hook, workers, fake_workers, monkeypatch, capfd):
    expected = unwatched(workers)
    with monkeypatch.context() as patch:
        if hook != "recorder.current":
            patch.setattr(f"loaderbench.timing.{hook}", fail)
        with harness.watch() as run:
            patch.setattr(f"loaderbench.timing.{hook}", fail)
            assert train(workers) == expected
    said = capfd.readouterr().err.splitlines()
    assert 1 <= len(said) == len(set(said)) <= 2
    assert all("is off after OSError: planted" in line and line.isprintable() for line in said)
    assert "planted" in " ".join(run.result().notes)
    assert str(run)
    assert not guard.failures


def test_what_a_signal_handler_raises_is_the_scripts():
    def time_is_up(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            guard.attempt(guard.BATCHES, signal.raise_signal, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not guard.failures
