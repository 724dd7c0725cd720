"""Each usual fault is named, and its healthy twin draws no warning. The clock is the fake one."""

import gc
import os
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    get_worker_info,
)

from harness import ThreadedDataLoader, diagnose

pytestmark = pytest.mark.filterwarnings("ignore:.*(prefetch queue|worker processes)")
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(autouse=True)
def on_the_fake_clock(request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("fake_workers")


@pytest.fixture(autouse=True)
def small_heap():
    """A worker copies all that its garbage collector walks, which would pass for growth."""
    gc.freeze()


class Items:
    def __init__(self, make, count=400):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, sharded, make=int):
        self.sharded, self.make = sharded, make

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        return map(self.make, range(info.id, 240, info.num_workers) if info else range(240))


class Noisy(Items):
    def __init__(self, generator, draw):
        super().__init__(None)
        self.generator, self.draw = generator, draw

    def __getitem__(self, index):
        return float(self.draw(self.generator, index))


def pause(seconds):
    return lambda value: time.sleep(seconds) or value


def spin(index):
    return sum(range(30_000))


def test_a_slow_start_of_every_epoch_is_in_the_stall():
    loader = DataLoader(range(48), 4, num_workers=2, worker_init_fn=pause(0.5))
    report = diagnose(loader, pause(0.02), n_batches=14)
    assert report.bottleneck == "start"
    assert report.stall > 0.55
    assert "persistent_workers=True" in report.verdict
    assert "keeps up" not in report.verdict


@pytest.mark.parametrize("batches", [5, 30])
def test_the_start_counts_by_the_epochs_length_whether_or_not_one_ends(batches):
    class Slow(list):
        def __iter__(self):
            time.sleep(1)
            return super().__iter__()

    report = diagnose(DataLoader(range(12), sampler=Slow(range(12))), pause(0.04), batches, 1)
    assert report.stall == pytest.approx(1 / 1.48, abs=0.01)


@pytest.mark.parametrize("rows", [2048, 8192])  # the garbage collector runs in each larger batch
def test_rows_from_memory_are_told_to_come_at_once(rows):
    data = TensorDataset(torch.rand(80_000, 16), torch.rand(80_000))
    verdict = diagnose(DataLoader(data, rows), n_batches=3, n_warmup=1).verdict
    assert "BatchSampler" in verdict
    assert "Try more workers" not in verdict


@pytest.mark.parametrize("kind, grows", [(list, True), (np.array, False)])
def test_workers_that_copy_a_list_are_seen_to_grow(kind, grows):
    names = kind([b"%0300d" % n for n in range(300_000)])
    items = Items(lambda index: len(names[index]), len(names))
    loader = DataLoader(items, 600, True, num_workers=2, collate_fn=pause(0.01))
    assert any("memory grows" in text for text in diagnose(loader).warnings) == grows


@pytest.mark.parametrize("make", [int, lambda n: (torch.rand(3), n)])
def test_an_unsharded_stream_is_found_also_behind_augmentation(make):
    warning, *_ = diagnose(DataLoader(Stream(False, make), 4, num_workers=2)).warnings
    assert "same items" in warning
    assert "get_worker_info" in warning


def test_more_workers_are_not_advised_blindly_for_a_stream():
    verdict = diagnose(DataLoader(Stream(False, pause(0.001)), 4), n_batches=8).verdict
    assert "Try more workers" not in verdict
    assert "get_worker_info" in verdict


@pytest.mark.parametrize(
    "dataset, init",
    [
        (Noisy(np.random.default_rng(), lambda rng, _: rng.normal()), None),
        (Noisy(np.random.RandomState(0), lambda rng, _: rng.randint(5)), None),
        (Noisy(random.Random(), lambda rng, _: rng.random()), None),
        (Items(lambda _: np.random.rand()), lambda _: np.random.seed(0)),
    ],
)
def test_workers_that_draw_the_same_numbers_are_found(dataset, init):
    loader = DataLoader(dataset, 4, num_workers=2, worker_init_fn=init)
    assert "same random numbers" in "\n".join(diagnose(loader, n_batches=10).warnings)


@two_cores
def test_workers_on_one_core_are_found(fake_clock):
    items = Items(lambda _: fake_clock.compute(0.001, queued=0.001) or 0)
    core = min(os.sched_getaffinity(0))
    init = lambda _: os.sched_setaffinity(0, [core])  # noqa: E731
    report = diagnose(DataLoader(items, 4, num_workers=2, worker_init_fn=init), n_batches=12)
    assert any("fewer cores" in text and "affinity" in text for text in report.warnings)


