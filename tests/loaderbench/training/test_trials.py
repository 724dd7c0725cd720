"""`--tune` times later epochs of untouched datasets, and finds what can be cached."""

import random
import sys
import time
from types import ModuleType

import pytest
import torch
from torch.utils.data import DataLoader

from loaderbench.loaders.cache.functions import CachedFunction
from loaderbench.timing.cacheable import Cacheable
from loaderbench.timing.caches import cache_uses
from loaderbench.timing.remedies import REUSE_MEMORY, Effect
from loaderbench.training import tune as tuning
from loaderbench.training.data_check import CHANGES_DATA, DataCheck
from loaderbench.training.forks import in_a_fork
from loaderbench.training.tunable import PlainLoader, Settings
from loaderbench.training.tune import tune
from tests.support.forks import fake_forks  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes")


@pytest.fixture
def quick(fake_forks, monkeypatch):  # noqa: F811
    """Made-up time needs no repeats, and the machine's real load has no bearing on it."""
    monkeypatch.setattr(tuning, "MOST_EPOCHS", 1)
    monkeypatch.setattr(tuning, "tree_pss_without_files", lambda _: 0)
    monkeypatch.setattr(tuning, "FEWEST_PAIRS", 3)
    monkeypatch.setattr(tuning, "BUSY_CORES", float("inf"))


class Only(PlainLoader):
    """Tries only the settings that a test is about, since each trial starts real processes."""

    def __init__(self, loader, wanted):
        super().__init__(loader)
        self.wanted = wanted

    def objection(self, settings):
        return super().objection(settings) if self.wanted(settings) else "left out"


class Spectra:
    calls = 0

    def __len__(self):
        return 64

    def mel(self, index):
        time.sleep(0.01)
        return torch.full((3,), float(index))

    def __getitem__(self, index):
        Spectra.calls += 1
        return self.mel(index) * random.random()


def without_workers(dataset):
    return Only(DataLoader(dataset, 4, True), lambda settings: not settings.num_workers)


def test_the_function_is_found_and_its_gain_measured_without_touching_the_dataset(
    quick, monkeypatch
):
    # Which hits are computed again depends on how many the earlier tests of this process had.
    monkeypatch.setattr(CachedFunction, "_is_due", lambda *_: False)
    result = tune(without_workers(Spectra()), 100, step=lambda _: time.sleep(0.01))
    assert result.recommended.cached.name == "Spectra.mel"
    assert result.speedup[0] == pytest.approx(5, rel=0.02)  # 50 ms a batch become 10
    assert "loaderbench run --cache Spectra.mel" in result.lines
    assert "DataLoader" not in result.lines
    assert Effect.NONE.value in result.remedy
    assert "rests on the items of" in " ".join(result.notes)
    assert Spectra.calls == 0


class Unrepeatable(Spectra):
    def mel(self, index):
        return super().mel(index) + random.SystemRandom().random()


def test_a_function_that_does_not_repeat_gives_way_to_the_one_inside_it(quick):
    result = tune(without_workers(Unrepeatable()), 100)
    [outer] = [one for one in result.trials if "Unrepeatable.mel" in str(one.settings)]
    assert "another result" in outer.rejected
    assert result.recommended.cached.name == "Spectra.mel"


def load(index):
    time.sleep(0.01)
    return index


class Loaded(list):
    def __getitem__(self, index):
        return self.read(index) + random.random()


def test_a_plain_function_is_tried_where_the_dataset_holds_it():
    dataset = Loaded(range(8))
    dataset.read = load
    subject, found = (
        PlainLoader(DataLoader(dataset, 4)),
        Cacheable("load", __file__, "load", "", 1, 1, 1),
    )

    def hits():
        list(subject.warmed(Settings(0, cached=found)))
        return [use.hits for use in cache_uses() if use.name == "load"]

    subject.prepare(subject.present)
    assert in_a_fork(hits) == [8]
    assert dataset.read is load


