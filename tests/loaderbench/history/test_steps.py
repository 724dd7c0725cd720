import math
import random

import pytest

from loaderbench import extras
from loaderbench.folders import SUITE
from loaderbench.history import series as history
from loaderbench.history import steps
from loaderbench.history.entries import Commit
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary

CASE, CONTROL = "interpolators.Screen.time_it", "decoding.ControlRead.time_it"
EXTRAS = extras.read(SUITE / "benchmarks")
MOVED = {"calls": (100, 150)}


def changes(results):
    store = Store(results.folder, EXTRAS)
    return steps.changes(history.load(store, store.read(Commit), results.hashes))


def found(results):
    return sorted(
        (step.base, step.head, round(step.ratio, 1), step.status)
        for step in steps.among(changes(results))
    )


@pytest.mark.parametrize(
    "values, expected",
    [
        ([1, 3], [(0, 1, 3)]),
        ([1, 1.1, 0.95, 1.15, 1], []),
        ([2, 2, 3, 3, 0.3], [(1, 2, 1.5), (3, 4, 0.1)]),
        ([1, 1, 1.6, 1, 1], []),  # one noisy run
        ([1, 1, 5, 1, 1], [(1, 2, 5), (2, 3, 0.2)]),
        ([1, None, math.nan, 4], [(0, 3, 4)]),
        ([0, 1, 0], []),
    ],
)
def test_stored_times_alone_can_only_leave_a_step_open(results, values, expected):
    results.add(CASE, values)
    assert found(results) == [(*step, "open") for step in expected]


def test_a_long_noisy_series_has_only_its_real_step(results):
    chance = random.Random(0)
    results.add(CASE, [chance.uniform(0.8, 1.25) * (1 if n < 25 else 4) for n in range(40)])
    for head in range(1, 40):
        results.exact(CASE, head, moved={})
    assert [step[:2] for step in found(results)] == [(24, 25)]


def test_a_slower_machine_is_blamed_on_no_commit(results):
    results.add(CONTROL, [1, 1, 3, 3, 3])
    results.add(CASE, [1, 1, 3, 3, 30])
    results.paired(CONTROL, 1, 2, 3.0, "slower")
    assert [step[:2] for step in found(results)] == [(3, 4)]


def test_a_commit_that_changes_no_code_is_never_blamed(results):
    results.commits(passed_over={2})
    results.add(CASE, [1, 1, 3, 3])
    assert found(results) == []


def test_two_machines_never_share_a_series(results):
    results.add(CASE, [1, 1])
    results.add(CASE, [math.nan, math.nan, 5, 5], machine="other")
    assert found(results) == []


def test_a_commit_that_does_not_reach_a_case_is_level_whatever_any_clock_says(results):
    results.add(CASE, [1, 1, 3, 3])
    results.paired(CASE, 1, 2, 3.0, "slower")
    results.exact(CASE, 2, reached=False)
    assert found(results) == []


@pytest.mark.parametrize(
    "evidence, is_open",
    [
        ({"moved": MOVED}, True),
        ({"moved": {}, "output_changed": True}, True),
        ({"moved": {}}, False),
        ({"moved": MOVED, "revision": 2}, False),
    ],
)
def test_counts_or_output_open_a_step_that_the_stored_times_hide(results, evidence, is_open):
    results.add(CASE, [1, 1])
    results.exact(CASE, 1, **evidence)
    assert found(results) == [(0, 1, 1, "open")] * is_open


def test_with_the_same_counts_one_slow_run_is_noise(results):
    results.add(CASE, [1, 1, 5, 1, 1])
    for head in range(1, 5):
        results.exact(CASE, head, moved={})
    assert found(results) == []


def test_a_loader_with_workers_takes_the_counts_of_the_one_with_none(results):
    name = "dataloaders.Cached.time_batch"
    results.add(name, {0: [1, 1, 1], 2: [1, 1, 1]})
    for head, reached in (1, True), (2, False):
        results.exact(f"{name}(0)", head, moved=MOVED)
        results.exact(f"{name}(2)", head, reached)
        results.paired(f"{name}(0)", head - 1, head, 1.0, "same")
    [step] = steps.among(changes(results))
    assert (step.case.name, step.head, step.moved) == (f"{name}(2)", 1, MOVED)


def test_every_loader_with_workers_or_threads_names_a_case_that_exists():
    with ChosenLibrary().listing_gate() as gate:
        twins = {name: EXTRAS.counted_as(name) for name in gate.cases([])}
    assert set(twins.values()) <= twins.keys()
    assert sum(name != twin for name, twin in twins.items()) == 17


@pytest.mark.parametrize(
    "ratio, interval, verdict, statuses",
    [
        (1.3, (1.2, 1.4), "slower", ["standing"]),
        (1.06, (1.04, 1.08), "slower", []),  # nightly's threshold is lower than a step
        (1.0, (0.95, 1.05), "inconclusive", []),
        (1.3, (0.9, 1.9), "inconclusive", ["open"]),
        (1.0, (0.8, 1.25), "inconclusive", ["open"]),
        (1.3, None, "inconclusive", ["open"]),
        (None, None, "failed", ["open"]),
    ],
)
def test_only_a_paired_interval_settles_a_step(results, ratio, interval, verdict, statuses):
    results.add(CASE, [1, 1])
    results.exact(CASE, 1, moved=MOVED)
    results.paired(CASE, 0, 1, ratio, verdict, interval=interval)
    assert [step[3] for step in found(results)] == statuses


def test_the_narrowest_paired_run_confirms_a_step(results):
    results.add(CASE, [1, math.nan, math.nan, 3])
    results.paired(CASE, 0, 3, 2.6, "slower")
    results.paired(CASE, 1, 2, 2.5, "slower")
    assert found(results) == [(1, 2, 2.5, "standing")]


def test_a_later_paired_run_takes_a_confirmation_back(results):
    results.add(CASE, [1, 3])
    results.paired(CASE, 0, 1, 3.0, "slower")
    results.paired(CASE, 0, 1, 1.0, "same")
    assert found(results) == []


@pytest.mark.parametrize(
    "ratios, statuses",
    [
        ([18, 0.07, 14, 0.08, 3.9], "undone undone undone standing standing"),
        ([18, 0.15], "standing standing"),  # still 2.7 times as long
        ([2, 0.7, 0.7], "undone standing standing"),
        ([1.5, 0.1], "undone standing"),
    ],
)
def test_a_step_is_undone_once_it_was_gone_whatever_comes_later(results, ratios, statuses):
    results.add(CASE, [1] * (len(ratios) + 1))
    for base, ratio in enumerate(ratios):
        verdict = "slower" if ratio > 1 else "faster"
        results.paired(CASE, base, base + 1, ratio, verdict, interval=(ratio / 1.2, ratio * 1.2))
    assert [step[3] for step in found(results)] == statuses.split()


def test_the_level_moves_by_the_paired_ratio_through_the_median_of_its_last_stretch(results):
    times = [1, 0.5, 9, 3, 4, 40]
    results.add(CASE, times)
    results.paired(CASE, 2, 3, 2.0, "slower")
    [own] = changes(results).values()
    assert list(steps.level(own, dict(enumerate(times))).values()) == [2, 2, 2, 4, 4, 4]
