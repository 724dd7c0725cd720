"""The test and the scheduler on seeded simulated noise: drift, bursts and a per-process offset."""

import math
import random

import numpy as np
import pytest

from loaderbench.cases import Case
from loaderbench.gate.instruments.timing import TimedPair, summarize
from loaderbench.gate.queue import sequential
from loaderbench.gate.queue.order import TIMED, next_step
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.queue.standing import Outlook, Standing
from loaderbench.gate.verdicts import Verdict
from loaderbench.timing import paired
from loaderbench.timing.paired import Estimate

# The mean size of a burst. The first makes a block's ratio vary by 2 %, as it does by the CPU clock
# of a shared machine. The second is so wild that the mean of the turns has no variance.
USUAL, WILD = 0.1, 0.7


@pytest.fixture(autouse=True)
def quick_deviation(monkeypatch):
    """The standard library's works in exact fractions, which would take most of the time here."""

    def stdev(values):
        mean = sum(values) / len(values)
        return math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1)

    for module in paired, sequential:
        monkeypatch.setattr(module, "stdev", stdev)


def block(rng, truth, offset, burst, turns=12):
    drift = np.cumsum(rng.normal(0, 0.02, 2 * turns)) + 0.01 * np.arange(2 * turns)
    bursts = (rng.random(2 * turns) < 0.05) * rng.exponential(burst, 2 * turns)
    times = np.exp(drift + bursts + rng.normal(0, 0.02, 2 * turns)).reshape(turns, 2)
    times = times[:, rng.permutation(2)] * np.exp(rng.normal(0, offset, 2)) * [1, truth]
    return TimedPair(*summarize(times.tolist(), parallel=False))


def next_test(tests, budget):
    """The test that the queue gives the next block to."""
    outlook = Outlook(thorough=True, budget_left=budget)
    known = {"extent": "runs", "done": {"output", "resources", "work"}}
    every = (Standing(Case(one.name), 0, Verdict("", "same"), test=one, **known) for one in tests)
    steps = (step for one in every if (step := next_step(one, outlook)) and step.work in TIMED)
    return (step := min(steps, default=None)) and tests[int(step.name)]


def run(rng, truths, offsets, budget, cost=0.3, burst=USUAL):
    error = paired.error_rate(len(truths))
    trials = [PairedTest(str(index), error, 0.02) for index in range(len(truths))]
    while trial := next_test(trials, budget):
        trial.add(block(rng, truths[int(trial.name)], offsets[int(trial.name)], burst), cost)
        budget -= cost
    return [trial.result() for trial in trials]


def test_an_interval_read_after_every_block_errs_no_more_than_stated():
    rng, runs, most = np.random.default_rng(0), 200_000, 300
    total, squares = np.zeros(runs), np.zeros(runs)
    missed = {error: np.zeros(runs, bool) for error in (1 / 200, 1 / 2000)}
    for count in range(1, most + 1):
        logs = rng.normal(size=runs)
        total += logs
        squares += logs**2
        if count >= paired.LEAST_BLOCKS:
            spread = np.sqrt((squares - total**2 / count) / (count - 1))
            distance = np.abs(total / count) / spread
            for error in missed:
                missed[error] |= distance > paired.margin(count, error)
    for error in missed:
        assert 0.6 * error < missed[error].mean() <= error


@pytest.mark.parametrize("burst", [USUAL, WILD])
def test_identical_code_is_hardly_ever_called_a_change(burst):
    rng, offsets = np.random.default_rng(1), [0, 0.01, 0.04, 0.1]
    cases = [case for _ in range(100) for case in run(rng, [1] * 4, offsets, 24, burst=burst)]
    assert sum(case.verdict in ("slower", "faster") for case in cases) <= 2
    assert sum(not case.low <= 1 <= case.high for case in cases) <= 4


@pytest.mark.parametrize(("truth", "verdict"), [(1.05, "slower"), (1 / 1.05, "faster")])
def test_five_percent_is_found_nine_times_in_ten(truth, verdict):
    rng = np.random.default_rng(2)
    cases = [case for _ in range(50) for case in run(rng, [truth] * 3, [0, 0.01, 0.02], 18)]
    assert sum(case.verdict == verdict for case in cases) >= 0.9 * len(cases)
    assert sum(not case.low <= truth <= case.high for case in cases) <= 2


def test_time_goes_to_the_open_case_and_noise_comes_with_a_remedy():
    plain, noisy = run(np.random.default_rng(3), [3, 1], [0.01, 0.3], budget=12)
    assert (plain.verdict, noisy.verdict) == ("slower", "inconclusive")
    assert plain.blocks <= 6
    assert 39 <= plain.blocks + noisy.blocks <= 40
    assert "--budget" in noisy.reason
    assert not plain.reason


