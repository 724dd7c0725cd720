import json
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from scipy.special import stdtrit
from torch.utils.data import DataLoader, IterableDataset

from harness.batches import digest
from harness.errors import UserError
from harness.system import Need
from harness.timing import paired
from loaderbench.loader.tunable import PlainLoader, Settings
from loaderbench.loader.tune import CHANGES_DATA, tune


class Scripted:
    """Slow as it stands. Threads are fastest but wrong, and cache_data is fast but large."""

    present, loaders = Settings(0, cache_data=False), 1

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


def test_an_iterable_dataset_keeps_its_workers_and_a_wrapper_is_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    subject = PlainLoader(DataLoader(Stream(), num_workers=2))
    assert subject.objection(Settings(1)) and subject.objection(Settings(2, threads=True))
    assert subject.objection(Settings(2, 4)) is None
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
