"""The GPU's idle time, against a model of CUDA's streams and graphs."""

import inspect
import time
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import harness
from loaderbench import clock
from loaderbench.timing.watch.activities import _only_synchronizes


class Queue:
    """Kernels return at once, and run one after the other."""

    def __init__(self, device="cpu"):
        self.free = self.busy = 0
        self.device = torch.device(device)

    def now(self):
        return clock.now()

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


class Graph:
    def __init__(self, seconds=0.08):
        self.seconds = seconds

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        torch.cuda.current_stream().launch(self.seconds)


@contextmanager
def on(stream):
    """As torch.cuda.stream does it."""
    before = torch.cuda.current_stream()
    torch.cuda.set_stream(stream)
    yield
    torch.cuda.set_stream(before)


@pytest.fixture
def queue(fake_clock, monkeypatch):
    """The default stream."""
    current = [Queue()]
    monkeypatch.setattr("loaderbench.timing.watch.device.stream_of", lambda _: current[-1])
    monkeypatch.setattr("loaderbench.timing.watch.run.uses_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: current[-1])
    monkeypatch.setattr(torch.cuda, "set_stream", current.append)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return current[0]


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def watched(step, before=lambda: None):
    """A loop that waits 40 ms for each batch. It must leave every part of the watcher on."""

    class Items(list):
        def __getitem__(self, index):
            time.sleep(0.04)
            return 1

    with harness.watch() as run:
        before()
        for _ in DataLoader(Items(range(50))):
            step()
    assert run.result().notes == []
    return run.result()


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
    assert "about" not in result.verdict  # a stream that was not seen may have worked too


@pytest.mark.parametrize("replays_on_a_side_stream", [False, True])
@pytest.mark.parametrize("seconds, idle", [(0.08, 0), (0.01, 0.77)])
def test_a_graph_that_holds_the_step_is_followed(queue, replays_on_a_side_stream, seconds, idle):
    graph, stream = Graph(seconds), Queue() if replays_on_a_side_stream else queue

    def capture():
        with on(Queue()):
            backward()
            graph.capture_begin()
            backward()
            graph.capture_end()

    def step():
        stream.drain()
        with on(stream):
            graph.replay()

    result = watched(step, capture)
    assert result.loop.lost == pytest.approx(idle, abs=0.05)
    assert result.loop.turns >= 48
    assert "validation" not in result.loop.parts


def test_work_on_the_current_stream_counts_though_the_backward_pass_was_on_another(queue):
    side = Queue()
    torch.cuda.set_stream(side)
    set_unseen = torch.cuda.set_stream
    result = watched(
        step=lambda: (queue.drain(), queue.launch(0.08)),
        before=lambda: (backward(), set_unseen(queue)),
    )
    assert result.loop.lost < 0.05
    assert "alidat" not in result.verdict


def test_work_on_a_side_stream_counts_beside_the_steps_own(queue):
    side = Queue()

    def step():
        side.drain()
        backward()
        with on(side):
            side.launch(0.08)

    assert watched(step).loop.lost < 0.05


def test_nothing_is_claimed_of_a_step_on_a_stream_that_was_never_seen(queue):
    unseen = Queue()
    result = watched(lambda: (unseen.drain(), unseen.launch(0.08)), before=backward)
    assert result.loop.hidden is None
    assert "upper bound" in result.verdict


def test_nothing_is_claimed_with_a_stream_on_another_device(queue):
    other = Queue("cuda:1")

    def step():
        backward()
        with on(other):
            other.launch(0.01)

    assert watched(step).loop.hidden is None


def test_nothing_is_claimed_where_two_devices_hold_memory(queue, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2**20)
    assert watched(backward).loop.hidden is None


def test_torchs_own_stream_context_and_graph_are_hooked_and_restored():
    def functions():
        graph = torch.cuda.CUDAGraph
        return torch.cuda.set_stream, graph.capture_begin, graph.capture_end, graph.replay

    before = functions()
    with harness.watch():
        assert tuple(one.__wrapped__ for one in functions()) == before
    assert functions() == before
    assert "torch.cuda.set_stream(" in inspect.getsource(torch.cuda.StreamContext.__enter__)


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
