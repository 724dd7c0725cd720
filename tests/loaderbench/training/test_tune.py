import json
import threading

import numpy as np
import pytest
import torch
from scipy.special import stdtrit
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import harness
from loaderbench import clock
from loaderbench.batches import digest
from loaderbench.errors import UserError
from loaderbench.memory import Need
from loaderbench.timing import paired
from loaderbench.timing.remedies import Effect, combined
from loaderbench.training.data_check import CHANGES_DATA, DataCheck
from loaderbench.training.tunable import PlainLoader, Settings, changes_between
from loaderbench.training.tune import tune
from tests.support.forks import fake_forks  # noqa: F401


class Scripted:
    """Slow as it stands. Threads are fastest but wrong, and cache_data is fast but large."""

    present, loaders, streams, drops_last = Settings(0, cache_data=False), 1, False, False
    can_cache, cautions = False, []

    def prepare(self, settings):
        pass

    def warmed(self, settings):
        return self.build(settings)

    def build(self, settings, batches=None):
        seconds = 0.002 if settings.cache_data else 0.03
        while True:
            clock.sleep(0.001 if settings.threads else seconds)
            yield torch.tensor([settings.threads])

    def need(self, settings):
        return Need(2 * 10**9 if settings.cache_data else 0, 0)

    def objection(self, settings):
        return "no processes" if settings.num_workers and not settings.threads else None

    def keep(self, settings):
        pass

    def lines(self, settings):
        return f"use {settings}"

    def remedies(self, settings):
        return changes_between(self.present, settings, self.streams)


def test_the_fastest_settings_that_keep_the_data_are_confirmed(fake_clock):
    result = tune(Scripted(), budget=40)
    assert result.recommended == Settings(0, cache_data=True)
    assert result.speedup[1] > 1
    assert "use 0 workers, cache_data" in str(result)
    assert [t.rejected for t in result.trials if t.settings.threads] == [CHANGES_DATA]


def test_settings_past_the_memory_limit_are_not_run(fake_clock):
    result = tune(Scripted(), budget=40, limit=1e9)
    [cached] = [trial for trial in result.trials if trial.settings.cache_data]
    assert cached.batches_per_second is None
    assert "limit is 1.0 GB" in cached.rejected
    assert result.recommended is None
    assert result.lines == ""


def test_a_budget_that_measures_nothing_is_an_error(fake_forks):  # noqa: F811
    with pytest.raises(UserError, match="Raise --budget"):
        tune(Scripted(), budget=0.05)


def test_threads_are_tried_only_where_they_are_known_or_declared_to_be_safe():
    def objection(dataset, thread_safe=False, **arguments):
        subject = PlainLoader(DataLoader(dataset, 8, **arguments), thread_safe)
        return subject.objection(Settings(2, threads=True))

    assert "--thread-safe" in objection(Augmented(range(64)))
    assert "--thread-safe" in objection(torch.arange(64), collate_fn=list)
    assert objection(Augmented(range(64)), thread_safe=True) is None
    assert objection(torch.arange(64)) is None
    assert "stream" in objection(Stream(True, 9), thread_safe=True)


@pytest.mark.parametrize(
    "settings",
    [Settings(0), Settings(1, 4), Settings(2, threads=True), Settings(2, reuses_memory=True)],
)
@pytest.mark.parametrize("kind", [DataLoader, harness.DataLoader, harness.ThreadedDataLoader])
def test_the_printed_lines_build_the_loader_that_was_timed(kind, settings):
    given = {"batch_size": 8, "num_workers": 1}
    subject = PlainLoader(kind(list(range(64)), **given), thread_safe=True)
    name, _, *changes, _ = subject.lines(settings).splitlines()
    printed = eval(name[:-1])(list(range(64)), **given | eval(f"dict({''.join(changes)})"))
    timed = subject.build(settings)
    for attribute in "num_workers", "prefetch_factor", "uses_threads":
        assert getattr(printed, attribute, False) == getattr(timed, attribute, False)
    assert digest(list(printed)) == digest(list(timed))


