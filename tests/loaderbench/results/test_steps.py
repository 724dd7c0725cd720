import math
import random

import pytest

from loaderbench.results import history, steps
from loaderbench.results.entries import Commit
from loaderbench.results.store import Store

CASE, CONTROL = "interpolators.Screen.time_it", "decoding.ControlRead.time_it"


def found(results):
    store = Store(results.folder)
    shown = history.load(store, store.read(Commit), results.hashes)
    return sorted(
        (step.base, step.head, round(step.ratio, 1), step.confirmed) for step in steps.find(shown)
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
def test_steps_are_found_in_a_few_commits(results, values, expected):
    results.add(CASE, values)
    assert found(results) == [(*step, False) for step in expected]


def test_a_long_noisy_series_has_only_its_real_step(results):
    chance = random.Random(0)
    results.add(CASE, [chance.uniform(0.8, 1.25) * (1 if n < 25 else 4) for n in range(40)])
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


def test_the_narrowest_paired_run_confirms_a_step_and_replaces_it(results):
    results.add(CASE, [1, math.nan, math.nan, 3])
    results.paired(CASE, 0, 3, 2.6, "slower")
    results.paired(CASE, 1, 2, 2.5, "slower")
    assert found(results) == [(1, 2, 2.5, True)]


@pytest.mark.parametrize("ratio, later", [(1.5, []), (1.1, [(4, 5, 1.5, False)])])
def test_a_confirmed_step_is_not_shown_again_where_the_noise_ends(results, ratio, later):
    results.add(CASE, [1, 1, 1, 1.1, 1.2, 1.5, 1.5])
    results.paired(CASE, 2, 3, ratio, "slower")
    assert found(results) == [(2, 3, ratio, True), *later]


def test_a_later_paired_run_takes_a_confirmation_back(results):
    results.add(CASE, [1, 3])
    results.paired(CASE, 0, 1, 3.0, "slower")
    results.paired(CASE, 0, 1, 1.0, "same")
    assert found(results) == [(0, 1, 3, False)]
