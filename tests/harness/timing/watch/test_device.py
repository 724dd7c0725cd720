"""The GPU's idle time, against a model of CUDA's queue."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import harness
from harness.timing.watch import run as watching
from harness.timing.watch.activities import _only_synchronizes


class Queue:
    """Kernels return at once, and run one after the other."""

    def __init__(self):
        self.free = self.busy = 0

    def now(self):
        return watching.now() / 1e9

    def launch(self, seconds):
        self.free, self.busy = max(self.free, self.now()) + seconds, self.busy + seconds
        time.sleep(0.003)

    def drain(self):
        time.sleep(max(0, self.free - self.now()))


class Event:
    """It has no way to wait, and like CUDA's it refuses to tell a time that has not come."""

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, queue):
        self.queue, self.time = queue, max(queue.free, queue.now())

    def query(self):
        return self.queue.now() >= self.time

    def elapsed_time(self, later):
        if not (self.query() and later.query()):
            raise RuntimeError("device not ready")
        return 1e3 * (later.time - self.time)


@pytest.fixture
def queue(fake_clock, monkeypatch):
    monkeypatch.setattr("harness.timing.watch.device.stream_of", lambda _: queue)
    monkeypatch.setattr("harness.timing.watch.run.uses_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return (queue := Queue())


def train(queue, load, compute, waits_at):
    class Items(list):
        def __getitem__(self, index):
            time.sleep(load)
            return torch.ones(1)

    weight = torch.ones(1, requires_grad=True)
    with harness.watch() as run:
        began = queue.now()
        for number, batch in enumerate(DataLoader(Items(range(100)))):
            if waits_at == "copy":
                queue.drain()
            queue.launch(compute)
            (weight * batch).sum().backward()
            if waits_at == "item" or (waits_at == "every tenth" and number % 10 == 9):
                queue.drain()
    return run.result(), 1 - queue.busy / (queue.now() - began)


@pytest.mark.parametrize("waits_at", ["copy", "item", "every tenth"])
@pytest.mark.parametrize("load, compute", [(0.05, 0.04), (0.02, 0.06), (0.1, 0.01)])
def test_the_idle_share_is_that_of_the_queue(queue, load, compute, waits_at):
    result, idle = train(queue, load, compute, waits_at)
    assert result.loop.lost == pytest.approx(idle, abs=0.05)
    assert "at most" not in result.verdict


def test_without_events_the_gain_is_an_upper_bound(queue, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    result, _ = train(queue, 0.05, 0.04, "copy")
    assert result.loop.hidden is None
    assert "upper bound" in result.verdict


@pytest.mark.parametrize(
    "code, is_the_gpus",
    [
        ("total += loss.item() * x.size(0)", True),
        ("x, y = batch['x'].to(device), batch[1].cuda()", True),
        ("x = torch.from_numpy(stored).to(device)", False),
        ("x = stored[rows].to(device)", False),
    ],
)
def test_a_line_that_may_load_is_not_taken_for_the_gpus_work(code, is_the_gpus):
    assert _only_synchronizes(code) == is_the_gpus
