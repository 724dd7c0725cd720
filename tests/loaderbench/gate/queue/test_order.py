"""The order of work, on made-up standings."""

from dataclasses import replace

import pytest

from loaderbench.cases import Case
from loaderbench.gate.change.plan import Place
from loaderbench.gate.instruments.sampling import SampledProfile
from loaderbench.gate.instruments.timing import TimedPair
from loaderbench.gate.queue.order import Work, next_step, sharpest
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.queue.standing import Outlook, Standing
from loaderbench.gate.verdicts import Verdict

AREA, LABEL = Place("lib.py", "area", 1, 5), Place("lib.py", "label", 7, 9)


def new(name="case", position=(0, 1), **known):
    return Standing(Case(name, type="time", position=position), 0, Verdict(name, "same"), **known)


def weighed(name="case", ratios=(), sought=0.25, shares=None, cost=1, parallel=False):
    test = PairedTest(name, 1 / 200, 0.02, sought=sought, stops_at_a_suspicion=True)
    for ratio in ratios:
        test.add(TimedPair(ratio), 1)
    shares = shares or {}
    profile = SampledProfile(1e-3, parallel, [(one.file, one.first, shares[one]) for one in shares])
    one = new(
        name, extent="runs", done={"output", "resources"}, test=test, profile=profile, cost=cost
    )
    return replace(one, verdict=replace(one.verdict, checked=True), functions=set(shares))


def work(one, **outlook):
    step = next_step(one, Outlook(**outlook))
    return step and step.work


@pytest.mark.parametrize(
    "one, outlook, expected",
    [
        (new(), {}, Work.FIND),
        (new(extent="runs"), {}, Work.COMPARE),
        (new(extent="loads"), {}, Work.COMPARE_IMPORTER),
        (new(extent="", is_small=True), {}, None),
        (new(extent="", is_small=True), {"is_uncovered": True}, Work.FIND_AT_FULL_SIZE),
        (new(extent=""), {"is_uncovered": True}, None),
        (replace(weighed(), done={"output"}), {}, Work.WEIGH),
        (replace(weighed(), done={"output"}, extent="loads", test=None), {}, None),
        (replace(weighed(), done={"output"}, extent="loads", holds_more=True), {}, Work.WEIGH),
        (weighed(), {}, Work.SCREEN),
        (replace(weighed(), is_small=True), {}, Work.SCREEN),
        (replace(weighed(), is_small=True), {"sharpest": {"case"}}, Work.COMPARE_AT_FULL_SIZE),
        (replace(weighed(), is_small=True), {"is_uncovered": True}, Work.COMPARE_AT_FULL_SIZE),
        (replace(weighed(), is_small=True, holds_more=True), {}, Work.COMPARE_AT_FULL_SIZE),
        (weighed(), {"sharpening_left": 0}, Work.SCREEN),
        (weighed(ratios=[1.2]), {"budget_left": 0.5}, Work.CONFIRM),
        (weighed(), {"is_decided": True}, None),
        (weighed(), {"is_decided": True, "thorough": True}, Work.SCREEN),
        (weighed(ratios=[1.02]), {}, None),
        (weighed(ratios=[1.15]), {}, Work.SCREEN),
        (weighed(ratios=[1.15, 1.16, 1.14, 1.15]), {}, Work.CONFIRM),
        (weighed(ratios=[1.02], sought=0.05), {}, Work.SHARPEN),
        (weighed(ratios=[1.02], sought=0.05), {"sharpening_left": 0}, None),
        (weighed(ratios=[1.02], sought=0.05), {"sharpest": {"case"}}, Work.COUNT),
        (replace(weighed(ratios=[0.3]), done={"output", "resources", "work"}), {}, Work.SIZE_UP),
    ],
)
def test_what_a_case_needs_next(one, outlook, expected):
    assert work(one, **outlook) == expected


def in_order(standings, **outlook):
    return [step.name for step in sorted(next_step(one, Outlook(**outlook)) for one in standings)]


def test_every_case_gets_a_block_before_any_gets_a_second_or_is_sharpened():
    cases = weighed("sharp", [1.0], 0.05), weighed("odd", [1.2]), weighed("new"), new("unknown")
    assert in_order(cases) == ["unknown", "new", "odd", "sharp"]


def test_when_time_runs_short_the_cases_that_were_found_are_finished_first():
    cases = new("unknown"), weighed("new"), weighed("sharp", [1.0], 0.05)
    assert in_order(cases, is_late=True) == ["new", "unknown", "sharp"]


def test_in_a_large_suite_each_benchmark_gets_a_turn_before_any_gets_two():
    cases = new("a", (1, 2)), new("b", (0, 2))
    assert (in_order(cases), in_order(cases, is_large=True)) == (["a", "b"], ["b", "a"])


def test_in_a_large_suite_a_slow_module_waits_for_the_others():
    cases = [replace(new(name), case=Case(name, module=name)) for name in ("io", "merge")]
    assert in_order(cases, is_large=True) == ["io", "merge"]
    assert in_order(cases, is_large=True, turns={"io": 1}) == ["merge", "io"]


def test_the_sharpest_case_of_each_function_is_the_cheapest_with_about_the_largest_share():
    cases = [
        weighed("blunt", shares={AREA: 0.1, LABEL: 0.01}, cost=0.1),
        weighed("dear", shares={AREA: 0.9}, cost=9),
        weighed("sharp", shares={AREA: 0.8}),
        weighed("label", shares={LABEL: 0.5}),
        weighed("workers", shares={AREA: 0, LABEL: 0}, parallel=True),
        weighed("dear workers", shares={AREA: 0}, parallel=True, cost=9),
    ]
    assert sharpest(cases) == {"sharp", "label", "workers"}