def test_a_large_change_is_measured_until_its_size_is_known():
    rng = np.random.default_rng(5)
    cases = [case for _ in range(20) for case in run(rng, [10], [0.05], budget=30)]
    assert all(case.verdict == "slower" and case.high / case.low <= 1.5 for case in cases)
    assert max(case.blocks for case in cases) < 15


def test_the_last_reading_settles_more_and_the_error_rate_still_holds():
    rng, misses, rescued, runs = random.Random(4), 0, 0, 4000
    for _ in range(runs):
        trial = PairedTest("case", 1 / 20, 0.02)
        while trial.open and len(trial.blocks) < 10:
            ratio = 1.05 * math.exp(rng.gauss(0, 0.05))
            trial.add(TimedPair(ratio), 1)
        case = trial.result()
        misses += not case.low <= 1.05 <= case.high
        rescued += trial.open and case.verdict == "slower"
    assert misses <= runs / 20
    assert rescued > runs / 5


@pytest.mark.parametrize("spread, parallel", [(0.02, False), (0.06, False), (0.1, True)])
def test_thirty_percent_is_seldom_ruled_out_and_identical_code_takes_a_block_or_two(
    spread, parallel
):
    rng = random.Random(7)

    def ended(truth):
        test = PairedTest("case", 1 / 200, 0.02, sought=0.25, stops_at_a_suspicion=True)
        while test.open and len(test.blocks) < 20:
            test.add(TimedPair(truth * math.exp(rng.gauss(0, spread)), parallel=parallel), 1)
        return test

    slower, same = [ended(1.3) for _ in range(400)], [ended(1) for _ in range(400)]
    assert sum(test.is_suspect for test in slower) >= 0.95 * 400
    assert sum(test.ruled_out == 0.25 for test in same) >= 0.98 * 400
    assert np.mean([len(test.blocks) for test in same]) <= 2


@pytest.mark.parametrize("first, verdict", [(0.02, "slower"), (0.0015, "inconclusive")])
def test_a_first_call_counts_if_it_is_much_slower(first, verdict):
    test = PairedTest("case", 1 / 200, 0.02, sought=0.25)
    for noise in 1, 1.02, 0.98, 1.01, 0.99:
        test.add(TimedPair(noise, first=(0.001, first * noise)), 1)
    assert test.result().verdict == verdict
    assert test.is_screened == (verdict != "slower")


@pytest.mark.parametrize("spread", [0.01, 0.04, 0.08])
def test_a_slowdown_that_is_sought_is_seldom_ruled_out_and_identical_code_soon_is(spread):
    rng = random.Random(6)

    def ended(truth):
        test = PairedTest("case", 1 / 200, 0.02, sought=0.05, stops_at_a_suspicion=True)
        while test.open and len(test.blocks) < 40:
            test.add(TimedPair(truth * math.exp(rng.gauss(0, spread))), 1)
        return test

    slower, same = [ended(1.05) for _ in range(400)], [ended(1) for _ in range(400)]
    assert sum(test.ruled_out == 0.05 for test in slower) <= 0.05 * 400
    assert sum(test.is_suspect for test in slower) >= 0.9 * 400
    assert sum(test.is_suspect for test in same) <= 0.2 * 400
    assert np.median([len(test.blocks) for test in same]) <= 5 + 3000 * spread**2


def test_more_cases_share_one_error_rate():
    assert paired.error_rate(1) == 1 / 200
    assert 100 * paired.error_rate(100) == pytest.approx(1 / 20)


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ((1.01, 1.005, 1.015), "same"),
        ((1.0, 0.95, 1.05), "inconclusive"),
        ((1.015, 1.005, 1.025), "inconclusive"),
        ((1.5, 0.9, 2.5), "inconclusive"),
        ((9.0, None, None), "inconclusive"),
        ((1.05, 1.01, 1.09), "slower"),
        ((0.95, 0.91, 0.99), "faster"),
    ],
)
def test_same_needs_an_interval_that_rules_a_change_out(figures, verdict):
    assert Estimate(*figures).verdict(0.02) == verdict


def test_a_stall_in_one_turn_of_ten_counts_in_full():
    samples = [[1.0, 5.2 if index % 10 == 3 else 1.0] for index in range(20)]
    assert summarize(samples, parallel=False)[0] == pytest.approx(1.42)


def test_with_workers_the_turns_that_wait_for_a_batch_count():
    samples = [[1.0, 0.01 if index % 5 != 2 else 9.96] for index in range(40)]
    assert summarize(samples, parallel=True)[0] == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    "ratios, wants_more, is_a_gain",
    [([0.5], True, False), ([0.5, 0.6], True, True), ([0.5, 1.1], False, False)],
)
def test_a_large_gain_must_show_in_two_blocks(ratios, wants_more, is_a_gain):
    test = PairedTest("case", 0.005, 0.02, sought=0.25)
    for ratio in ratios:
        test.add(TimedPair(ratio, (1, ratio)), 1)
    assert (test.rough, test.is_a_large_gain) == (wants_more, is_a_gain)
