"""Lines, members of a Compose, wrappers, and how many items a batch holds."""

import inspect
import itertools
import os
import threading
import time
from multiprocessing.queues import Queue

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import harness
from harness import ThreadedDataLoader, benchmark, diagnose
from loaderbench.timing import stacks
from loaderbench.timing.stacks import stack_of

pytestmark = pytest.mark.filterwarnings("ignore:.*prefetch queue")


class Computes:
    def __len__(self):
        return 999

    def __getitem__(self, index):
        total = sum(n * n for n in range(40_000))  # planted
        # It lets go of the GIL, as most calls of a library do. sleep(0) would give up the core
        # too, and on a busy machine take as long as the planted line.
        os.stat("/")
        return torch.tensor(total)


class Sleeps(Computes):
    def __getitem__(self, index):
        total = sum(range(100))
        time.sleep(0.004)  # planted
        return total


def on_threads(*args, **kwargs):
    return ThreadedDataLoader(*args, **kwargs, thread_safe=True)


LOADERS = (DataLoader, 0), (DataLoader, 2), (harness.DataLoader, 2), (on_threads, 2)


def check_that_the_planted_line_is_first(report, kind):
    profile, (source, start) = report.profile, inspect.getsourcelines(kind.__getitem__)
    first = profile.lines[0]
    assert (profile.stage, first.file) == ("fetch", __file__)
    assert source[first.line - start].endswith("# planted\n")
    assert first.code in str(report)
    assert first.function.endswith("__getitem__")


@pytest.mark.parametrize("make, workers", LOADERS)
@pytest.mark.parametrize("sleeps", [False, True])
def test_the_slow_line_is_named_first_with_what_it_does(sleeps, make, workers, fake_workers):
    spend = fake_workers.sleep if sleeps else fake_workers.compute

    class Spends(Computes):
        def __getitem__(self, index):
            spend(0.0002)
            spend(0.004)  # planted
            return index

    report = diagnose(make(Spends(), 4, num_workers=workers), n_batches=25)
    check_that_the_planted_line_is_first(report, Spends)
    if make is not on_threads:  # threads also sleep on the GIL
        assert report.profile.waiting_on_storage == pytest.approx(1 if sleeps else 0)
        assert report.profile.computing == pytest.approx(0 if sleeps else 1)


@pytest.mark.slow  # the real sampler, which has to win the GIL from a line that computes
@pytest.mark.parametrize("make, workers", LOADERS)
@pytest.mark.parametrize("kind", [Computes, Sleeps])
def test_real_samples_find_the_slow_line(kind, make, workers):
    # With no idle core a sample takes some 20 ms, so a short run may get too few to name a line.
    report = diagnose(make(kind(), 4, num_workers=workers), n_batches=150)
    check_that_the_planted_line_is_first(report, kind)
    if make is not on_threads:
        assert (report.profile.waiting_on_storage > 0.5) == (kind is Sleeps)


def test_the_samples_of_a_long_run_are_few_and_still_give_the_shares(fake_workers):
    class Two(Computes):
        def __getitem__(self, index):
            time.sleep(0.045)
            time.sleep(0.015)
            return index

    profile = diagnose(DataLoader(Two(), None, num_workers=1), n_batches=300).profile
    assert 150 < profile.samples < 300
    assert [line.share for line in profile.lines] == pytest.approx([0.75, 0.25], abs=0.1)


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def blur(value):
    time.sleep(0.01)
    return value


class Transformed(Computes):
    def __init__(self):
        self.transform = Compose(abs, blur, abs)

    def __getitem__(self, index):
        return self.transform(index)


def test_each_member_of_a_compose_is_timed(fake_clock):
    items = Transformed()
    report = diagnose(DataLoader(items, 2), n_batches=5)
    assert report.bottleneck == "transform"
    assert "2 blur" in str(report)
    assert list(report.transforms) == ["1 abs", "2 blur", "3 abs"]
    assert report.transforms["2 blur"] == pytest.approx(0.02, rel=0.01)
    assert [type(one) for one in items.transform.transforms] == [type(abs), type(blur), type(abs)]