class Counting(Spectra):
    def mel(self, index):
        self.calls += 1
        return index

    def __getitem__(self, index):
        return self.mel(index) + self.calls + random.random()


def test_a_cache_is_held_to_the_random_parts_of_a_batch_too():
    check = DataCheck(PlainLoader(DataLoader(Counting(), 4)), Settings(0), 4, 60)
    found = Cacheable("Counting.mel", __file__, "Counting.mel", "", 1, 1, 1)
    assert check.objection(Settings(0, cached=found)) == CHANGES_DATA


class Store(list):
    is_open = False

    def __getitem__(self, index):
        time.sleep(0.002 if self.is_open else 1)
        self.is_open = True
        return index + random.random()


def test_the_start_of_each_epoch_counts(quick, monkeypatch):
    start = DataLoader._get_iterator  # a worker's own time would not reach the made-up clock
    monkeypatch.setattr(DataLoader, "_get_iterator", lambda loader: time.sleep(1) or start(loader))
    loader = DataLoader(range(16), 4, num_workers=1)
    subject = Only(loader, lambda settings: settings == Settings(1, persistent_workers=True))
    result = tune(subject, 200, step=lambda _: time.sleep(0.05))
    assert "persistent_workers=True," in result.lines
    assert result.speedup[0] == pytest.approx(1.2 / 0.2, rel=0.02)
    assert Effect.RANDOM_NUMBERS.value in result.remedy


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class MultiEpochs(DataLoader):
    def __init__(self, dataset, label):
        super().__init__(dataset, 4, shuffle=True)
        object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
        self.iterator, self.label = super().__iter__(), label

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        for _ in range(len(self)):
            yield self.label, next(self.iterator)


def test_a_subclass_is_tuned_as_itself():
    subject = PlainLoader(MultiEpochs(range(16), "mine"))
    settings = Settings(2, reuses_memory=True)
    labels, batches = zip(
        *in_a_fork(lambda: [(a, b.tolist()) for a, b in subject.build(settings)]), strict=True
    )
    assert labels == ("mine",) * 4
    assert sorted(sum(batches, [])) == [*range(16)]
    assert DataCheck(subject, Settings(0), 3, 60).objection(settings) is None
    assert subject.lines(settings).startswith("MultiEpochs(\n    ...,\n    num_workers=2,")
    assert "run --fast" in subject.lines(settings)
    assert "only once" in subject.objection(Settings(2, persistent_workers=True))


def test_nothing_is_concluded_about_what_the_budget_left_out(quick):
    result = tune(PlainLoader(DataLoader(Store(range(16)), 4)), 1.5)
    assert "Keep the present" not in result.verdict
    assert "a cache" in result.unsettled
    assert "persistent_workers" in result.verdict


@pytest.mark.parametrize("busy_from, keeps", [(0, False), (float("inf"), True)])
def test_nothing_is_concluded_about_a_trial_on_a_busy_machine(quick, monkeypatch, busy_from, keeps):
    monkeypatch.setattr(tuning, "BUSY_CORES", busy_from)
    subject = Only(DataLoader(range(8), 4), lambda settings: settings == Settings(1))
    result = tune(subject, 100, step=lambda _: time.sleep(1))
    assert ("Keep the present settings" in result.verdict) == keeps
    assert bool(result.unsettled) != keeps


def test_a_fork_can_use_torchs_threads_after_its_parent_has():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        total = torch.ones(10**6).exp().sum().item()
        assert in_a_fork(lambda: torch.ones(10**6).exp().sum().item()) == total
    finally:
        torch.set_num_threads(usual)


def test_advice_can_be_followed_beside_a_harness_of_ones_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "harness", ModuleType("harness"))
    lines = PlainLoader(DataLoader(range(8), 4)).lines(Settings(1, reuses_memory=True))
    names = {}
    exec(lines.split("`")[1], names)
    loader = eval(lines.replace("...", "range(8), 4"), names)
    assert loader.describe_workers() == "1 worker process"
    assert "loaderbench.loaders.DataLoader" in str(REUSE_MEMORY)