class Stream(IterableDataset):
    def __init__(self, sharded, length):
        self.sharded, self.length = sharded, length

    def __iter__(self):
        info = get_worker_info() if self.sharded else None
        numbers = range(info.id, self.length, info.num_workers) if info else range(self.length)
        return ((number, torch.rand(2)) for number in numbers)


class Restarts(IterableDataset):
    """Each worker gives its share of the number of items, but all begin with the first."""

    def __iter__(self):
        info = get_worker_info()
        return (number + torch.rand(2) for number in range(40 // (info.num_workers if info else 1)))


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
        (Stream(True, 10**12), "too long"),
        (Stream(False, 10**12), "too long"),
        (Restarts(), "only in random parts"),
    ],
)
def test_workers_are_allowed_for_random_and_streamed_data_where_that_is_safe(dataset, objection):
    seconds = 0 if getattr(dataset, "length", 0) > 99 else 60
    check = DataCheck(PlainLoader(DataLoader(dataset, 4)), Settings(0), 4, seconds)
    found = check.objection(Settings(2))
    assert objection in found if objection else found is None


@pytest.mark.parametrize("length, allowed", [(40, True), (44, False)])
def test_more_workers_may_not_drop_more_of_a_stream(length, allowed):
    subject = PlainLoader(DataLoader(Stream(True, length), 4, drop_last=True))
    assert (DataCheck(subject, Settings(0), 4, 60).objection(Settings(2)) is None) == allowed


def test_a_dataset_that_changes_its_items_in_place_keeps_its_workers():
    class Scaled:
        rows = torch.ones(64, 3)

        def __len__(self):
            return 64

        def __getitem__(self, index):
            return self.rows[index].div_(255)

    check = DataCheck(PlainLoader(DataLoader(Scaled(), 4, num_workers=1)), Settings(1), 4, 60)
    assert check.objection(Settings(0)) == CHANGES_DATA


@pytest.mark.parametrize(
    "dataset, settings, effect",
    [
        (range(8), Settings(1, reuses_memory=True), Effect.NONE),
        (range(8), Settings(1, prefetch_factor=4), Effect.NONE),
        (range(8), Settings(2), Effect.RANDOM_NUMBERS),
        (range(8), Settings(1, threads=True), Effect.RANDOM_NUMBERS),
        (Stream(True, 40), Settings(2), Effect.ORDER),
    ],
)
def test_new_settings_say_what_they_change(dataset, settings, effect):
    subject = PlainLoader(DataLoader(dataset, 4, num_workers=1))
    assert combined("Change it", *subject.remedies(settings)).effect == effect


def test_a_batch_that_cannot_be_read_whole_is_not_taken_to_be_the_same():
    loader = DataLoader(range(8), 2, collate_fn=lambda _: threading.Lock())
    check = DataCheck(PlainLoader(loader, thread_safe=True), Settings(0), 4, 60)
    assert "more than can be compared" in check.objection(Settings(1, threads=True))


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


@pytest.mark.slow
def test_real_workers_are_confirmed_to_speed_up_a_loader_that_waits(loaderbench, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time, torch\n"
        "class Slow(list):\n"
        "    def __getitem__(self, index):\n"
        "        time.sleep(0.02)\n"
        "        return torch.rand(1)  # so that it cannot be cached\n"
        "loader = torch.utils.data.DataLoader(Slow(range(40)), batch_size=2, shuffle=True)\n"
    )
    done = loaderbench(
        "loader", "slow.py:loader", "--tune", "--budget", 50, "--json", cwd=tmp_path, torch=True
    )
    result = json.loads(done.stdout)
    assert f"num_workers={result['recommended']['num_workers']}," in result["lines"]
    assert result["speedup"][1] > 1