def test_work_in_a_worker_outside_any_stage_is_blamed_on_none(fake_workers, monkeypatch):
    def put(queue, sent, *more):
        if torch.utils.data.get_worker_info():
            time.sleep(0.05)  # planted
        original(queue, sent, *more)

    original = Queue.put
    monkeypatch.setattr("multiprocessing.queues.Queue.put", put)
    report = diagnose(DataLoader(range(9999), 4, num_workers=2), n_batches=12)
    assert report.bottleneck == "unexplained"
    assert "planted" in report.profile.lines[0].code


def test_a_loader_is_seen_inside_any_wrapper(fake_workers):
    def cycle(loader):
        while True:
            yield from loader

    report = diagnose(cycle(DataLoader(Sleeps(), 2, num_workers=1)), n_batches=9)
    assert report.bottleneck == "fetch"
    assert not report.notes


@pytest.mark.parametrize("several", [list, lambda loaders: dict(zip("ab", loaders, strict=True))])
def test_several_loaders_are_timed_as_loaders(several):
    loaders, seen = [DataLoader(range(n, n + 8), 2) for n in (0, 100)], []
    report = diagnose(several(loaders), lambda batch: seen.append(int(batch[0])), 4, 0)
    assert seen == [0, 100, 2, 102]
    assert len(report.settings) == 2
    assert len(benchmark(several(loaders), None, 0).batch_times) == 8


class Zipped:
    def __init__(self, *loaders):
        self.loaders = loaders

    def __iter__(self):
        return zip(*self.loaders, strict=True)


ROWS = [np.zeros((3, 5))] * 400


@pytest.mark.parametrize(
    "loader, by_its_shape, by_torchs_count",
    [
        (DataLoader(ROWS, 8, collate_fn=lambda rows: default_collate(rows).transpose(0, 1)), 0, 8),
        (DataLoader(ROWS, 8, collate_fn=np.concatenate), 0, 8),
        (DataLoader([("a", "b")] * 400, 8), 8, 8),
        (DataLoader(ROWS, None), 0, 0),
        (Zipped(DataLoader(ROWS, 8), DataLoader(ROWS, 8)), 0, 0),
        (ROWS, 0, 0),
    ],
)
def test_items_are_counted_where_that_is_certain(loader, by_its_shape, by_torchs_count):
    """A count of 0 stands for one that must be left out."""
    timings = benchmark(loader, 9, 1), diagnose(loader, None, 9, 1).timing
    for timing, items in zip(timings, (by_its_shape, by_torchs_count), strict=True):
        expected = pytest.approx(items / timing.avg_time) if items else None
        assert timing.items_per_second == expected


def test_a_torch_with_other_internals_gives_the_consumers_side(monkeypatch):
    kind = torch.utils.data.dataloader._DatasetKind
    monkeypatch.setattr("torch.utils.data.dataloader._DatasetKind", type("Other", (kind,), {}))
    report = diagnose(DataLoader(range(99), num_workers=1), n_batches=9)
    assert "this torch's internals differ" in report.notes[0]
    assert report.stages["wait"].mean > 0


def test_a_sample_at_the_end_of_a_loop_has_a_line():
    running, has_begun = [True], []

    def spin():
        for number in itertools.takewhile(running.__contains__, numbers):
            if not number:
                print(number)

    # The loop's first number fills `has_begun`, in no frame of Python's.
    numbers = itertools.chain(filter(None, map(has_begun.append, [1])), itertools.repeat(True))
    thread = threading.Thread(target=spin)
    thread.start()
    try:
        while not has_begun:
            os.sched_yield()
        lines = {stack_of(thread.ident)[-1].line - spin.__code__.co_firstlineno for _ in range(5)}
    finally:
        running.clear()
        thread.join()
    assert lines <= {1, 2, 3}


def test_the_cache_of_frames_is_bounded(monkeypatch):
    monkeypatch.setattr(stacks, "_frames", {})
    monkeypatch.setattr(stacks, "_MOST_FRAMES", 10)
    for line in range(1, 100):
        assert stacks.frame_at(blur.__code__, line, globals()).line == line
    assert len(stacks._frames) <= 11
