"""The report names the function to cache, and the faults that more workers would not cure."""

import random
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import harness
from loaderbench.timing import remedies
from tests.support.clock import fake_workers  # noqa: F401

pytestmark = [pytest.mark.usefixtures("fake_workers"), pytest.mark.filterwarnings("ignore")]


def read(index):
    time.sleep(0.01)
    return np.zeros(2500, np.float32)


class Fixed:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return read(index)


class Masked(Fixed):
    def mel(self, index):
        time.sleep(0.005)
        return read(index)

    def __getitem__(self, index):
        return self.mel(index) * random.random()


class OwnGenerator(Masked):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.mel(index) * self.generator.random()


class RandomStart(Fixed):
    def __getitem__(self, index):
        return read(random.randrange(10**9))


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)
        return value


def shrink(values):
    time.sleep(0.02)
    return values[:250]


def jitter(values):
    time.sleep(0.005)
    return values + random.random()


class Photos(Fixed):
    def __init__(self):
        self.transform = Compose(shrink, jitter)

    def __getitem__(self, index):
        return self.transform(read(index)), index


class Used(Photos):
    def __getitem__(self, index):
        return self.transform(read(index)) + 1


def diagnosed(dataset, **options):
    return harness.diagnose(DataLoader(dataset, 4, **options), lambda _: time.sleep(0.02), 30, 1)


@pytest.mark.parametrize(
    "kind, name, megabytes, saved",
    [
        (Fixed, "Fixed", 4, 0.04),
        (Masked, "Masked.mel", 4, 0.06),
        (OwnGenerator, "Masked.mel", 4, 0.06),
        (Photos, "Photos", 0.4, 0.12),
        (Used, "shrink", 0.4, 0.08),
    ],
)
def test_the_outermost_fixed_function_is_named_with_its_size(kind, name, megabytes, saved):
    report = diagnosed(kind())
    assert report.cacheable[0].name == name
    assert report.cacheable[0].size == pytest.approx(megabytes * 1e6, rel=0.01)
    assert report.cacheable[0].saved == pytest.approx(saved, rel=0.15)
    assert f"run --cache {name}`" in report.remedy


@pytest.mark.parametrize("workers, gain", [(0, "3.9 times"), (1, "7.0 times")])
def test_the_gain_is_the_loops(workers, gain):
    # 140 ms of loading become 20. The step's 20 ms come on top of both, or else beside them.
    remedy = diagnosed(Photos(), num_workers=workers).remedy
    assert "Photos.__getitem__ drew no random numbers before jitter" in remedy
    figure = float(remedy.partition("would be up to ")[2].split()[0])
    assert figure == pytest.approx(float(gain.split()[0]), rel=0.05)


def test_a_function_with_random_arguments_is_not_named():
    report = diagnosed(RandomStart())
    assert report.cacheable == []
    assert "--cache" not in report.remedy


def test_what_is_cached_is_reported_and_not_advised_again():
    report = diagnosed(harness.cached(Fixed(), limit=1e6))
    assert report.cacheable == []
    assert "The cache of Fixed answered 0 of 124 calls" in " ".join(str(report).split())


def test_a_tokeniser_in_collate_fn_is_to_run_once():
    tokenizer = time.sleep
    report = diagnosed(["some text"] * 400, collate_fn=lambda texts: [tokenizer(0.05), 1][1])
    assert str(remedies.TOKENISE_ONCE) in report.remedy
    assert "dtype" not in report.remedy


class Shards(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        me = get_worker_info()
        for shard in range(me.id, self.count, me.num_workers):
            yield from (read(index) + 1000 * shard + index for index in range(200))


@pytest.mark.parametrize("shards", [1, 2])
def test_idle_workers_are_named_and_no_more_are_advised(shards):
    report = harness.diagnose(DataLoader(Shards(shards), 4, num_workers=2), None, 8, 1)
    idle = [text for text in report.warnings if "none came from worker 1" in text]
    assert len(idle) == (shards == 1)
    assert ("More workers" in report.remedy) == (shards == 2)


@pytest.mark.parametrize("growth", [0, 1e-4])
def test_a_growing_wait_is_named_and_each_share_says_of_what(growth):
    class Piling(list):
        def __getitem__(self, index):
            time.sleep(0.005 + growth * index)
            return index

    weight = torch.ones(1, requires_grad=True)
    with harness.watch() as run:
        for _ in DataLoader(Piling(range(200)), 2):
            weight.sum().backward()
    assert ("wait for data grows" in str(run)) == bool(growth)
    assert "Of the time in fetch:\n 100%" in str(run)


def test_a_start_that_is_paid_once_does_not_lessen_the_gain_of_later_epochs():
    options = {"num_workers": 1, "persistent_workers": True}
    loader = DataLoader(Photos(), 4, worker_init_fn=lambda _: time.sleep(1.5), **options)
    with harness.watch() as run:
        for _ in islice(loader, 30):
            time.sleep(0.02)
    figure = float(run.loaders[0].remedy.partition("would be up to ")[2].split()[0])
    assert figure == pytest.approx(7, rel=0.1)