def test_more_threads_than_cores_are_found():
    init = lambda _: torch.set_num_threads(os.cpu_count())  # noqa: E731
    report = diagnose(DataLoader(Items(pause(0.002)), 4, num_workers=2, worker_init_fn=init))
    assert any("more threads" in text for text in report.warnings) == (os.cpu_count() > 1)


def test_a_busy_machine_is_named_and_the_loader_is_not_blamed(fake_clock, monkeypatch):
    def full_cores(each):
        return [SimpleNamespace(user=100 * fake_clock.seconds(), system=0)] * os.cpu_count()

    monkeypatch.setattr("psutil.cpu_times", full_cores)
    items = Items(lambda _: fake_clock.compute(0.001, queued=0.003) or 0)
    report = diagnose(DataLoader(items, 4, num_workers=1), n_batches=20)
    assert any("machine is busy" in text for text in report.warnings)
    assert "Other work held the cores" in report.verdict
    assert report.profile.waiting_for_a_core == pytest.approx(0.75)


@pytest.mark.slow  # the kernel's own counts of busy cores, and of a thread in line for one
def test_real_programs_on_the_same_core_are_seen():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    others = [subprocess.Popen([sys.executable, "-S", "-c", "while 1: pass"]) for _ in range(3)]
    try:
        # Its items take most of the run, or too few samples would fall on them.
        report = diagnose(DataLoader(Items(spin), 40, num_workers=1))
    finally:
        os.sched_setaffinity(0, cores)
        for other in others:
            other.kill()
            other.wait()
    assert any("machine is busy" in text for text in report.warnings)
    assert "Other work held the cores" in report.verdict
    assert report.profile.waiting_for_a_core > report.profile.computing


def test_slow_items_are_named_by_index():
    items = Items(lambda index: pause(0.3 if index in (41, 106) else 0.001)(index))
    [warning] = diagnose(DataLoader(items, 4)).warnings
    assert "41 (300 ms)" in warning
    assert "106 (300 ms)" in warning


def test_an_item_that_waited_for_a_core_is_not_called_slow(fake_clock):
    def work(index):
        fake_clock.compute(0.3 if index == 106 else 0.001, queued=0.3 * (index == 41))
        return index

    [warning] = diagnose(DataLoader(Items(work), 4)).warnings
    assert "index 106 (300 ms), where" in warning


def test_a_stall_is_named_by_its_period():
    stream = Stream(False, lambda n: pause(0.2 if n % 28 == 0 else 0.001)(n))
    [warning] = diagnose(DataLoader(stream, 4), pause(0.01)).warnings
    assert "every 7 batches" in warning


def test_three_evenly_spaced_delays_are_no_recurring_stall():
    stream = Stream(False, lambda n: pause(0.2 if n in (40, 56, 72) else 0.001)(n))
    assert diagnose(DataLoader(stream, 4), pause(0.01)).warnings == []


def seeded_by_index(generator, index):
    generator.seed(index)
    return generator.random()


TABLE = TensorDataset(torch.rand(4000, 8), torch.rand(4000))
HEALTHY = {
    "plain": lambda: DataLoader(Items(pause(0.001)), 4),
    "workers": lambda: DataLoader(Items(pause(0.001)), 4, True, num_workers=2),
    "persistent": lambda: DataLoader(Items(int, 80), 4, num_workers=2, persistent_workers=True),
    "augmented": lambda: DataLoader(Items(lambda _: np.random.rand(9)), 4, num_workers=2),
    "seeded by index": lambda: DataLoader(Noisy(random.Random(), seeded_by_index), num_workers=2),
    "sharded": lambda: DataLoader(Stream(True, lambda n: (n, n // 2, n % 3)), 4, num_workers=2),
    "constant": lambda: DataLoader(Stream(True, lambda _: torch.zeros(2)), 4, num_workers=2),
    "large": lambda: DataLoader(Items(lambda _: torch.ones(500_000)), 4, num_workers=2),
    "whole": lambda: DataLoader(TABLE, None, sampler=BatchSampler(RandomSampler(TABLE), 32, False)),
    "threads": lambda: ThreadedDataLoader(Items(pause(0.0002)), 4, num_workers=2, thread_safe=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loader_draws_no_warning(name):
    report = diagnose(HEALTHY[name](), pause(0.01), 30)
    assert report.warnings == []
    assert [note for note in report.notes if "loaded with" not in note] == []
