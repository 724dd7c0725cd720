import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import stdtrit
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from harness.batches import digest
from harness.errors import UserError
from harness.system import Need
from harness.timing import paired
from loaderbench.loader.sameness import CHANGES_DATA, Sameness
from loaderbench.loader.tunable import PlainLoader, Settings
from loaderbench.loader.tune import tune


class Scripted:
    """Slow as it stands. Threads are fastest but wrong, and cache_data is fast but large."""

    present, loaders, streams = Settings(0, cache_data=False), 1, False

    def __init__(self):
        self.now = 0.0

    def build(self, settings, batches=None):
        seconds = 0.002 if settings.cache_data else 0.03
        while True:
            self.now += 0.001 if settings.threads else seconds
            yield torch.tensor([settings.threads])

    def need(self, settings):
        return Need(2 * 10**9 if settings.cache_data else 0, 0)

    def objection(self, settings):
        return "no processes" if settings.num_workers and not settings.threads else None

    def keep(self, settings):
        pass

    def lines(self, settings):
        return f"use {settings}"


@pytest.fixture
def scripted(monkeypatch):
    """The tuner's clock moves only as this loader makes batches."""
    subject = Scripted()
    clock = SimpleNamespace(monotonic=lambda: subject.now, perf_counter=lambda: subject.now)
    monkeypatch.setattr("loaderbench.loader.tune.time", clock)
    monkeypatch.setattr("harness.timing.compare.time", clock)
    return subject


def test_the_fastest_settings_that_keep_the_data_are_confirmed(scripted):
    result = tune(scripted, budget=40)
    assert result.recommended == Settings(0, cache_data=True)
    assert result.speedup[1] > 1 and "use 0 workers, cache_data" in str(result)
    assert [t.rejected for t in result.trials if t.settings.threads] == [CHANGES_DATA]


def test_settings_past_the_memory_limit_are_not_run(scripted):
    result = tune(scripted, budget=40, limit=1e9)
    [cached] = [trial for trial in result.trials if trial.settings.cache_data]
    assert cached.batches_per_second is None and "limit is 1.0 GB" in cached.rejected
    assert result.recommended is None and result.lines == ""


def test_a_budget_that_measures_nothing_is_an_error(scripted):
    with pytest.raises(UserError, match="Raise --budget"):
        tune(scripted, budget=0.05)


def test_a_dataset_that_threads_would_change_is_found_out():
    class Local(list):
        def __getitem__(self, index):
            time.sleep(0.002)
            return index + (threading.current_thread() is not threading.main_thread())

    subject = PlainLoader(DataLoader(Local(range(64)), batch_size=8, shuffle=True))
    plain, forked, threaded = (
        digest(list(subject.build(settings, 4)))
        for settings in (Settings(0), Settings(1, 4), Settings(2, threads=True))
    )
    assert plain == forked != threaded


class Stream(IterableDataset):
    def __init__(self, sharded, length):
        self.sharded, self.length = sharded, length

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        numbers = range(info.id, self.length, info.num_workers) if info else range(self.length)
        return ((number, torch.rand(2)) for number in numbers)


class Augmented(list):
    def __getitem__(self, index):
        return index, self.draw()


def augmented(draw):
    (items := Augmented(range(99))).draw = draw
    return items


class Own(Augmented):
    rng = None

    def draw(self):
        return self.rng.random()


(OWN := Own(range(99))).rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    "dataset, objection",
    [
        (augmented(np.random.rand), None),
        (augmented(lambda: bool(get_worker_info())), CHANGES_DATA),
        (OWN, "same random numbers"),
        (Stream(True, 40), None),
        (Stream(False, 40), CHANGES_DATA),
        (Stream(True, 10**12), None),
        (Stream(False, 10**12), "repeat the whole stream"),
    ],
)
def test_workers_are_allowed_for_random_and_streamed_data_where_that_is_safe(dataset, objection):
    seconds = 0.2 if getattr(dataset, "length", 0) > 99 else 60
    sameness = Sameness(PlainLoader(DataLoader(dataset, 4)), Settings(0), 4, seconds)
    found = sameness.objection(Settings(2))
    assert objection in found if objection else found is None


def test_a_wrapper_is_refused():
    with pytest.raises(UserError, match="a list cannot be rebuilt"):
        tune(PlainLoader([1]), budget=1)


def test_the_digest_sees_values_and_types_but_not_the_layout():
    values = torch.arange(6.0).reshape(2, 3)
    assert digest({"x": values}) == digest({"x": values.T.contiguous().T})
    assert len({digest(one) for one in (values, values + 1, values.double(), values.T)}) == 4


@pytest.mark.parametrize("freedom", [2, 5, 30, 10_000])
@pytest.mark.parametrize("chance", [0.05, 1e-3, 1e-5])
def test_our_t_is_scipys(freedom, chance):
    expected = -stdtrit(freedom, chance / 2)
    assert paired.student_t(freedom, chance) == pytest.approx(expected, rel=1e-3)


def test_the_command_tunes_a_loader_that_waits(loaderbench, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, torch\n"
        "class Slow(list):\n"
        "    def __getitem__(self, index):\n"
        "        time.sleep(0.005)\n"
        "        return index\n"
        "loader = torch.utils.data.DataLoader(Slow(range(10**4)), batch_size=8, shuffle=True)\n"
    )
    done = loaderbench("loader", "slow.py:loader", "--tune", "--budget", 50, "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert f"num_workers={result['recommended']['num_workers']}," in result["lines"]
    assert result["speedup"][1] > 1
